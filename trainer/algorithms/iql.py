"""Implicit Q-learning (Kostrikov et al., 2022), which never asks Q about an action of its own."""

import math
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from trainer.algorithms.core.learner import Metrics, configurable
from trainer.algorithms.core.losses import likelihood_loss, td_loss
from trainer.algorithms.core.off_policy import NOT_OFFLINE, OffPolicy, critic_metrics
from trainer.config.setting_types import FIXED, Count, Fraction, Positive, Scheduled
from trainer.experience.batches import Batch
from trainer.networks.critics import QFunctions, ValueFunction
from trainer.networks.target import Target


@configurable(without=NOT_OFFLINE)
class IQL(OffPolicy):
    """Implicit Q-learning (Kostrikov et al., 2022): offline, for Box or discrete actions.

    V learns an upper `expectile` of Q over the actions in `train_rl.dataset`, and Q learns from V.
    The policy imitates the data's actions, each weighted by exp(`beta` × advantage).

    Choose it with `train_rl.algorithm = @IQL`. docs/algorithms.md lists its settings.
    """

    expectile: Fraction = 0.7
    beta: Scheduled = 3.0  # the inverse temperature; 0 is behaviour cloning
    max_weight: Positive = 100.0
    n_critics: Annotated[Count, FIXED] = 2

    offline: ClassVar[bool] = True

    def build(self) -> None:
        self.require_actions(continuous=True, discrete=True)
        self.policy = self.make_policy("soft" if self.spec.choices else "bounded")
        self.critic = QFunctions(
            self.critic_features(),
            self.policy.head.packed,
            self.n_critics,
            self.critic_sizes,
            self.activation,
        )
        self.value = ValueFunction(self.critic_features(), self.critic_sizes, self.activation)
        both = dict.fromkeys([*self.critic.parameters(), *self.value.parameters()])
        self.critic_optimizer = self.make_optimizer(both)  # they may share an encoder
        self.actor_optimizer = self.make_optimizer(self.policy.own_parameters())
        self.critic_target = Target(self.critic)

    def update(self, batch: Batch[Tensor]) -> Metrics:
        value_loss, advantage = self.value_loss(batch)
        critic_loss, metrics = self.critic_loss(batch)
        self.critic_optimizer.step(value_loss + critic_loss)
        self.critic_target.follow(self.tau)
        actor_loss = self.actor_loss(batch, advantage)
        self.actor_optimizer.step(actor_loss)
        return metrics | {"loss/value": value_loss, "loss/actor": actor_loss}

    def value_loss(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        """Equation 5: E[|τ − 1(A < 0)| A²], and A = minᵢ Q′ᵢ(s, a) − V(s)."""
        with torch.no_grad():
            q = self.critic_target(batch.obs, batch.action).squeeze(2).amin(0)
        advantage = q - self.value(batch.obs)
        side = (self.expectile - (advantage < 0).float()).abs()
        return (batch.weight * side * advantage.square()).mean(), advantage.detach()

    def critic_loss(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        """Equation 6: Σᵢ E[(r + γ V(s′) − Qᵢ(s, a))²]."""
        with torch.no_grad():
            y = batch.reward + batch.discount * self.value(batch.next_obs)
        q = self.critic(batch.obs, batch.action).squeeze(2)
        loss = td_loss(q, y, batch.weight)
        return loss, critic_metrics(loss, q, y)

    def actor_loss(self, batch: Batch[Tensor], advantage: Tensor) -> Tensor:
        """Equation 7: −E[min(exp(β A), max_weight) log π(a | s)]."""
        weight = (self.beta * advantage).clamp(max=math.log(self.max_weight)).exp()
        log_prob = self.policy(batch.obs).log_prob(batch.action)
        return likelihood_loss(log_prob, batch.weight * weight)

    def held_out_losses(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        return {
            "loss/held_out": -self.policy(batch.obs).log_prob(batch.action),
            "loss/held_out_td": self.critic_loss(batch)[1]["td_error"],
        }
