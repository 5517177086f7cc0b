"""Reading and writing at indices that are known only when the graph runs.

Each index is checked against its axis, and the indices of all axes then become one array of
offsets into memory, at which a Gather reads or a Scatter writes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.graph import BOOL, INT64, UnsupportedError, Value
from trainer.accelerate.rules.reductions import total
from trainer.accelerate.rules.table import MEAN, NO_REDUCTION, RULES, Site, rule
from trainer.accelerate.strides import Shape, inverse, memory_order

_COMBINATIONS = {"sum": "Add", "add": "Add", "prod": "Mul", "multiply": "Mul"}
_COMBINATIONS |= {"amax": "Max", "amin": "Min"}


class _Selection(NamedTuple):
    """Elements of an array: the one at a position of `offsets` is that far into memory, plus
    the position's distance by `strides`.
    """

    offsets: Value
    strides: Shape


def _checked(s: Site, index: Value, size: int, wraps: bool = False) -> Value:
    """`index`, which stops the program if it is out of range. With `wraps`, −1 is the last."""
    return index.checked(size, wraps, s.operator)


def _with_axis(x: Value) -> Value:
    """Torch indexes a tensor without axes as one of length 1."""
    return x if x.shape else x.reshape([1])


def _by_element(s: Site, x: Value, dim: int, index: Value) -> _Selection:
    """The selection of `gather` and `scatter`, which have an index for each element."""
    strides = list(x.strides)
    offsets = _checked(s, _with_axis(index), x.shape[dim]) * strides[dim]
    strides[dim] = 0
    return _Selection(offsets, tuple(strides))


def _by_slice(s: Site, x: Value, dim: int, index: Value, wraps: bool = False) -> _Selection:
    """The selection of `index_select` and its kin, which have an index for each slice."""
    before: list[Value | None] = [None] * (dim % len(x.shape))
    return _by_axes(s, x, [*before, index.reshape([index.size])], wraps)


def _by_axes(s: Site, x: Value, indices: Sequence[Value | None], wraps: bool) -> _Selection:
    """The selection of `x[indices]`. The indices' common shape takes the place of their axes if
    those are neighbours, and otherwise comes first.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype.kind != "i" for index in given.values()):
        raise UnsupportedError("indexing with a mask")
    parts = [_checked(s, i, x.shape[axis], wraps) * x.strides[axis] for axis, i in given.items()]
    offsets = sum(parts[1:], parts[0])
    first = min(given) if max(given) - min(given) < len(given) else 0
    kept = [axis for axis in range(len(x.shape)) if axis not in given]
    shape, strides = [x.shape[axis] for axis in kept], [x.strides[axis] for axis in kept]
    shape[first:first] = offsets.shape
    strides[first:first] = [0] * len(offsets.shape)
    offsets = offsets.reshape([*offsets.shape, *[1] * (len(kept) - first)])
    return _Selection(offsets.expand(shape), tuple(strides))


def _read(x: Value, selection: _Selection) -> Value:
    offsets, strides = selection
    return x.graph.node("Gather", x, offsets, shape=offsets.shape, strides=strides)


def _writable(s: Site, x: Value) -> Value:
    """`x` in memory that a Scatter may write: its own if the call is in place, or else a copy's."""
    x = _with_axis(x)
    if s.replace_storage:
        return x
    order = memory_order(x.strides)
    ordered = x.permute(order)
    return (ordered if ordered.is_whole else ordered.copy()).permute(inverse(order))


def _write(s: Site, x: Value, selection: _Selection, new: Any, by: str = "Set") -> Value | None:
    """`x` with `new` at the selection, or combined with what is there. `x` is `_writable`.

    A call in place has no result to write afterwards, because it changes the storage itself.
    """
    offsets, strides = selection
    new = x.graph.value(new, x.dtype).expand(offsets.shape)
    if x.dtype == BOOL and by == "Add":
        by = "Or"
    written = x.base.scatter(new, x.offset, strides, offsets, by)
    if s.replace_storage:
        s.replace_storage(written)
        return None
    return written.view(x.shape, x.strides, x.offset)


