"""Adam and RMSprop on one flat vector, in tensor operations only, so that they can be captured."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from trainer.networks.flat import flatten

_BETAS, _RMSPROP_DECAY = (0.9, 0.999), 0.99


class Optimizer(nn.Module):
    """Takes the same steps as torch's, after `clip_grad_norm_`. Each parameter has one optimiser.

    `learning_rate` may be a tensor with no axes, whose value can then change between steps.
    """

    first_moment: Tensor
    second_moment: Tensor
    first_rate: Tensor
    second_rate: Tensor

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
        self.register_buffer("first_moment", torch.zeros_like(self._flat))
        self.register_buffer("second_moment", torch.zeros_like(self._flat))
        # Adam's moments are kept bias-corrected: step t moves them by (1 − β) / (1 − βᵗ).
        self.register_buffer("first_rate", torch.tensor(1.0))
        self.register_buffer(
            "second_rate", torch.tensor(1.0 if self._is_adam else 1 - _RMSPROP_DECAY)
        )

    def gradient(self, loss: Tensor) -> Tensor:
        """With respect to this optimiser's parameters alone, as one vector."""
        parts = torch.autograd.grad(loss, self._trained, retain_graph=True, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    def step(self, loss: Tensor, when: Tensor | bool = True) -> None:
        """Descend `loss`. A false `when` changes nothing, and as a tensor it needs no branch."""
        if any(p.untyped_storage() is not self._flat.untyped_storage() for p in self._trained):
            raise RuntimeError(
                "A parameter has left its optimiser's vector. Give each parameter to one "
                "Optimizer, and move or copy networks before making it."
            )
        gradient = self.gradient(loss)
        on = when.float() if isinstance(when, Tensor) else float(when)
        with torch.no_grad():
            if self.max_grad_norm is not None:
                gradient = gradient * (self.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)
            self.first_moment.lerp_(gradient, self.first_rate * on)
            self.second_moment.lerp_(gradient * gradient, self.second_rate * on)
            direction = self.first_moment / (self.second_moment.sqrt() + self.eps)
            self._flat.sub_(direction * (self.learning_rate * on))
            # Now autograd refuses a loss that was computed from the old values, as it would with
            # torch's optimisers. The views do not share the vector's version counter.
            torch.autograd.graph.increment_version(self._trained)
            if self._is_adam:
                for rate, beta in zip((self.first_rate, self.second_rate), _BETAS, strict=True):
                    following = rate / (rate + beta)
                    rate.copy_(following if when is True else rate.lerp(following, on))
