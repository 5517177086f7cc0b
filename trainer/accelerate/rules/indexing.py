"""Joining, gathering and scattering."""

from typing import Any

import numpy as np

from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.rules.table import MEAN, NO_REDUCTION, RULES, Site, rule


@rule("cat")
def _cat(s: Site, parts: list[Value], dim: int = 0) -> Value:
    return s.graph.concat([s.typed(part) for part in parts if part.size], dim)


@rule("stack")
def _stack(s: Site, parts: list[Value], dim: int = 0) -> Value:
    shape = list(s.shape)
    shape[dim] = 1
    return _cat(s, [part.reshape(shape) for part in parts], dim)


@rule("scatter")
def _scatter(s: Site, x: Value, dim: int, index: Value, source: Any, **options: Any) -> Value:
    if "reduce" in options:
        raise UnsupportedError("aten.scatter with a reduction")
    source = s.typed(source)
    source = source.slice([0] * len(index.shape), index.shape) if source.shape else source
    operands = x, index, source.expand(index.shape)
    return s.graph.node("ScatterElements", *operands, shape=x.shape, axis=dim, **options)


@rule("index_select")
def _index_select(s: Site, x: Value, dim: int, index: Value) -> Value:
    dim %= len(x.shape)
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    return s.graph.node("Gather", x, index, shape=shape, axis=dim)


@rule("index_add")
def _index_add(s: Site, x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    along = [size if axis == dim % len(x.shape) else 1 for axis, size in enumerate(source.shape)]
    places = index.reshape(along).expand(source.shape)
    return _scatter(s, x, dim, places, source * alpha, reduction="add")


def _as_one_axis(x: Value, indices: list[Value | None]) -> tuple[Value, int, Value]:
    """Merge the neighbouring axes that integer tensors index: (x merged, that axis, its index)."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    first, last = given[0][0], given[-1][0]
    if last - first + 1 != len(given) or any(index.dtype.kind != "i" for _, index in given):
        raise UnsupportedError("indexing by a mask, or by tensors on axes that are not neighbours")
    merged = x.graph.ints(0)
    for axis, index in given:
        merged = merged * x.shape[axis] + index.cast(np.int64).apply("Mod", x.shape[axis])
    size = int(np.prod(x.shape[first : last + 1]))
    return x.reshape((*x.shape[:first], size, *x.shape[last + 1 :])), first, merged


@rule("index")
def _index(s: Site, x: Value, indices: list[Value | None]) -> Value:
    return _index_select(s, *_as_one_axis(x, indices))


@rule("index_put", "_index_put_impl")
def _index_put(
    s: Site, x: Value, indices: list[Any], values: Value, accumulate: bool = False, *_: Any
) -> Value:
    x, axis, index = _as_one_axis(x, indices)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, index.size, *after)
    values = values.expand((*before, *index.shape, *after)).reshape(shape)
    places = index.reshape((index.size, *[1] * len(after))).expand(shape)
    return _scatter(s, x, axis, places, values, reduction="add" if accumulate else "none")


@rule("slice_backward")
def _slice_backward(
    s: Site, g: Value, sizes: list[int], dim: int, start: int, end: int, step: int
) -> Value:
    places = np.arange(sizes[dim])[start:end:step]
    if step != 1 or not places.size:
        return _index_add(s, s.typed(0).expand(sizes), dim, s.graph.ints(places), g)

    def zeros(count: int) -> Value:
        shape = list(sizes)
        shape[dim] = count
        return s.graph.constant(np.zeros(shape, s.dtype))

    return _cat(s, [zeros(places[0]), g, zeros(sizes[dim] - places[-1] - 1)], dim)


@rule("select_backward")
def _select_backward(s: Site, g: Value, sizes: list[int], dim: int, index: int) -> Value:
    shape, index = list(sizes), index % sizes[dim]
    shape[dim] = 1
    return _slice_backward(s, g.reshape(shape), sizes, dim, index, index + 1, 1)


@rule("embedding_dense_backward")
def _embedding_backward(
    s: Site, g: Value, index: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    if by_frequency:
        raise UnsupportedError("an embedding whose gradient is scaled by frequency")
    g = g.reshape([index.size, s.shape[1]]) * ~index.reshape([index.size, 1]).equals(padding)
    return _index_add(s, s.typed(0).expand(s.shape), 0, index, g)


@rule("flip")
def _flip(s: Site, x: Value, dims: list[int]) -> Value:
    for dim in dims:
        x = _index_select(s, x, dim, s.graph.ints(range(x.shape[dim] - 1, -1, -1)))
    return x


RULES.update(
    gather=lambda s, x, dim, index, sparse_grad=False: s.graph.node(
        "GatherElements", x, index, shape=s.shape, axis=dim
    ),
    scatter_add=lambda s, x, dim, index, source: _scatter(
        s, x, dim, index, source, reduction="add"
    ),
    embedding=lambda s, table, index, *options: _index_select(s, table, 0, index),
    repeat=lambda s, x, times: s.graph.node(
        "Tile",
        x.reshape([1] * (len(times) - len(x.shape)) + list(x.shape)),
        s.graph.ints(times),
        shape=s.shape,
    ),
)


def _picked(s: Site, x: Value, target: Value, weight: Value | None, ignored: int) -> Value:
    """The weight of each entry of `x` in a negative log-likelihood."""
    if len(x.shape) != 2:
        raise UnsupportedError("aten.nll_loss without a batch axis")
    target = target.reshape([target.size, 1])
    hits = s.typed(
        target.equals(s.graph.ints(range(x.shape[1]))).apply("And", ~target.equals(ignored))
    )
    return hits if weight is None else hits * weight


@rule("nll_loss_forward")
def _nll_loss(
    s: Site, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value | None]:
    weights = _picked(s, x, target, weight, ignored)
    losses, count = (weights > 0).where(-x * weights, 0), weights.reduce("ReduceSum", [0, 1])
    if reduction == NO_REDUCTION:
        return losses.reduce("ReduceSum", [1]), None
    return losses.reduce("ReduceSum", [0, 1]) / (count if reduction == MEAN else 1), count


@rule("nll_loss_backward")
def _nll_loss_backward(s: Site, g: Value, x: Value, *arguments: Any) -> Value:
    target, weight, reduction, ignored, count = arguments
    g = g / count if reduction == MEAN else g
    return -g.reshape([g.size, 1]) * _picked(s, x, target, weight, ignored)
