"""Sums, extremes, statistics, products and sorting, in the order in which NumPy computes them."""

import math
from typing import Any

import numpy as np

from trainer.envs.compiler.library import elementwise, lists, shapes
from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import arrays

_IN_ORDER = 8  # NumPy adds fewer numbers than this one after another, and more in pairs


def _named(name: str) -> tuple[Any, ...]:
    """NumPy's function of this name, and the methods of arrays and scalars."""
    return getattr(np, name), getattr(np.ndarray, name), getattr(np.generic, name)


@replaces()
def _reduced(function: Any, a: Any, axis: Any, keepdims: bool, dtype: Any) -> Any:
    """Apply a function of a vector along some axes."""
    axes = _axes(a, axis)
    others = tuple(i for i in range(a.ndim) if i not in axes)
    if others:
        moved = arrays.permuted(a, others + axes)
        found = arrays.empty(moved.shape[: len(others)], dtype)
        for position in np.ndindex(found.shape):
            found[position] = function(shapes.flat(moved[position]))
    else:
        found = function(shapes.flat(a))
    if not keepdims:
        return found
    return shapes.reshape(found, tuple(1 if i in axes else a.shape[i] for i in range(a.ndim)))


def _axes(a: Any, axis: Any) -> Any:
    if axis is None:
        return tuple(range(a.ndim))
    return tuple(shapes.axis_of(a, each) for each in (axis if isinstance(axis, tuple) else (axis,)))


def _wide(dtype: Any) -> Any:
    """The dtype of a sum."""
    return dtype if dtype.kind == "f" else np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def _added_in_order(vector: Any, dtype: Any) -> Any:
    total = dtype.type(0)
    for element in vector:
        total += dtype.type(element)
    return total


def _added(vector: Any, dtype: Any) -> Any:
    if dtype.kind != "f" or len(vector) < _IN_ORDER:
        return _added_in_order(vector, dtype)
    return arrays.pairwise_sum(np.asarray(vector, dtype))


