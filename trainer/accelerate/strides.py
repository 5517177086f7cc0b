"""Shapes and strides. A stride counts elements, and is 0 on an axis of size 1."""

import functools
import math
from collections.abc import Sequence

import numpy as np

Shape = tuple[int, ...]


@functools.cache
def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides that show the same elements in `new_shape`, or None if that takes a copy."""
    if 0 in shape:
        return dense_strides(new_shape)
    runs: list[list[int]] = []  # of axes that continue each other: [elements, innermost stride]
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    found = []
    for size in new_shape:
        if size > 1:
            if runs[0][0] % size:
                return None
            runs[0][0] //= size
        found.append(runs[0][0] * runs[0][1] if size > 1 else 0)
        if runs and runs[0][0] == 1:
            del runs[0]
    return tuple(found)


def window(memory: np.ndarray, offset: int, shape: Shape, strides: Shape) -> np.ndarray:
    """A view of dense `memory`. NumPy refuses one that reaches outside it."""
    size = memory.itemsize
    return np.ndarray(shape, memory.dtype, memory, offset * size, [n * size for n in strides])


def memory_order(strides: Shape) -> Shape:
    """The axes from the outermost in memory to the innermost. Those of stride 0 stay in place."""
    moving = iter(
        sorted(filter(strides.__getitem__, range(len(strides))), key=lambda a: -strides[a])
    )
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def inverse(order: Sequence[int]) -> Shape:
    """The permutation that undoes `order`."""
    return tuple(order.index(axis) for axis in range(len(order)))
