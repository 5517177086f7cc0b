"""Deep Q-learning (Mnih et al., 2015). Each part of Rainbow (Hessel et al., 2018) is a setting."""

from typing import Annotated, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Metrics, Sizes, configurable
from trainer.algorithms.core.losses import quantile_huber_loss
from trainer.algorithms.core.off_policy import OffPolicy
from trainer.config.setting_types import FIXED, Count, Fraction, Positive, Scheduled
from trainer.envs.spec import MASK
from trainer.experience.batches import Batch
from trainer.experience.ring import Experience
from trainer.networks.distributions import one_hot
from trainer.networks.heads import QHead
from trainer.networks.target import Target


def _of_action(q: Tensor, action: Tensor) -> Tensor:
    """The values of these actions, as [batch, quantile], out of [batch, action, quantile]."""
    return (q * one_hot(action, q.shape[1])[:, :, None]).sum(1)


@configurable(without=["critic_keys", "critic_hidden_sizes", "share_encoder"])
class DQN(OffPolicy):
    """Deep Q-learning (Mnih et al., 2015): off-policy, for discrete actions.

    It learns each action's value from replay, against a target network that it copies every
    `target_update_interval` steps, and explores ε-greedily. Rainbow's parts are the settings
    `double`, `dueling`, `noisy`, `n_quantiles`, `return_steps` and `sampler = @Prioritized`.

    Choose it with `train_rl.algorithm = @DQN`. docs/algorithms.md lists its settings. To change its
    loss, subclass it and override `loss`.
    """

    learning_rate: Scheduled = 1e-4
    hidden_sizes: Sizes = (64, 64)
    batch_size: Count = 32
    train_freq: Annotated[Count, FIXED] = 4
    tau: Fraction = 1.0
    target_update_interval: Count = 10_000  # environment steps
    exploration_fraction: Fraction = 0.1
    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    max_grad_norm: Positive | None = 10.0
    double: bool = False  # type: ignore[assignment]  # it hides nn.Module.double
    dueling: Annotated[bool, FIXED] = False
    noisy: Annotated[bool, FIXED] = False  # explores beside ε, which may then be 0
    n_quantiles: Annotated[Count | None, FIXED] = None

    updates_per_step: ClassVar[float] = 0.25

    def build(self) -> None:
        self.require_actions(discrete=True)
        # Dueling streams and noisy layers begin at the last hidden layer, as in their papers.
        body, in_head = self.hidden_sizes, None
        if body and (self.dueling or self.noisy):
            body, in_head = body[:-1], body[-1]
        self.policy = self.make_policy(
            "q",
            hidden_sizes=body,
            hidden=in_head,
            activation=self.activation,
            quantiles=self.n_quantiles or 1,
            dueling=self.dueling,
            noisy=self.noisy,
        )
        if self.n_quantiles:
            self.default_eps = 0.01 / self.batch_size
        self.optimizer = self.make_optimizer(self.policy.parameters())
        self.target = Target(self.policy)

    @property
    def depends_on_length(self) -> bool:
        return super().depends_on_length or self.exploration_fraction > 0

    @property
    def _q_head(self) -> QHead:
        return cast(QHead, self.policy.head)

    def prepare(self, clock: Clock) -> None:
        self._epsilon = clock.ramp(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        )
        self._q_head.epsilon.fill_(self._epsilon)

    def learn(self, experience: Experience, clock: Clock) -> Metrics:
        before = clock.env_steps - self.train_freq * self.n_envs
        interval = self.target_update_interval
        if due := clock.env_steps // interval - before // interval:
            self.target.follow(1 - (1 - self.tau) ** due)
        super().learn(experience, clock)
        return {"diagnostics/epsilon": self._epsilon}

    def update(self, batch: Batch[Tensor]) -> Metrics:
        loss, metrics = self.loss(batch)
        self.optimizer.step(loss)
        return metrics

    def loss(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        """E[Huber(Q(s, a) − y)], where y = r + γⁿ Q′(s′, the best legal action in s′)."""
        with torch.no_grad():
            next_q = self.target(batch.next_obs)
            chooser = self.policy(batch.next_obs) if self.double else next_q
            best = self._q_head.best(chooser, batch.next_obs.get(MASK))
            y = batch.reward[:, None] + batch.discount[:, None] * _of_action(next_q, best)
        q = _of_action(self.policy(batch.obs), batch.action)
        if self.n_quantiles:
            each = quantile_huber_loss(q, y)
        else:
            each = F.huber_loss(q, y, reduction="none")
        loss = (batch.weight * each.sum(1)).mean()
        return loss, {
            "loss/q": loss,
            "diagnostics/q": q.mean(),
            "td_error": (y.mean(1) - q.mean(1)).abs(),
        }
