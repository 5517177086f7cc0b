"""The loss of quantile regression (Dabney et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """E_j[|τᵢ − 1{yⱼ < θᵢ}| Huber(yⱼ − θᵢ)] with τᵢ = (i + ½) / N, as [..., N].

    `quantiles` is [..., N], and `targets` is [..., M].
    """
    count = quantiles.shape[-1]
    tau = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    theta, y = torch.broadcast_tensors(quantiles[..., None], targets[..., None, :])
    return ((tau - (y < theta).float()).abs() * F.huber_loss(theta, y, reduction="none")).mean(-1)
