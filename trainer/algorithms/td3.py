"""Twin delayed DDPG (Fujimoto et al., 2018), and DDPG (Lillicrap et al., 2016) as its preset.

With `bc_alpha` it is TD3+BC (Fujimoto and Gu, 2021), which learns from a dataset alone.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, cast

import torch
from torch import Tensor

from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Metrics, Sizes, configurable
from trainer.algorithms.core.losses import td_loss
from trainer.algorithms.core.off_policy import OffPolicy, critic_metrics
from trainer.config.setting_types import FIXED, Count, Fraction, NonNegative, Scheduled
from trainer.experience.batches import Batch
from trainer.networks.critics import QFunctions
from trainer.networks.heads import DeterministicHead
from trainer.networks.target import Target


@configurable()
class TD3(OffPolicy):
    """Twin delayed DDPG (Fujimoto et al., 2018): off-policy, for Box actions.

    A deterministic actor climbs a Q-function, and explores by `action_noise`. To keep values from
    being overestimated, a target takes the lesser of two critics at a noisy action, and the actor
    moves only once in `policy_delay` updates. With `bc_alpha` it is TD3+BC, which learns offline.

    Choose it with `train_rl.algorithm = @TD3`. docs/algorithms.md lists its settings.
    """

    learning_rate: Scheduled = 1e-3
    hidden_sizes: Sizes = (400, 300)
    n_critics: Annotated[Count, FIXED] = 2
    policy_delay: Count = 2
    target_policy_noise: Scheduled = 0.2
    target_noise_clip: NonNegative = 0.5
    action_noise: Scheduled = 0.1  # its deviation, where actions span [−1, 1]
    action_noise_theta: Annotated[Fraction, FIXED] = 1.0  # below 1, Ornstein-Uhlenbeck noise
    bc_alpha: Annotated[NonNegative | None, FIXED] = None  # the paper has 2.5

    needs_box_actions: ClassVar[bool] = True

    @classmethod
    def is_offline(cls, settings: Mapping[str, Any]) -> bool:
        return cls.offline or settings.get("bc_alpha", cls.bc_alpha) is not None

    def build(self) -> None:
        self.require_actions(continuous=True)
        self.policy = self.make_policy("deterministic", theta=self.action_noise_theta)
        features = self.critic_features()
        actions = self.policy.head.packed
        self.critic = QFunctions(
            features, actions, self.n_critics, self.critic_sizes, self.activation
        )
        self.critic_optimizer = self.make_optimizer(self.critic.parameters())
        self.actor_optimizer = self.make_optimizer(self.policy.own_parameters())
        self.critic_target = Target(self.critic)
        self.actor_target = Target(self.policy)

    def prepare(self, clock: Clock) -> None:
        cast(DeterministicHead, self.policy.head).noise_scale.fill_(self.action_noise)

    def learn_from(self, batch: Batch, clock: Clock) -> Metrics:
        is_due = (clock.gradient_steps + 1) % self.policy_delay == 0
        return self.update(batch, with_actor=is_due)

    def update(self, batch: Batch[Tensor], with_actor: bool) -> Metrics:
        critic_loss, metrics = self.critic_loss(batch)
        self.critic_optimizer.step(critic_loss)
        if with_actor:
            metrics["loss/actor"] = self.actor_loss(batch)
            self.actor_optimizer.step(metrics["loss/actor"])
            self.critic_target.follow(self.tau)
            self.actor_target.follow(self.tau)
        return metrics

    def critic_loss(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        """Σᵢ E[(Qᵢ(s, a) − y)²], where y = r + γ minᵢ Q′ᵢ(s′, π′(s′) + clipped noise)."""
        with torch.no_grad():
            noise = self.target_policy_noise * torch.randn_like(batch.action)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_action = (self.actor_target(batch.next_obs) + noise).clamp(-1, 1)
            next_q = self.critic_target(batch.next_obs, next_action).squeeze(2).amin(0)
            y = batch.reward + batch.discount * next_q
        q = self.critic(batch.obs, batch.action).squeeze(2)
        loss = td_loss(q, y, batch.weight)
        return loss, critic_metrics(loss, q, y)

    def actor_loss(self, batch: Batch[Tensor]) -> Tensor:
        """−E[Q₁(s, π(s))]. TD3+BC scales that by λ = α / E|Q₁|, and adds E[(π(s) − a)²]."""
        action = self.policy(batch.obs)
        q = self.critic.of_first(batch.obs, action)
        if self.bc_alpha is None:
            return -q.mean()
        scale = self.bc_alpha / (q.detach().abs().mean() + 1e-8)
        return -scale * q.mean() + (action - batch.action).square().mean()

    def held_out_losses(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        return {
            "loss/held_out": (self.policy(batch.obs) - batch.action).square().mean(1),
            "loss/held_out_td": self.critic_loss(batch)[1]["td_error"],
        }


@configurable()
class DDPG(TD3):
    """Deep deterministic policy gradient (Lillicrap et al., 2016), as a preset of TD3.

    It has one critic, no noise on a target's action, and no delay of the actor.
    """

    n_critics: Annotated[Count, FIXED] = 1
    policy_delay: Count = 1
    target_policy_noise: Scheduled = 0.0
