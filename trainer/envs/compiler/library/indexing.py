"""Indexing by arrays and masks, and finding positions."""

import math
from typing import Any

import numpy as np

from trainer.envs.compiler.library import lists, shapes
from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import arrays

_ALL = slice(None)


@replaces(np.flatnonzero)
def flat_nonzero(a: Any) -> Any:
    a = shapes.flat(a)
    found = arrays.empty(np.count_nonzero(a), np.int64)
    count = 0
    for i, element in enumerate(a):
        if element:
            found[count] = i
            count += 1
    return found


@replaces(np.nonzero, np.ndarray.nonzero)
def nonzero(a: Any) -> Any:
    a = np.asarray(a)
    return (flat_nonzero(a),) if a.ndim == 1 else _unravelled(flat_nonzero(a), a.shape)


@replaces(np.argwhere)
def argwhere(a: Any) -> Any:
    return np.stack(nonzero(a), 1)


@replaces(np.where)
def where(condition: Any, *options: Any) -> Any:
    return np.asarray(arrays.choose(condition, *options)) if options else nonzero(condition)


def _unravelled(indices: Any, shape: Any) -> Any:
    return tuple(indices // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape))


@replaces(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    indices = np.asarray(indices, np.int64)
    if np.any(indices < 0) or np.any(indices >= math.prod(shape)):
        raise ValueError("an index is out of bounds for the shape")
    return _unravelled(indices, tuple(shape))


@replaces(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    found = np.int64(0)
    for index, size in zip(multi_index, dims, strict=True):
        if np.any(index < 0) or np.any(index >= size):
            raise ValueError("invalid entry in coordinates array")
        found = found * size + index
    return found


@replaces(np.take, np.ndarray.take)
def take(a: Any, indices: Any, axis: Any = None) -> Any:
    a = shapes.flat(a) if axis is None else np.asarray(a)
    found = a[shapes.along(0 if axis is None else shapes.axis_of(a, axis), indices)]
    return found.copy()


@replaces(np.ndenumerate)
def enumerate_elements(arr: Any) -> Any:
    return ((position, arr[position]) for position in np.ndindex(arr.shape))


@replaces(np.searchsorted, np.ndarray.searchsorted)
def search_sorted(a: Any, v: Any, side: str = "left") -> Any:
    a, v = np.asarray(a), np.asarray(v)
    found = arrays.empty(v.shape, np.int64)
    for position in np.ndindex(v.shape):
        x = v[position]
        place = lists.bisect_left(a, x) if side == "left" else lists.bisect_right(a, x)
        found[position] = len(a) if np.isnan(x) else place
    return found[()] if v.ndim == 0 else found


@replaces(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = np.asarray(bins), "left" if right else "right"
    if len(bins) > 1 and bins[0] > bins[-1]:
        return len(bins) - search_sorted(bins[::-1], x, side)
    return search_sorted(bins, x, side)


@replaces(np.isin)
def is_in(element: Any, test_elements: Any) -> Any:
    element, wanted = np.asarray(element), shapes.flat(test_elements)
    found = arrays.empty(element.shape, bool)
    for position in np.ndindex(element.shape):
        found[position] = np.any(wanted == element[position])
    return found


@replaces(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2 or np.ndim(val):
        raise Obstacle("np.fill_diagonal is compiled for a matrix and a number", "Write a loop.")
    for i in range(min(a.shape)):
        a[i, i] = val


# Advanced indexing


@replaces()
def _as_indices(item: Any, sizes: Any) -> Any:
    """What one item of an index is for each axis that it takes: a slice, or whole numbers."""
    if item is None:
        raise Obstacle("None stands beside an array in an index", "Index in two steps.")
    if isinstance(item, slice):
        return (item,)
    return _from_array(np.asarray(item), sizes, isinstance(item, np.ndarray))


@replaces()
def _from_array(item: Any, sizes: Any, was_array: bool) -> Any:
    if item.dtype.kind == "b":
        if item.shape != sizes[: item.ndim]:
            raise IndexError("a mask does not have the shape of the array")
        return nonzero(item)
    if item.dtype.kind != "f":
        return (item,)
    if was_array or item.size:
        raise IndexError("an array is indexed by floats")
    return (item.astype(np.int64),)


def _expanded(a: Any, index: Any) -> Any:
    found: Any = ()
    for i, item in enumerate(index):
        if item is ...:
            found += (_ALL,) * (a.ndim - len(found) - len(index[i + 1 :]))
        else:
            found += _as_indices(item, a.shape[len(found) :])
    return found


def _selection(a: Any, items: Any) -> Any:
    """The array with its indexed axes first, an index for each, and where their result belongs."""
    axes = tuple(i for i, item in enumerate(items) if not isinstance(item, slice))
    view = a[tuple(item if isinstance(item, slice) else _ALL for item in items)]
    moved = arrays.permuted(view, axes + tuple(i for i in range(a.ndim) if i not in axes))
    shape = arrays.common_shape(*[items[i] for i in axes])
    indices = tuple(np.broadcast_to(items[i], shape) for i in axes)
    are_adjacent = axes[-1] - axes[0] == len(axes) - 1
    count, rest = len(shape), tuple(range(len(shape), len(shape) + a.ndim - len(axes)))
    before = axes[0] if are_adjacent else 0
    return moved, indices, rest[:before] + tuple(range(count)) + rest[before:]


@replaces()
def gather(a: Any, index: Any) -> Any:
    return _gathered(a, _expanded(a, index))


@replaces()
def _gathered(a: Any, items: Any) -> Any:
    moved, indices, order = _selection(a, items)
    found = arrays.empty(indices[0].shape + moved.shape[len(indices) :], a.dtype)
    for position in np.ndindex(indices[0].shape):
        arrays.copy_into(found[position + (...,)], moved[tuple(each[position] for each in indices)])
    return found[()] if found.ndim == 0 else arrays.permuted(found, order)


@replaces()
def scatter(a: Any, index: Any, value: Any) -> None:
    _scattered(a, _expanded(a, index), np.array(value, a.dtype))


@replaces()
def _scattered(a: Any, items: Any, values: Any) -> None:
    moved, indices, order = _selection(a, items)
    indices = tuple(each.copy() for each in indices)  # which may be a part of `a`
    sizes = indices[0].shape + moved.shape[len(indices) :]
    values = np.broadcast_to(values, tuple(sizes[axis] for axis in order))
    values = arrays.permuted(values, tuple(order.index(axis) for axis in range(len(order))))
    for position in np.ndindex(indices[0].shape):
        arrays.copy_into(
            moved[tuple(each[position] for each in indices) + (...,)], values[position]
        )
