"""Sums, extremes, sorting and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.accelerate.graph import BOOL, INT64, UnsupportedError, Value
from trainer.accelerate.rules.table import RULES, Site, rule

Axes = int | Sequence[int] | None


def _axes(x: Value, dim: Axes) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted(axis % len(x.shape) for axis in axes) if x.shape else []


def total(x: Value, dim: Axes) -> Value:
    """A sum that keeps its axes. Over one axis of a matrix, a product with ones is faster."""
    axes = _axes(x, dim)
    if len(axes) == 1 and len(x.shape) > 1 and x.dtype == np.float32 and x.shape[axes[0]] > 1:
        axis = axes[0]
        outer, size, inner = (
            math.prod(x.shape[:axis]),
            x.shape[axis],
            math.prod(x.shape[axis + 1 :]),
        )
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if inner > 1 and outer <= 16:
            ones = x.graph.constant(np.ones((1, size), x.dtype))
            stack = (outer,) if outer > 1 else ()
            x = x.reshape((*stack, size, inner))
            return x.graph.node("MatMul", ones, x, shape=(*stack, 1, inner)).reshape(shape)
    return x.reduce("ReduceSum", axes)


def mean(x: Value, dim: Axes) -> Value:
    return x.reduce("ReduceMean", _axes(x, dim))


def _extreme(op: str, x: Value, dim: Axes) -> Value:
    """The runtime's ReduceMin and ReduceMax skip NaN, and torch's return it."""
    axes = _axes(x, dim)
    if x.dtype.kind != "f":
        return x.cast(INT64).reduce(op, axes)
    # Clipping keeps NaN and removes infinities, so this term is 0 or NaN.
    poison = x.apply("Clip", 0, 0).reduce("ReduceSum", axes)
    return x.reduce(op, axes) + poison


def _arg_extreme(op: str, x: Value, dim: int | None) -> Value:
    if dim is None or not x.shape:
        x, dim = x.reshape([x.size]), 0
    if x.dtype.kind == "f":  # torch points at the first NaN
        x = x.apply("IsNaN", dtype=BOOL).where(math.inf if op == "ArgMax" else -math.inf, x)
    axis = dim % len(x.shape)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return x.graph.node(op, x, shape=shape, dtype=INT64, axis=axis)


def _extreme_and_place(kind: str, x: Value, dim: int | None) -> Any:
    value = _extreme(f"Reduce{kind}", x, dim)
    return value if dim is None else (value, _arg_extreme(f"Arg{kind}", x, dim))


@rule("var")
def _variance(
    s: Site, x: Value, dim: Axes = None, *, correction: float = 1, keepdim: bool = False
) -> Value:
    centred = x - mean(x, dim)
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    return total(centred * centred, dim) / max(count - correction, 0)


@rule("std")
def _deviation(
    s: Site, x: Value, dim: Axes = None, *, correction: float = 1, keepdim: bool = False
) -> Value:
    return _variance(s, x, dim, correction=correction).apply("Sqrt")


@rule("linalg_vector_norm")
def _norm(s: Site, x: Value, order: float = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    if order not in (1, 2):
        raise UnsupportedError(f"a norm of order {order}")
    return total(x.apply("Abs"), dim) if order == 1 else total(x * x, dim).apply("Sqrt")


@rule("logsumexp")
def _logsumexp(s: Site, x: Value, dim: Axes, keepdim: bool = False) -> Value:
    top = x.reduce("ReduceMax", _axes(x, dim)).apply("Clip", -3e38, 3e38)
    return total((x - top).apply("Exp"), dim).apply("Log") + top


@rule("topk")
def _topk(
    s: Site, x: Value, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Value, Value]:
    def result(index: int, of: Value) -> Value:
        dtype = INT64 if index else of.dtype
        options = {"axis": dim, "largest": int(largest), "output": (index, 2)}
        return s.graph.node("TopK", of, s.graph.ints([k]), shape=s.shape, dtype=dtype, **options)

    if x.dtype.kind != "f":
        return result(0, x), result(1, x)
    places = result(1, x.apply("IsNaN", dtype=BOOL).where(math.inf, x))  # torch sorts NaN last
    return s.graph.node("GatherElements", x, places, shape=s.shape, axis=dim), places


@rule("sort")
def _sort(
    s: Site, x: Value, dim: int = -1, descending: bool = False, stable: bool = False
) -> tuple[Value, Value]:
    return _topk(s, x, x.shape[dim], dim, descending)


RULES.update(
    sum=lambda s, x, dim=None, keepdim=False: total(s.typed(x), dim),
    mean=lambda s, x, dim=None, keepdim=False: mean(s.typed(x), dim),
    any=lambda s, x, dim=None, keepdim=False: _extreme("ReduceMax", x.cast(BOOL), dim),
    all=lambda s, x, dim=None, keepdim=False: _extreme("ReduceMin", x.cast(BOOL), dim),
    amax=lambda s, x, dim=None, keepdim=False: _extreme("ReduceMax", x, dim),
    amin=lambda s, x, dim=None, keepdim=False: _extreme("ReduceMin", x, dim),
    max=lambda s, x, dim=None, keepdim=False: _extreme_and_place("Max", x, dim),
    min=lambda s, x, dim=None, keepdim=False: _extreme_and_place("Min", x, dim),
    argmax=lambda s, x, dim=None, keepdim=False: _arg_extreme("ArgMax", x, dim),
    argmin=lambda s, x, dim=None, keepdim=False: _arg_extreme("ArgMin", x, dim),
    cumsum=lambda s, x, dim: s.graph.node("CumSum", s.typed(x), s.graph.ints(dim), shape=s.shape),
    _softmax=lambda s, x, dim, widen: s.graph.node("Softmax", x, shape=s.shape, axis=dim),
    _log_softmax=lambda s, x, dim, widen: s.graph.node("LogSoftmax", x, shape=s.shape, axis=dim),
    _softmax_backward_data=lambda s, g, y, dim, dtype: y * (g - total(g * y, dim)),
    _log_softmax_backward_data=lambda s, g, y, dim, dtype: g - y.apply("Exp") * total(g, dim),
)
