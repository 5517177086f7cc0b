"""Conservative Q-learning (Kumar et al., 2020): CQL(H), in its actor-critic form on top of SAC."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from trainer.algorithms.core.learner import Metrics, configurable
from trainer.algorithms.core.off_policy import NOT_OFFLINE
from trainer.algorithms.sac import SAC
from trainer.config.setting_types import Count, Scheduled
from trainer.envs.spec import MASK, Obs
from trainer.experience.batches import Batch
from trainer.networks.distributions import SquashedGaussian, masked


@configurable(without=[*NOT_OFFLINE, "recurrent", "recurrent_size", "sequence_length"])
class CQL(SAC):
    """Conservative Q-learning (Kumar et al., 2020): offline, for Box or discrete actions.

    It is SAC on `train_rl.dataset`, with a penalty of weight `conservative_weight` that lowers the
    values of actions which the data does not hold.

    Choose it with `train_rl.algorithm = @CQL`. docs/algorithms.md lists its settings.
    """

    conservative_weight: Scheduled = 1.0
    n_sampled_actions: Count = 10  # for Box actions: so many uniform, and so many from the policy
    backup_entropy: bool = False

    offline: ClassVar[bool] = True

    def build(self) -> None:
        super().build()
        self._is_discrete = bool(self.spec.choices)

    def critic_loss(self, batch: Batch[Tensor], alpha: Tensor | float) -> tuple[Tensor, Metrics]:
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
            actions = torch.cat([own, uniform])
            log_p = torch.cat([log_p, log_uniform]).squeeze(2)
        return (self.critic.of_several(obs, actions) - log_p).logsumexp(1) - math.log(len(actions))

    def held_out_losses(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        policy = self.policy(batch.obs)
        alpha = self.temperature() if self.backup_entropy else 0.0
        if self._is_discrete:
            error = -policy.log_prob(batch.action)
        else:  # A squashed Gaussian's likelihood would measure only the actions at the limits.
            error = (policy.mode() - batch.action).square().mean(1)
        td_error = super().critic_loss(batch, alpha)[1]["td_error"]
        return {"loss/held_out": error, "loss/held_out_td": td_error}
