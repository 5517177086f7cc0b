"""Adam and RMSprop on one flat vector, in tensor operations only, so that they can be captured."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from trainer.networks.flat import flatten


class Optimizer(nn.Module):
    """Takes the same steps as torch's, after `clip_grad_norm_`. Each parameter has one optimiser.

    `learning_rate` may be a tensor with no axes, whose value can then change between steps.
    """

    first_moment: Tensor
    second_moment: Tensor
    corrections: Tensor

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float | Tensor,
        max_grad_norm: float | None = None,
        eps: float = 1e-8,
        rule: Literal["adam", "rmsprop"] = "adam",
    ) -> None:
        super().__init__()
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._flat = flatten(self._trained)
        self.learning_rate, self.max_grad_norm, self.eps = learning_rate, max_grad_norm, eps
        self._is_adam = rule == "adam"
        self._rates = (0.1, 0.001) if self._is_adam else (1.0, 0.01)  # 1 − β₁ and 1 − β₂
        self.register_buffer("first_moment", torch.zeros_like(self._flat))
        self.register_buffer("second_moment", torch.zeros_like(self._flat))
        self.register_buffer("corrections", torch.zeros(2))  # 1 − β₁ᵗ and 1 − β₂ᵗ

    def gradient(self, loss: Tensor) -> Tensor:
        """With respect to this optimiser's parameters alone, as one vector."""
        parts = torch.autograd.grad(loss, self._trained, retain_graph=True, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    def step(self, loss: Tensor, when: Tensor | bool = True) -> None:
        """Descend `loss`. A false `when` changes nothing, and as a tensor it needs no branch."""
        if any(p.untyped_storage() is not self._flat.untyped_storage() for p in self._trained):
            raise RuntimeError(
                "A parameter has left its optimiser's vector. Give each parameter to one Optimizer, "
                "and move or copy networks before making it."
            )
        gradient = self.gradient(loss)
        on = when.float() if isinstance(when, Tensor) else float(when)
        with torch.no_grad():
            if self.max_grad_norm is not None:
                gradient = gradient * (self.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)
            self.first_moment.lerp_(gradient, self._rates[0] * on)
            self.second_moment.lerp_(gradient * gradient, self._rates[1] * on)
            rate, eps = self.learning_rate * on, self.eps
            if self._is_adam:
                self.corrections.add_(
                    (1 - self.corrections) * (self._flat.new_tensor(self._rates) * on)
                )
                first, second = self.corrections.clamp(min=1e-12)  # 0 until a step is taken
                rate, eps = rate * second.sqrt() / first, eps * second.sqrt()  # type: ignore[assignment]
            self._flat.sub_(self.first_moment / (self.second_moment.sqrt() + eps) * rate)