@replaces(*_named("sum"))
def total(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _total(np.asarray(a), axis, dtype, keepdims)


@replaces()
def _total(a: Any, axis: Any, dtype: Any, keepdims: bool) -> Any:
    dtype = _wide(a.dtype) if dtype is None else np.dtype(dtype)
    axes = _axes(a, axis)
    if not axes or math.prod(a.shape[max(axes) + 1 :]) == 1:
        return _reduced(lambda vector: _added(vector, dtype), a, axis, keepdims, dtype)
    return _reduced(lambda vector: _added_in_order(vector, dtype), a, axis, keepdims, dtype)


@replaces(*_named("prod"))
def product(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    dtype = _wide(a.dtype)
    return _reduced(
        lambda x: math.prod(x, start=np.ones((), _wide(x.dtype))[()]), a, axis, keepdims, dtype
    )


@replaces(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None) -> Any:
    return _reduced(_count, np.asarray(a), axis, False, np.int64)


def _count(vector: Any) -> Any:
    count = np.int64(0)
    for element in vector:
        count += element != 0
    return count


@replaces(*_named("any"))
def any_of(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduced(lambda vector: np.bool_(any(vector)), np.asarray(a), axis, keepdims, bool)


@replaces(*_named("all"))
def all_of(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduced(lambda vector: np.bool_(all(vector)), np.asarray(a), axis, keepdims, bool)


def _position_of_best(vector: Any, wants_largest: bool) -> Any:
    if len(vector) == 0:
        raise ValueError("an empty array has no largest or smallest element")
    place, best = 0, vector[0]
    for i, element in enumerate(vector):
        if element != element:
            return np.int64(i)
        if element > best if wants_largest else element < best:
            place, best = i, element
    return np.int64(place)


@replaces(*_named("argmax"))
def argmax(a: Any, axis: Any = None) -> Any:
    return _reduced(lambda x: _position_of_best(x, True), np.asarray(a), axis, False, np.int64)


@replaces(*_named("argmin"))
def argmin(a: Any, axis: Any = None) -> Any:
    return _reduced(lambda x: _position_of_best(x, False), np.asarray(a), axis, False, np.int64)


@replaces(*_named("max"), np.amax)
def largest(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    return _reduced(lambda x: x[_position_of_best(x, True)], a, axis, keepdims, a.dtype)


@replaces(*_named("min"), np.amin)
def smallest(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    return _reduced(lambda x: x[_position_of_best(x, False)], a, axis, keepdims, a.dtype)


@replaces(np.ptp)
def spread(a: Any, axis: Any = None) -> Any:
    return largest(a, axis) - smallest(a, axis)


@replaces(np.trace, np.ndarray.trace)
def trace(a: Any) -> Any:
    return total(np.diagonal(a))


@replaces()
def _accumulated(ufunc: Any, a: Any, axis: Any, dtype: Any) -> Any:
    a = shapes.flat(a) if axis is None else a
    found = a.astype(_wide(a.dtype) if dtype is None else dtype)
    moved = np.moveaxis(found, 0 if axis is None else axis, 0)
    for i in range(1, len(moved)):
        moved[i] = ufunc(moved[i - 1], moved[i])
    return found


@replaces(*_named("cumsum"))
def cumulative_sum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _accumulated(np.add, np.asarray(a), axis, dtype)


@replaces(*_named("cumprod"))
def cumulative_product(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _accumulated(np.multiply, np.asarray(a), axis, dtype)


# Statistics


@replaces()
def _divided_total(a: Any, axis: Any, keepdims: bool, fewer: Any) -> Any:
    dtype = a.dtype if a.dtype.kind == "f" else np.dtype(float)
    count = max(math.prod(a.shape[i] for i in _axes(a, axis)) - fewer, 0)
    return (_total(a, axis, dtype, keepdims) / np.float64(count)).astype(dtype)


@replaces(*_named("mean"))
def mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _divided_total(np.asarray(a), axis, keepdims, 0)


@replaces(*_named("var"))
def variance(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    deviations = np.asarray(a - _divided_total(a, axis, True, 0))
    return _divided_total(np.asarray(np.square(deviations)), axis, keepdims, ddof)


@replaces(*_named("std"))
def deviation(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(a, axis, ddof=ddof, keepdims=keepdims))


@replaces(np.average)
def average(a: Any, *, weights: Any = None) -> Any:
    if weights is None:
        return mean(a)
    a, weights = np.asarray(a), np.asarray(weights)
    dtype = np.promote_types(a.dtype, weights.dtype) if a.dtype.kind == "f" else np.dtype(float)
    scale = total(weights, dtype=dtype)
    if scale == 0.0:
        raise ZeroDivisionError("the weights sum to zero")
    return total(a.astype(dtype) * weights.astype(dtype)) / scale


@replaces(np.median)
def median(a: Any) -> Any:
    ordered = in_order(shapes.flat(a))
    n = len(ordered)
    has_nan = n > 0 and ordered[-1] != ordered[-1]
    return mean(ordered[-1:] if has_nan else ordered[(n - 1) // 2 : n // 2 + 1])


@replaces(np.quantile)
def quantile(a: Any, q: Any) -> Any:
    ordered = in_order(shapes.flat(a))
    if not isinstance(q, (int, float)) or ordered.dtype == np.float32:
        raise Obstacle(
            "only one quantile of whole numbers or of float64 is compiled",
            "Take each by itself, after .astype(float).",
        )
    if not 0 <= q <= 1:
        raise ValueError("a quantile must be between 0 and 1")
    if ordered[-1] != ordered[-1]:
        return ordered[-1]
    place = (len(ordered) - 1) * q
    below = math.floor(place)
    if isinstance(q, int):
        return ordered[below]
    low, high, share = ordered[below], ordered[min(below + 1, len(ordered) - 1)], place - below
    return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


@replaces(np.percentile)
def percentile(a: Any, q: Any) -> Any:
    return quantile(a, q / 100)


@replaces(np.bincount)
def bincount(x: Any, *, minlength: Any = 0) -> Any:
    x = np.asarray(x)
    if np.any(x < 0):
        raise ValueError("np.bincount is given a negative number")
    found = np.zeros(max(int(largest(x)) + 1 if len(x) else 0, minlength), np.int64)
    for element in x:
        found[element] += 1
    return found


# Products


@replaces(np.matmul)
def matmul(a: Any, b: Any) -> Any:
    return _matrix_product(np.asarray(a), np.asarray(b))


@replaces()
def _matrix_product(a: Any, b: Any) -> Any:
    if not (1 <= a.ndim <= 2 and 1 <= b.ndim <= 2):
        raise Obstacle("only products of vectors and matrices are compiled", "Write a loop.")
    dtype = np.promote_types(a.dtype, b.dtype)
    left = np.asarray(a if a.ndim == 2 else a[None, :], dtype)
    right = np.asarray(b if b.ndim == 2 else b[:, None], dtype)
    found = arrays.matrix_product(left, right)
    return found[slice(None) if a.ndim == 2 else 0, slice(None) if b.ndim == 2 else 0]


@replaces(np.dot, np.ndarray.dot)
def dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return elementwise.strong(a) * elementwise.strong(b)
    return matmul(a, b)


@replaces(np.inner)
def inner(a: Any, b: Any) -> Any:
    return dot(a, np.transpose(b))


@replaces(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return _norm(np.asarray(x), ord, axis, keepdims)


@replaces()
def _norm(x: Any, ord: Any, axis: Any, keepdims: bool) -> Any:
    x = x if x.dtype.kind == "f" else x.astype(float)
    if axis is None and not keepdims and (ord is None or (ord == 2 and x.ndim == 1)):
        vector = shapes.flat(x)
        return np.sqrt(matmul(vector, vector))
    if isinstance(axis, tuple) or (axis is None and x.ndim != 1):
        raise Obstacle("this norm of a matrix is not compiled", "Write it with np.sum or np.max.")
    if ord is None or ord == 2:
        return np.sqrt(total(x * x, axis, keepdims=keepdims))
    if ord == 1:
        return total(abs(x), axis, keepdims=keepdims)
    if ord == np.inf:
        return largest(abs(x), axis, keepdims=keepdims)
    raise Obstacle("only the norms 1, 2 and inf are compiled", "Write it with np.sum.")


# Sorting


def _is_before(a: Any, b: Any) -> Any:
    return a < b or (b != b and a == a)  # NaNs go last


@replaces(np.argsort, np.ndarray.argsort)
def argsort(a: Any, axis: int = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a = np.asarray(a)
    found = arrays.empty(a.shape, np.int64)
    rows, orders = np.moveaxis(a, axis, -1), np.moveaxis(found, axis, -1)
    for position in np.ndindex(rows.shape[:-1]):
        if stable or kind in ("stable", "mergesort"):
            order = lists.stable_order(rows[position], _is_before)
        else:
            order = shapes.positions(rows.shape[-1])
            arrays.quick_order(rows[position].copy(), order)
        orders[position] = order
    return found


@replaces(np.ndarray.sort)
def sort(a: Any, axis: int = -1) -> None:
    rows = np.moveaxis(a, axis, -1)
    for position in np.ndindex(rows.shape[:-1]):
        row = rows[position]
        row[:] = row[argsort(row)]


@replaces(np.sort)
def in_order(a: Any, axis: Any = -1) -> Any:
    found = np.array(a) if axis is not None else shapes.flatten(a)
    sort(found, -1 if axis is None else axis)
    return found


@replaces(np.unique)
def unique(ar: Any, *, return_counts: bool = False) -> Any:
    ordered = in_order(ar, None)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])
    if return_counts:
        return ordered[is_new], np.diff(np.append(np.flatnonzero(is_new), len(ordered)))
    return ordered[is_new]
