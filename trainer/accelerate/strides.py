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


def runs(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Each run of axes that continue each other, as its elements and its innermost stride."""
    found: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if found and found[-1][1] == size * stride:
            found[-1] = (found[-1][0] * size, stride)
        elif size > 1:
            found.append((size, stride))
    return found


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides that show the same elements in `new_shape`, or None if that takes a copy."""
    if 0 in shape:
        return dense_strides(new_shape)
    remaining, found = iter(runs(shape, strides)), []
    left, stride = 1, 0  # of the current run
    for size in new_shape:
        if size > 1 and left == 1:
            left, stride = next(remaining)
        if left % size:
            return None
        left //= size
        found.append(left * stride if size > 1 else 0)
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
