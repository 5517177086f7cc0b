"""The weight α of the entropy bonus, fixed or learned (Haarnoja et al., 2018, section 5)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer.envs.spec import MASK, Obs
from trainer.networks.optimizer import Optimizer

# Of the largest entropy that discrete actions can have. The 0.98 of Christodoulou (2019) keeps
# the policy close to uniform, and lets α grow without bound once it has found what is better.
_DISCRETE_SHARE = 0.5


class Temperature(nn.Module):
    def __init__(
        self, policy: Any, ent_coef: Any, initial: float, target_entropy: Any, learning_rate: Any
    ) -> None:
        super().__init__()
        self._action_size = int(policy.spec.action_size)
        self._action_count = math.prod(policy.spec.choices)
        self._legal = getattr(policy.head.packed, "legal", None)
        self._target = target_entropy
        self._fixed = None if isinstance(ent_coef, str) else ent_coef
        if self._fixed is None:
            self.log_alpha = nn.Parameter(torch.tensor(math.log(initial)))
            self.optimizer = Optimizer([self.log_alpha], learning_rate)

    def forward(self) -> Tensor | float:
        return self.log_alpha.detach().exp() if self._fixed is None else self._fixed

    def loss(self, entropy: Tensor, obs: Obs) -> Tensor:
        """log α (H − target), so α falls while the entropy is above its target."""
        return self.log_alpha * (entropy.detach() - self._target_entropy(obs))

    def update(self, entropy: Tensor, obs: Obs) -> dict[str, Tensor]:
        if self._fixed is not None:
            return {}
        self.optimizer.step(self.loss(entropy, obs))
        return {"diagnostics/ent_coef": self()}

    def _target_entropy(self, obs: Obs) -> Tensor | float:
        if self._target != "auto":
            return self._target
        if self._legal is None:
            return -float(self._action_size)
        if MASK not in obs:
            return _DISCRETE_SHARE * math.log(self._action_count)
        return _DISCRETE_SHARE * self._legal(obs[MASK]).float().sum(1).log().mean()
