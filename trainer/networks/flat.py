"""Parameters as views of one vector, so that an optimiser's step is a few operations in all."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Move the parameters into one new vector. `deepcopy` and `.to()` undo this."""
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.data = part.view(parameter.shape)
    return flat


def runs(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    """The parameters' memory as few vectors as possible: one, if they were flattened together."""
    spans: list[tuple[Tensor, int]] = []
    for parameter in parameters:
        if spans and _follows(parameter, *spans[-1]):
            spans[-1] = spans[-1][0], spans[-1][1] + parameter.numel()
        else:
            spans.append((parameter, parameter.numel()))
    return [
        first.detach().as_strided((size,), (1,))
        if first.is_contiguous()
        else first.detach().flatten()
        for first, size in spans
    ]


def _follows(parameter: Tensor, first: Tensor, size: int) -> bool:
    return (
        parameter.untyped_storage() is first.untyped_storage()
        and parameter.storage_offset() == first.storage_offset() + size
    )
