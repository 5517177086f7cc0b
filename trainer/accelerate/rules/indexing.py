"""Joining and selecting."""

import numpy as np

from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.rules.table import Site, rule


def padded(x: Value, axis: int, before: int, size: int) -> Value:
    """`x` among zeros: `before` of them ahead of it, and as many after as make up `size`."""

    def zeros(count: int) -> Value:
        return x.graph.value(0, x.dtype).expand((*x.shape[:axis], count, *x.shape[axis + 1 :]))

    parts = zeros(before), x, zeros(size - before - x.shape[axis])
    return x.graph.concat([part for part in parts if part.size], axis)


@rule("cat")
def _cat(s: Site, parts: list[Value], dim: int = 0) -> Value:
    return s.graph.concat([s.typed(part) for part in parts if part.size], dim)


@rule("stack")
def _stack(s: Site, parts: list[Value], dim: int = 0) -> Value:
    shape = list(s.shape)
    shape[dim] = 1
    return _cat(s, [part.reshape(shape) for part in parts], dim)


@rule("index_select")
def _index_select(s: Site, x: Value, dim: int, index: Value) -> Value:
    """Neighbours that are known beforehand are a view."""
    places = index.data
    if places is None or not (x.shape and places.size) or (np.diff(places.ravel()) != 1).any():
        raise UnsupportedError("a selection that is no slice")
    starts = [0] * len(x.shape)
    starts[dim] = places.item(0)
    return x.slice(starts, s.shape)


@rule("slice_backward")
def _slice_backward(
    s: Site, g: Value, sizes: list[int], dim: int, start: int, end: int, step: int
) -> Value:
    places = range(sizes[dim])[start:end:step]
    if step != 1 or not places:
        raise UnsupportedError("a slice with gaps")
    return padded(g, dim % len(sizes), places[0], sizes[dim])


@rule("select_backward")
def _select_backward(s: Site, g: Value, sizes: list[int], dim: int, index: int) -> Value:
    shape, index = list(sizes), index % sizes[dim]
    shape[dim] = 1
    return _slice_backward(s, g.reshape(shape), sizes, dim, index, index + 1, 1)
