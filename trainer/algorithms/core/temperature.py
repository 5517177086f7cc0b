"""The weight α of the entropy bonus, fixed or learned (Haarnoja et al., 2018, section 5)."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from trainer.envs.spec import MASK, Obs
from trainer.networks.actions import Enumerated
from trainer.networks.base_optimizer import BaseOptimizer
from trainer.networks.policy import Policy

# The target's share of the largest entropy that discrete actions can have. The 0.98 of
# Christodoulou (2019) keeps the policy close to uniform, and lets α grow without bound once the
# policy has found what is better.
_DISCRETE_SHARE = 0.5


class Temperature(nn.Module):
    """SAC's α. Calling it gives the value, and `update` moves it towards an entropy target.

    Args:
        policy: The policy whose entropy it weighs.
        ent_coef: 'auto' learns α. A number or a tensor is α itself.
        initial: The value from which a learned α starts.
        target_entropy: A number, or 'auto': minus the number of Box entries, or for discrete
            actions half of the largest possible entropy.
        make_optimizer: The algorithm's method of that name.
    """

    def __init__(
        self,
        policy: Policy,
        ent_coef: Literal["auto"] | float | Tensor,
        initial: float,
        target_entropy: Literal["auto"] | float,
        make_optimizer: Callable[[list[nn.Parameter]], BaseOptimizer],
    ) -> None:
        super().__init__()
        actions = policy.head.packed
        self._action_size = int(policy.spec.action_size)
        self._action_count = math.prod(policy.spec.choices)
        self._legal = actions.legal if isinstance(actions, Enumerated) else None
        self._target = target_entropy
        self._fixed = None if isinstance(ent_coef, str) else ent_coef
        if self._fixed is None:
            self.log_alpha = nn.Parameter(torch.tensor(math.log(initial)))
            self.optimizer = make_optimizer([self.log_alpha])

    def forward(self) -> Tensor | float:
        return self.log_alpha.detach().exp() if self._fixed is None else self._fixed

    def loss(self, entropy: Tensor, obs: Obs) -> Tensor:
        """log α (H − target), so α falls while the entropy is above its target."""
        return self.log_alpha * (entropy.detach() - self._target_entropy(obs))

    def update(self, entropy: Tensor, obs: Obs) -> dict[str, Tensor | float]:
        """One gradient step, if α is learned. Returns what is logged."""
        if self._fixed is not None:
            return {}
        self.optimizer.step(self.loss(entropy, obs))
        return {"diagnostics/ent_coef": self()}

    def _target_entropy(self, obs: Obs) -> Tensor | float:
        if self._target != "auto":
            return self._target
        if self._legal is None:
            return -float(self._action_size)
        legal = self._legal(obs.get(MASK))
        if legal is None:
            return _DISCRETE_SHARE * math.log(self._action_count)
        return _DISCRETE_SHARE * legal.float().sum(1).log().mean()
