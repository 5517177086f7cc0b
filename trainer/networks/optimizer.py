"""Adam, AdamW, RAdam and RMSprop on one flat vector, so that a step is one loop."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from trainer.config.setting_types import NonNegative, Range, convert
from trainer.errors import ConfigError
from trainer.networks.base_optimizer import BaseOptimizer, parameter_list
from trainer.networks.flat import flatten

Rule = Literal["adam", "adamw", "radam", "rmsprop"]

_ADAM_BETAS = (0.9, 0.999)
_ADAMW_WEIGHT_DECAY = 0.01
_RMSPROP_DECAY = 0.99


class Optimizer(BaseOptimizer):
    """Adam, AdamW, RAdam or RMSprop: the same steps as torch's, after `clip_grad_norm_`.

    `step(loss)` computes the gradients of its own parameters and moves them. A parameter belongs
    to one optimiser. One that is frozen later is left alone until it is unfrozen; one that is
    frozen already is left out.

    Args:
        parameters: What it trains, such as `module.parameters()`.
        learning_rate: A number, or a tensor with no axes whose value may change between steps.
        max_grad_norm: A longer gradient is scaled down to this length.
        eps: Added to the root of the second moment.
        rule: 'adam', 'adamw', 'radam' or 'rmsprop'.
        betas: The decay rates of Adam's two moments. None is (0.9, 0.999).
        weight_decay: 'adamw' shrinks the weights by it, and the other rules add that multiple of
            the weights to the gradient. None is torch's default: 0.01 for 'adamw', and else 0.
    """

    first_moment: Tensor
    second_moment: Tensor
    first_rate: Tensor
    second_rate: Tensor
    steps: Tensor  # RAdam's alone

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float | Tensor,
        max_grad_norm: float | None = None,
        eps: float = 1e-8,
        rule: Rule = "adam",
        betas: Sequence[float] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        trained = [parameter for parameter in parameter_list(parameters) if parameter.requires_grad]
        super().__init__(trained, learning_rate, max_grad_norm)
        self.rule = convert(rule, Rule, "Optimizer.rule")
        self.eps = _non_negative(eps, "eps")
        self.betas = _checked_betas(betas, rule)
        if weight_decay is None:
            weight_decay = _ADAMW_WEIGHT_DECAY if rule == "adamw" else 0.0
        self.weight_decay = _non_negative(weight_decay, "weight_decay")

        self._flat = flatten(trained)
        self.register_buffer("first_moment", torch.zeros_like(self._flat))
        self.register_buffer("second_moment", torch.zeros_like(self._flat))
        # Adam's moments are kept bias-corrected: step t moves them by (1 − β) / (1 − βᵗ).
        second_rate = 1 - _RMSPROP_DECAY if rule == "rmsprop" else 1.0
        self.register_buffer("first_rate", torch.tensor(1.0, device=self._flat.device))
        self.register_buffer("second_rate", torch.tensor(second_rate, device=self._flat.device))
        if rule == "radam":
            self.register_buffer("steps", torch.zeros_like(self.first_rate))

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of `loss` as one vector, with zeros for the parameters that are frozen."""
        unfrozen = [parameter for parameter in self.trained if parameter.requires_grad]
        found = iter(torch.autograd.grad(loss, unfrozen, retain_graph=True, materialize_grads=True))
        parts = [next(found) if p.requires_grad else torch.zeros_like(p) for p in self.trained]
        return torch.cat([part.reshape(-1) for part in parts])

    def _descend(self, loss: Tensor, when: Tensor | bool) -> None:
        if any(p.untyped_storage() is not self._flat.untyped_storage() for p in self.trained):
            raise RuntimeError(
                "A parameter has left its optimiser's vector. Give each parameter to one "
                "Optimizer, and move or copy networks before making it."
            )
        if when is False:
            return
        gradient = self.gradient(loss)
        with torch.no_grad():
            moves = self._moves(when)
            if isinstance(when, Tensor):  # so that a NaN in a skipped step spreads nowhere
                gradient = torch.where(when.bool(), gradient, 0.0)
            if self.max_grad_norm is not None:
                gradient = gradient * (self.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)
            if isinstance(self.weight_decay, Tensor) or self.weight_decay:
                if self.rule == "adamw":
                    self._flat.mul_(1 - self.learning_rate * self.weight_decay * moves)
                else:
                    gradient = gradient + self.weight_decay * self._flat
            self.first_moment.lerp_(gradient, self.first_rate * moves)
            self.second_moment.lerp_(gradient * gradient, self.second_rate * moves)
            if self.rule == "radam":
                direction = self._rectified_direction()
                self.steps.add_(moves)
            else:
                direction = self.first_moment / (self.second_moment.sqrt() + self.eps)
            self._flat.sub_(direction * (self.learning_rate * moves))
            # Now autograd refuses a loss that was computed from the old values, as it would with
            # torch's optimisers. The views do not share the vector's version counter.
            torch.autograd.graph.increment_version([p for p in self.trained if p.requires_grad])
            if self.rule != "rmsprop":
                self._count_step(moves)

    def _rectified_direction(self) -> Tensor:
        """RAdam's (Liu et al., 2020): plain momentum at first, and then more and more Adam's."""
        step, beta = self.steps + 1, self.betas[1]
        seen = -(step * math.log(max(beta, 1e-30))).expm1()  # 1 − βᵗ
        longest = 2 / (1 - beta) - 1
        length = longest - 2 * step * (1 - seen) / seen
        share = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        adaptive = share.sqrt() / (self.second_moment.sqrt() + self.eps / seen.sqrt())
        return self.first_moment * torch.where(length > 5, adaptive, 1.0)

    def _moves(self, when: Tensor | bool) -> Tensor | float:
        """1 where this step is taken and 0 where it is not: one number, or one for each entry."""
        moves = when.float() if isinstance(when, Tensor) else float(when)
        if all(parameter.requires_grad for parameter in self.trained):
            return moves
        if self.first_rate.ndim == 0:  # From now on, entries differ in the steps they have taken.
            self._reshape_rates(self._flat.shape)
        flags = [self._flat.new_full((p.numel(),), p.requires_grad) for p in self.trained]
        return torch.cat(flags) * moves

    def _count_step(self, moves: Tensor | float) -> None:
        for rate, beta in zip((self.first_rate, self.second_rate), self.betas, strict=True):
            following = rate / (rate + beta)
            if isinstance(moves, Tensor):
                rate.copy_(rate.lerp(following, moves))
            elif moves:
                rate.copy_(following)

    def _reshape_rates(self, shape: torch.Size) -> None:
        for name in ("first_rate", "second_rate", "steps"):
            if (value := getattr(self, name, None)) is not None:
                setattr(self, name, value.flatten()[0].expand(shape).to(self._flat, copy=True))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state.get(f"{prefix}first_rate")
        if saved is not None and saved.shape != self.first_rate.shape:
            self._reshape_rates(self._flat.shape if saved.ndim else saved.shape)
        super()._load_from_state_dict(state, prefix, *rest)


def _non_negative(value: float | Tensor, name: str) -> float | Tensor:
    return value if isinstance(value, Tensor) else convert(value, NonNegative, f"Optimizer.{name}")


def _checked_betas(betas: Sequence[float] | None, rule: str) -> tuple[float, ...]:
    if betas is None:
        return _ADAM_BETAS
    if rule == "rmsprop":
        raise ConfigError("Optimizer.betas are Adam's, and the rule is 'rmsprop'.")
    pair = convert(betas, Sequence[Annotated[float, Range(0)]], "Optimizer.betas")
    if len(pair) != 2 or max(pair) >= 1:
        raise ConfigError(f"Optimizer.betas must be two numbers below 1, not {betas}.")
    return pair
