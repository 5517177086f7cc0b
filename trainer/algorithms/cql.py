"""Conservative Q-learning (Kumar et al., 2020): CQL(H), in its actor-critic form on top of SAC."""

import math
from typing import Any, ClassVar

import gin
import torch
from torch import Tensor

from trainer.algorithms.core.algorithm import Metrics
from trainer.algorithms.core.off_policy import NOT_OFFLINE
from trainer.algorithms.sac import SAC
from trainer.config.setting_types import Count, Scheduled
from trainer.envs.spec import MASK, Obs
from trainer.experience.ring import Batch
from trainer.networks.distributions import SquashedGaussian, masked


@gin.configurable(module="trainer", denylist=NOT_OFFLINE)
class CQL(SAC):
    conservative_weight: Scheduled = 1.0
    n_sampled_actions: Count = 10  # for Box actions: so many uniform, and so many from the policy
    backup_entropy: bool = False

    offline: ClassVar[bool] = True

    def build(self) -> None:
        super().build()
        self._is_discrete = bool(self.spec.choices)

    def critic_loss(self, batch: Batch, alpha: Any) -> tuple[Tensor, Metrics]:
        """Equation 4: SAC's loss + weight × Σᵢ E[log Σₐ exp Qᵢ(s, a) − Qᵢ(s, a in the data)]."""
        bellman_loss, metrics = super().critic_loss(batch, alpha if self.backup_entropy else 0.0)
        gap = self.soft_maximum(batch.obs) - self.critic(batch.obs, batch.action).squeeze(2)
        penalty = (batch.weight * gap).mean() * self.n_critics
        loss = bellman_loss + self.conservative_weight * penalty
        return loss, metrics | {"loss/conservative": penalty}

    def soft_maximum(self, obs: Obs) -> Tensor:
        """log Σₐ exp Q(s, a), as [critic, batch].

        For Box actions, appendix F's estimate by importance sampling: the log of the mean of
        exp Q(s, a) / p(a), over N actions with p uniform and N with p = π(· | s).
        """
        if self._is_discrete:
            legal = self.policy.head.packed.legal(obs.get(MASK))
            return masked(self.critic(obs, None), legal).logsumexp(2)
        with torch.no_grad():
            policy = self.policy(obs)
            shape = self.n_sampled_actions, *policy.mean.shape
            own, log_p, _ = SquashedGaussian(policy.mean.expand(shape), policy.log_std).support()
            uniform = 2 * torch.rand_like(own) - 1
            log_uniform = torch.full_like(log_p, -own.shape[2] * math.log(2))
            actions, log_p = torch.cat([own, uniform]), torch.cat([log_p, log_uniform]).squeeze(2)
        return (self.critic.of_several(obs, actions) - log_p).logsumexp(1) - math.log(len(actions))

    def held_out_losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, alpha = self.policy(batch.obs), self.temperature() if self.backup_entropy else 0.0
        if self._is_discrete:
            error = -policy.log_prob(batch.action)
        else:  # A squashed Gaussian's likelihood would measure only the actions at the limits.
            error = (policy.mode() - batch.action).square().mean(1)
        td_error = super().critic_loss(batch, alpha)[1]["td_error"]
        return {"loss/held_out": error, "loss/held_out_td": td_error}