@rule("gather")
def _gather(s: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return _read(x, _by_element(s, _with_axis(x), dim, index))


@rule("index", "_unsafe_index")
def _index(s: Site, x: Value, indices: list[Value | None]) -> Value:
    return _read(x, _by_axes(s, x, indices, wraps=True))


@rule("index_select")
def _index_select(s: Site, x: Value, dim: int, index: Value) -> Value:
    places = index.data
    if places is not None and x.shape and places.size and (np.diff(places.ravel()) == 1).all():
        starts = [0] * len(x.shape)  # neighbours that are known beforehand are a view
        starts[dim] = places.item(0)
        return x.slice(starts, s.shape)
    return _read(x, _by_slice(s, _with_axis(x), dim, index))


@rule("take")
def _take(s: Site, x: Value, index: Value) -> Value:
    return _index(s, x.reshape([x.size]), [index])


@rule("embedding")
def _embedding(s: Site, table: Value, index: Value, *_: Any) -> Value:
    return _read(table, _by_axes(s, table, [index], wraps=False))


@rule("embedding_dense_backward")
def _embedding_backward(
    s: Site, g: Value, index: Value, rows: int, padding: int, by_frequency: bool
) -> Value | None:
    if by_frequency:
        raise UnsupportedError("an embedding whose gradient is scaled by frequency")
    if padding >= 0:
        g = index.equals(padding).reshape([*index.shape, 1]).where(0, g)
    zeros = s.typed(0).expand(s.shape).copy()
    return _write(s, zeros, _by_axes(s, zeros, [index], wraps=False), g, "Add")


@rule("scatter")
def _scatter(
    s: Site, x: Value, dim: int, index: Value, new: Any, reduce: str | None = None
) -> Value | None:
    if not index.size:
        return x
    if isinstance(new, Value) and new.shape:
        new = new.slice([0] * len(new.shape), _with_axis(index).shape)
    x = _writable(s, x)
    return _write(
        s, x, _by_element(s, x, dim, index), new, _COMBINATIONS[reduce] if reduce else "Set"
    )


@rule("scatter_reduce")
def _scatter_reduce(
    s: Site, x: Value, dim: int, index: Value, new: Value, reduce: str, include_self: bool = True
) -> Value | None:
    if reduce not in _COMBINATIONS or not include_self:
        raise UnsupportedError("this kind of scatter_reduce")
    return _scatter(s, x, dim, index, new, reduce)


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    s: Site,
    x: Value,
    indices: list[Value | None],
    new: Value,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Value | None:
    mask = indices[-1]
    is_one_mask = mask is not None and mask.dtype == BOOL and not any(indices[:-1])
    if mask is not None and is_one_mask and new.size == 1:
        trailing = len(x.shape) - len(mask.shape) - len(indices[:-1])
        new = s.typed(new).reshape([])
        mask = mask.reshape([*mask.shape, *[1] * trailing])
        return mask.where(RULES["add"](s, x, new) if accumulate else new, x)
    x = _writable(s, x)
    return _write(s, x, _by_axes(s, x, indices, wraps=True), new, "Add" if accumulate else "Set")


@rule("index_add")
def _index_add(
    s: Site, x: Value, dim: int, index: Value, new: Value, alpha: float = 1
) -> Value | None:
    x = _writable(s, x)
    return _write(s, x, _by_slice(s, x, dim, index), new * alpha, "Add")


@rule("index_copy")
def _index_copy(s: Site, x: Value, dim: int, index: Value, new: Value) -> Value | None:
    x = _writable(s, x)
    return _write(s, x, _by_slice(s, x, dim, index), new)


@rule("index_fill")
def _index_fill(s: Site, x: Value, dim: int, index: Value, new: Any) -> Value | None:
    x = _writable(s, x)
    return _write(s, x, _by_slice(s, x, dim, index, wraps=True), new)


def _labels(s: Site, x: Value, target: Value, weight: Any, ignored: int) -> tuple[Value, ...]:
    """For each row, as a column: its checked class, whether it is ignored, and its weight."""
    target = target.cast(INT64).reshape([*x.shape[:-1], 1])
    is_ignored = target.equals(ignored)
    label = _checked(s, is_ignored.where(0, target), x.shape[-1])
    if weight is not None:
        weight = _read(weight, _Selection(label * weight.strides[0], (0,) * len(x.shape)))
    return label, is_ignored, is_ignored.where(0, s.typed(1 if weight is None else weight))


@rule("nll_loss_forward")
def _nll_loss(
    s: Site, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    label, is_ignored, weights = _labels(s, x, target, weight, ignored)
    chosen = _read(x, _Selection(label * x.strides[-1], (*x.strides[:-1], 0)))
    losses = is_ignored.where(0, -chosen * weights)
    if reduction == NO_REDUCTION and len(x.shape) > 1:
        return losses, s.typed(0)
    total_weight = total(weights, None)
    return total(losses, None) / (total_weight if reduction == MEAN else 1), total_weight


@rule("nll_loss_backward")
def _nll_loss_backward(
    s: Site,
    g: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total_weight: Value,
) -> Value:
    label, is_ignored, weights = _labels(s, x, target, weight, ignored)
    g = g / total_weight if reduction == MEAN else g
    slope = is_ignored.where(0, -g.reshape([*g.shape, 1]) * weights)
    return label.equals(s.graph.ints(range(x.shape[-1]))).where(slope, 0)


RULES.update(scatter_add=lambda s, x, dim, index, new: _scatter(s, x, dim, index, new, "add"))
