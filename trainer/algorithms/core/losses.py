"""Pure losses that several algorithms share.

Each checks its arguments' shapes, since a stray axis would broadcast into another loss in silence.
The checks run only while an update is recorded, so they cost a replay nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def check_shapes(**described: tuple[Tensor, str]) -> None:
    """Raise ValueError unless each tensor has the named axes, and axes of one name agree.

    For example, `check_shapes(q=(q, "critic batch"), target=(target, "batch"))`.
    """
    sizes: dict[str, int] = {}
    for name, (tensor, text) in described.items():
        axes = text.split()
        fits = tensor.ndim == len(axes)
        for axis, size in zip(axes, tensor.shape, strict=False):
            fits = fits and sizes.setdefault(axis, size) == size
        if not fits:
            found = ", ".join(f"{key} is {list(x.shape)}" for key, (x, _) in described.items())
            raise ValueError(f"{name} must be [{', '.join(axes)}]. Here {found}.")


def standardized(x: Tensor) -> Tensor:
    """`x` with mean 0 and deviation 1. A single row has no deviation, and stays as it is."""
    if len(x) == 1:
        return x
    return (x - x.mean()) / (x.std() + 1e-8)


def td_loss(q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Σᵢ E[w (Qᵢ − y)²], for [critic, batch] values and [batch] targets and weights."""
    check_shapes(q=(q, "critic batch"), target=(target, "batch"), weight=(weight, "batch"))
    return (weight * (q - target).square()).mean() * len(q)


def value_loss(value: Tensor, target: Tensor) -> Tensor:
    """E[(V − y)²], for [batch] values and targets."""
    check_shapes(value=(value, "batch"), target=(target, "batch"))
    return F.mse_loss(value, target)


def likelihood_loss(log_prob: Tensor, weight: Tensor) -> Tensor:
    """−E[w log π(a | s)], for [batch] tensors. Advantages as w give the policy gradient."""
    check_shapes(log_prob=(log_prob, "batch"), weight=(weight, "batch"))
    return -(weight * log_prob).mean()


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Eⱼ[|τᵢ − 1{yⱼ < θᵢ}| Huber(yⱼ − θᵢ)] with τᵢ = (i + ½) / N (Dabney et al., 2018).

    `quantiles` is [batch, N] or [critic, batch, N], as is the result. `targets` is [batch, M].
    """
    axes = "critic batch N" if quantiles.ndim == 3 else "batch N"
    check_shapes(quantiles=(quantiles, axes), targets=(targets, "batch M"))
    count = quantiles.shape[-1]
    tau = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    theta, y = torch.broadcast_tensors(quantiles[..., None], targets[..., None, :])
    side = (tau - (y < theta).float()).abs()
    return (side * F.huber_loss(theta, y, reduction="none")).mean(-1)
