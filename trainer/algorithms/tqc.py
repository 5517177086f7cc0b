"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from trainer.algorithms.core.learner import Metrics, configurable
from trainer.algorithms.core.losses import quantile_huber_loss
from trainer.algorithms.core.off_policy import OffPolicy
from trainer.algorithms.core.temperature import Temperature
from trainer.config.setting_types import FIXED, Count, CountOrZero, Positive, Scheduled
from trainer.experience.batches import Batch
from trainer.networks.critics import QFunctions
from trainer.networks.target import Target


@configurable()
class TQC(OffPolicy):
    """Truncated quantile critics (Kuznetsov et al., 2020): off-policy, for Box actions.

    It is SAC with critics that each give `n_quantiles` quantiles of the return. A target pools
    them and drops the highest, which keeps values from being overestimated.

    Choose it with `train_rl.algorithm = @TQC`. docs/algorithms.md lists its settings.
    """

    n_critics: Annotated[Count, FIXED] = 2
    n_quantiles: Annotated[Count, FIXED] = 25
    top_quantiles_to_drop_per_net: CountOrZero = 2
    ent_coef: Literal["auto"] | Scheduled = "auto"
    ent_coef_init: Positive = 1.0
    target_entropy: Literal["auto"] | float = "auto"

    def build(self) -> None:
        self.require_actions(continuous=True)
        self._kept = self.n_critics * (self.n_quantiles - self.top_quantiles_to_drop_per_net)
        if self._kept < 1:
            self.refuse("would drop all of its n_quantiles", "top_quantiles_to_drop_per_net")
        self.policy = self.make_policy("soft")
        self.critic = QFunctions(
            self.critic_features(),
            self.policy.head.packed,
            self.n_critics,
            self.critic_sizes,
            self.activation,
            outputs=self.n_quantiles,
        )
        self.actor_optimizer = self.make_optimizer(self.policy.own_parameters())
        self.critic_optimizer = self.make_optimizer(self.critic.parameters())
        self.critic_target = Target(self.critic)
        self.temperature = Temperature(
            self.policy, self.ent_coef, self.ent_coef_init, self.target_entropy, self.make_optimizer
        )

    def update(self, batch: Batch[Tensor]) -> Metrics:
        alpha = self.temperature()
        critic_loss, metrics = self.critic_loss(batch, alpha)
        self.critic_optimizer.step(critic_loss)
        self.critic_target.follow(self.tau)
        actor_loss, entropy = self.actor_loss(batch, alpha)
        self.actor_optimizer.step(actor_loss)
        metrics |= self.temperature.update(entropy, batch.obs)
        return metrics | {"loss/actor": actor_loss, "diagnostics/entropy": entropy}

    def critic_loss(self, batch: Batch[Tensor], alpha: Tensor | float) -> tuple[Tensor, Metrics]:
        """Pool all critics' next quantiles, drop the highest, and regress on the rest."""
        with torch.no_grad():
            action, log_prob, _ = self.policy(batch.next_obs).support()
            pooled = self.critic_target(batch.next_obs, action).transpose(0, 1).flatten(1)
            kept = pooled.topk(self._kept, largest=False).values
            y = batch.reward[:, None] + batch.discount[:, None] * (kept - alpha * log_prob)
        z = self.critic(batch.obs, batch.action)
        loss = (batch.weight * quantile_huber_loss(z, y).mean(2)).mean()
        error = (z.mean(2) - y.mean(1)).abs().mean(0)
        return loss, {"loss/critic": loss, "diagnostics/q": z.mean(), "td_error": error}

    def actor_loss(self, batch: Batch[Tensor], alpha: Tensor | float) -> tuple[Tensor, Tensor]:
        """E[α log π(a | s) − the mean of all quantiles], and the entropy."""
        action, log_prob, _ = self.policy(batch.obs).support()
        entropy = -log_prob.mean()
        return -alpha * entropy - self.critic(batch.obs, action).mean(), entropy
