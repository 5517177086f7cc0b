"""Parameters as views of one vector, so that an optimiser's step is a few operations in all."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    """One vector that holds the parameters. `deepcopy` and `.to()` take them out of it again.

    Parameters that already fill a vector stay where they are, so that whatever points at their
    memory stays valid when they get a new optimiser.
    """
    if _fill_one_vector(parameters):
        return runs(parameters)[0]
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    parts = flat.split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data = part.view(parameter.shape)
    return flat


def runs(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    """The parameters' memory as few vectors as possible: one, if they were flattened together."""
    spans: list[tuple[Tensor, int]] = []  # the first parameter of each run, and the run's size
    for parameter in parameters:
        if spans and _follows(parameter, *spans[-1]):
            first, size = spans.pop()
            spans.append((first, size + parameter.numel()))
        else:
            spans.append((parameter, parameter.numel()))
    return [_as_vector(first, size) for first, size in spans]


def _as_vector(first: Tensor, size: int) -> Tensor:
    if first.is_contiguous():
        return first.detach().as_strided((size,), (1,))
    return first.detach().flatten()


def _follows(parameter: Tensor, first: Tensor, size: int) -> bool:
    return (
        parameter.untyped_storage() is first.untyped_storage()
        and parameter.storage_offset() == first.storage_offset() + size
    )


def _fill_one_vector(parameters: Sequence[nn.Parameter]) -> bool:
    if not all(parameter.is_contiguous() for parameter in parameters):
        return False
    vectors = runs(parameters)
    return len(vectors) == 1 and vectors[0].nbytes == vectors[0].untyped_storage().nbytes()
