"""Sums, extremes and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.accelerate.graph import BOOL, UnsupportedError, Value
from trainer.accelerate.rules.functions import power
from trainer.accelerate.rules.table import RULES, Site, rule

Axes = int | Sequence[int] | None


def _axes(x: Value, dim: Axes) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted(axis % len(x.shape) for axis in axes) if x.shape else []


def total(x: Value, dim: Axes) -> Value:
    return x.reduce("Add", _axes(x, dim))


def mean(x: Value, dim: Axes) -> Value:
    return total(x, dim) / math.prod(x.shape[axis] for axis in _axes(x, dim))


def _extreme(op: str, x: Value, dim: Axes) -> Value:
    return x.reduce(op, _axes(x, dim))


def _place_of(op: str, x: Value, dim: int | None) -> Value:
    """Of the first extreme, or of the first NaN, as in torch."""
    if dim is None or not x.shape:
        x, dim = x.reshape([x.size]), 0
    size = x.shape[dim]
    places = x.graph.constant(np.arange(size, dtype=np.int32))
    places = places.reshape([size] + [1] * (len(x.shape) - 1 - dim % len(x.shape)))
    is_it = x.equals(_extreme(op, x, dim)).apply("Or", ~x.equals(x))
    return _extreme("Min", is_it.where(places, size), dim)


def _extreme_and_place(op: str, x: Value, dim: Any) -> Any:
    if isinstance(dim, Value):
        raise UnsupportedError("the extreme of two tensors")
    value = _extreme(op, x, dim)
    return value if dim is None else (value, _place_of(op, x, dim))


@rule("_log_softmax")
def _log_softmax(s: Site, x: Value, dim: int, widen: bool) -> Value:
    shifted = x - _extreme("Max", x, dim)
    return shifted - total(shifted.apply("Exp"), dim).apply("Log")


@rule("_softmax")
def _softmax(s: Site, x: Value, dim: int, widen: bool) -> Value:
    weights = (x - _extreme("Max", x, dim)).apply("Exp")
    return weights / total(weights, dim)


@rule("_safe_softmax")
def _safe_softmax(s: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    """Attention's softmax, which gives zeros for a row that is wholly masked."""
    x = s.typed(x)
    return _extreme("Max", x, dim).equals(-math.inf).where(0, _softmax(s, x, dim, False))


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
    x = s.typed(x)
    if order == 2:
        return total(x * x, dim).apply("Sqrt")
    if order == 0:
        return total(s.typed(~x.equals(0)), dim)
    if math.isinf(order):
        return _extreme("Max" if order > 0 else "Min", x.apply("Abs"), dim)
    return power(total(power(x.apply("Abs"), order), dim), 1 / order)


@rule("logsumexp")
def _logsumexp(s: Site, x: Value, dim: Axes, keepdim: bool = False) -> Value:
    top = _extreme("Max", x, dim).clip(-3e38, 3e38)
    return total((x - top).apply("Exp"), dim).apply("Log") + top


def _scan(op: str, x: Value, dim: int) -> Value:
    """The running sum or product along an axis."""
    if x.size < 2 or x.shape[dim] == 1:
        return x
    dim %= len(x.shape)
    shape = (math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))
    return x.graph.node("Scan", x.dense().reshape(shape), shape=shape, by=op).reshape(x.shape)


RULES.update(
    cumsum=lambda s, x, dim: _scan("Add", s.typed(x), dim),
    cumprod=lambda s, x, dim: _scan("Mul", s.typed(x), dim),
    var_mean=lambda s, x, dim=None, **how: (_variance(s, x, dim, **how), mean(x, dim)),
    std_mean=lambda s, x, dim=None, **how: (_deviation(s, x, dim, **how), mean(x, dim)),
    sum=lambda s, x, dim=None, keepdim=False: total(s.typed(x), dim),
    mean=lambda s, x, dim=None, keepdim=False: mean(s.typed(x), dim),
    any=lambda s, x, dim=None, keepdim=False: _extreme("Max", x.cast(BOOL), dim),
    all=lambda s, x, dim=None, keepdim=False: _extreme("Min", x.cast(BOOL), dim),
    amax=lambda s, x, dim=None, keepdim=False: _extreme("Max", x, dim),
    amin=lambda s, x, dim=None, keepdim=False: _extreme("Min", x, dim),
    max=lambda s, x, dim=None, keepdim=False: _extreme_and_place("Max", x, dim),
    min=lambda s, x, dim=None, keepdim=False: _extreme_and_place("Min", x, dim),
    argmax=lambda s, x, dim=None, keepdim=False: _place_of("Max", x, dim),
    argmin=lambda s, x, dim=None, keepdim=False: _place_of("Min", x, dim),
    _softmax_backward_data=lambda s, g, y, dim, dtype: y * (g - total(g * y, dim)),
    _log_softmax_backward_data=lambda s, g, y, dim, dtype: g - y.apply("Exp") * total(g, dim),
)
