"""Joining, padding and rearranging."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.rules.table import RULES, Site, rule
from trainer.accelerate.strides import dense_strides, inverse, memory_order


def padded(x: Value, before: Sequence[int], after: Sequence[int], fill: Any = 0) -> Value:
    """`x` with margins of `fill`, whose widths are given for each axis."""
    filling = x.graph.value(fill, x.dtype)
    for axis in reversed(range(len(x.shape))):
        shapes = [(*x.shape[:axis], n[axis], *x.shape[axis + 1 :]) for n in (before, after)]
        parts = filling.expand(shapes[0]), x, filling.expand(shapes[1])
        x = x.graph.concat([part for part in parts if part.size], axis)
    return x


def slice_along(x: Value, axis: int, start: int, size: int) -> Value:
    starts, sizes = [0] * len(x.shape), list(x.shape)
    starts[axis], sizes[axis] = start, size
    return x.slice(starts, sizes)


@rule("cat")
def _cat(s: Site, parts: list[Value], dim: int = 0) -> Value:
    return s.graph.concat([s.typed(part) for part in parts if part.size], dim)


@rule("stack")
def _stack(s: Site, parts: list[Value], dim: int = 0) -> Value:
    shape = list(s.shape)
    shape[dim] = 1
    return _cat(s, [part.reshape(shape) for part in parts], dim)


@rule("constant_pad_nd")
def _pad(s: Site, x: Value, margins: list[int], fill: float = 0) -> Value:
    """Margins are pairs, from the last axis backwards. A negative one cuts."""
    margins = [*margins, *[0] * (2 * len(x.shape) - len(margins))]
    before, after = np.array(margins[-2::-2], int), np.array(margins[::-2], int)
    cut_before, cut_after = np.maximum(-before, 0), np.maximum(-after, 0)
    x = x.slice(cut_before.tolist(), (x.shape - cut_before - cut_after).tolist())
    if not x.size:
        return s.typed(fill)
    order = list(memory_order(x.strides))
    before, after = (before + cut_before)[order], (after + cut_after)[order]
    return padded(x.permute(order), before.tolist(), after.tolist(), fill).permute(inverse(order))


@rule("flip")
def _flip(s: Site, x: Value, dims: list[int]) -> Value:
    if x.size < 2:
        return x
    strides, last = list(x.strides), 0
    for dim in dims:
        last += (x.shape[dim] - 1) * strides[dim]
        strides[dim] *= -1
    return x.view(x.shape, strides, last).copy()


@rule("roll")
def _roll(s: Site, x: Value, shifts: list[int], dims: Sequence[int] = ()) -> Value:
    if x.size < 2:
        return x
    if not dims:
        x, dims = x.reshape([x.size]), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if cut := -shift % size:
            parts = slice_along(x, dim, cut, size - cut), slice_along(x, dim, 0, cut)
            x = s.graph.concat(parts, dim)
    return x


@rule("repeat")
def _repeat(s: Site, x: Value, counts: list[int]) -> Value:
    x = x.reshape([1] * (len(counts) - len(x.shape)) + list(x.shape))
    shape = [n for pair in zip(counts, x.shape, strict=True) for n in pair]
    return x.view(shape, [n for stride in x.strides for n in (0, stride)]).reshape(s.shape)


def _triangle(x: Value, diagonal: int, is_lower: bool) -> Value:
    rows, columns = (x.graph.constant(np.arange(n, dtype=np.int32)) for n in x.shape[-2:])
    beyond = columns - (rows + diagonal).reshape([rows.size, 1])
    return (beyond > 0 if is_lower else beyond < 0).where(0, x)


RULES.update(
    tril=lambda s, x, diagonal=0: _triangle(x, diagonal, is_lower=True),
    triu=lambda s, x, diagonal=0: _triangle(x, diagonal, is_lower=False),
)


@rule("slice_backward")
def _slice_backward(
    s: Site, g: Value, sizes: list[int], dim: int, start: int, end: int, step: int
) -> Value:
    places = range(sizes[dim])[start:end:step]
    zeros = s.typed(0).expand(sizes)
    if not g.size:
        return zeros
    if step == 1:
        before, after = [0] * len(sizes), [0] * len(sizes)
        before[dim], after[dim] = places.start, sizes[dim] - places.stop
        return padded(g, before, after)
    strides = list(dense_strides(tuple(sizes)))
    first = places.start * strides[dim]
    strides[dim] *= step
    return zeros.scatter(g, first, tuple(strides))


@rule("select_backward")
def _select_backward(s: Site, g: Value, sizes: list[int], dim: int, index: int) -> Value:
    shape, index = list(sizes), index % sizes[dim]
    shape[dim] = 1
    return _slice_backward(s, g.reshape(shape), sizes, dim, index, index + 1, 1)


@rule("diagonal_backward")
def _diagonal_backward(
    s: Site, g: Value, sizes: list[int], offset: int, dim1: int, dim2: int
) -> Value:
    strides = dense_strides(tuple(sizes))
    others = [
        n for axis, n in enumerate(strides) if axis not in (dim1 % len(sizes), dim2 % len(sizes))
    ]
    first = offset * strides[dim2] if offset > 0 else -offset * strides[dim1]
    return s.typed(0).expand(sizes).scatter(g, first, (*others, strides[dim1] + strides[dim2]))


@rule("diag_embed")
def _diag_embed(s: Site, x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    return _diagonal_backward(s, x, list(s.shape), offset, dim1, dim2)


@rule("replication_pad1d", "replication_pad2d")
def _pad_with_edges(s: Site, x: Value, margins: list[int]) -> Value:
    if min(margins) < 0:
        raise UnsupportedError("a negative margin")
    for number, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True)):
        axis = len(x.shape) - 1 - number
        edges = [
            slice_along(x, axis, place, 1).expand([*x.shape[:axis], width, *x.shape[axis + 1 :]])
            for place, width in ((0, before), (x.shape[axis] - 1, after))
        ]
        x = s.graph.concat([part for part in (edges[0], x, edges[1]) if part.size], axis)
    return x
