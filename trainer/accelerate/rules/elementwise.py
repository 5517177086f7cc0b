"""Arithmetic, comparisons, activations and losses, with their backward operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.accelerate.graph import BOOL, FLOAT32, INT64, Value
from trainer.accelerate.rules.joining import slice_along
from trainer.accelerate.rules.table import MEAN, NO_REDUCTION, RULES, Site, rule


def _operator(op: str) -> Callable[..., Value]:
    return lambda s, x, *others: s.typed(x).apply(op, *others)


def _common_type(x: Value, y: Any) -> np.dtype:
    """The type in which torch compares. Among floats, a tensor with axes outranks one without."""
    if not isinstance(y, Value):
        if x.dtype.kind == "f":
            return x.dtype
        return FLOAT32 if isinstance(y, float) else INT64
    floats = [value for value in (x, y) if value.dtype.kind == "f"]
    with_axes = [value for value in floats if value.shape]
    return max((value.dtype for value in with_axes or floats), default=INT64)


def _comparison(op: str) -> Callable[..., Value]:
    return lambda s, x, y: x.cast(_common_type(x, y)).apply(op, y, dtype=BOOL)


def _logical(op: str) -> Callable[..., Value]:
    return lambda s, x, *others: x.cast(BOOL).apply(op, *others)


for _op in "Abs Exp Expm1 Log Log1p Sqrt Tanh".split():
    RULES[_op.lower()] = _operator(_op)
for _op in ("And", "Or", "Xor", "Not"):
    RULES[f"logical_{_op.lower()}"] = _logical(_op)
    RULES[f"bitwise_{_op.lower()}"] = _operator(_op)


def _softplus(x: Value) -> Value:
    return x.apply("Softplus")


def sigmoid(x: Value) -> Value:
    return 1 / ((-x).apply("Exp") + 1)


def _at_most(x: Value, limit: float) -> Value:
    return x.apply("LessOrEqual", limit, dtype=BOOL)


@rule("lerp")
def _lerp(s: Site, x: Value, end: Value, weight: Any) -> Value:
    """From the nearer side, so that weights of 0 and 1 are exact."""
    x, end, weight = s.typed(x), s.typed(end), s.typed(weight)
    is_near = weight.apply("Abs") < 0.5
    return is_near.where(x, end) + (end - x) * is_near.where(weight, weight - 1)


@rule("sign", "sgn")
def _sign(s: Site, x: Value) -> Value:
    return s.typed(x > 0) - s.typed(x < 0)


RULES.update(
    neg=lambda s, x: -x,
    clone=lambda s, x: x,
    _to_copy=lambda s, x: x,
    copy=lambda s, x, source, non_blocking=False: s.typed(source).expand(s.shape),
    reciprocal=lambda s, x: 1 / s.typed(x),
    relu=lambda s, x: x.apply("Max", 0),
    threshold_backward=lambda s, g, x, limit: _at_most(x, limit).where(0, g),
    sigmoid=lambda s, x: sigmoid(s.typed(x)),
    minimum=_operator("Min"),
    maximum=_operator("Max"),
    clamp_min=_operator("Max"),
    clamp_max=_operator("Min"),
    eq=_comparison("Equal"),
    lt=_comparison("Less"),
    gt=_comparison("Greater"),
    le=_comparison("LessOrEqual"),
    ge=_comparison("GreaterOrEqual"),
    ne=lambda s, x, y: ~RULES["eq"](s, x, y),
    isnan=lambda s, x: ~x.equals(x),
    isinf=lambda s, x: x.apply("Abs").equals(math.inf) if x.dtype.kind == "f" else s.typed(0),
    sub=lambda s, x, y, alpha=1: s.typed(x) - s.typed(y) * alpha,
    rsub=lambda s, x, y, alpha=1: s.typed(y) - s.typed(x) * alpha,
    mul=lambda s, x, y: s.typed(x).apply("And", y) if s.dtype == BOOL else s.typed(x) * y,
    addcmul=lambda s, x, a, b, value=1: s.typed(x) + s.typed(a) * value * b,
    addcdiv=lambda s, x, a, b, value=1: s.typed(x) + s.typed(a) * value / b,
    rsqrt=lambda s, x: 1 / s.typed(x).apply("Sqrt"),
    where=lambda s, condition, x, y: condition.where(s.typed(x), s.typed(y)),
    masked_fill=lambda s, x, mask, value: mask.where(s.typed(value), x),
    tanh_backward=lambda s, g, y: g * (1 - y * y),
    sigmoid_backward=lambda s, g, y: g * (y * (1 - y)),
    hardtanh=lambda s, x, low=-1, high=1: x.clip(low, high),
    hardtanh_backward=lambda s, g, x, low, high: (
        _at_most(x, low).apply("Or", _at_most(-x, -high)).where(0, g)
    ),
    leaky_relu=lambda s, x, slope=0.01: (x > 0).where(x, x * slope),
    leaky_relu_backward=lambda s, g, x, slope, is_result: (x > 0).where(g, g * slope),
    softplus=lambda s, x, beta=1, threshold=20: (x * beta > threshold).where(
        x, _softplus(x * beta) * (1 / beta)
    ),
    softplus_backward=lambda s, g, x, beta, threshold: (x * beta > threshold).where(
        g, g * sigmoid(x * beta)
    ),
    log_sigmoid_forward=lambda s, x: (-_softplus(-x), None),
    log_sigmoid_backward=lambda s, g, x, buffer: g * sigmoid(-x),
    threshold=lambda s, x, limit, value: _at_most(x, limit).where(value, x),
    _prelu_kernel=lambda s, x, slope: (x > 0).where(x, x * slope),
    _prelu_kernel_backward=lambda s, g, x, slope: (
        (x > 0).where(g, g * slope),
        (x > 0).where(0, g * x),
    ),
    silu=lambda s, x: x * sigmoid(x),
    mish=lambda s, x: x * _softplus(x).apply("Tanh"),
)


@rule("add")
def _add(s: Site, x: Value, y: Any, alpha: float = 1) -> Value:
    return x.apply("Or", y) if s.dtype == BOOL else s.typed(x) + s.typed(y) * alpha


@rule("clamp")
def _clamp(s: Site, x: Value, low: Any = None, high: Any = None) -> Value:
    x = s.typed(x)
    x = x if low is None else x.apply("Max", low)
    return x if high is None else x.apply("Min", high)


@rule("elu")
def _elu(s: Site, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x > 0).where(x, (x * input_scale).apply("Expm1") * alpha) * scale


@rule("celu")
def _celu(s: Site, x: Value, alpha: float = 1) -> Value:
    return _elu(s, x, alpha, 1, 1 / alpha)


@rule("elu_backward")
def _elu_backward(
    s: Site, g: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    below = x + alpha * scale if is_result else (x * input_scale).apply("Exp") * (alpha * scale)
    return g * (x > 0).where(scale, below * input_scale)


@rule("silu_backward")
def _silu_backward(s: Site, g: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


@rule("mish_backward")
def _mish_backward(s: Site, g: Value, x: Value) -> Value:
    tanh = _softplus(x).apply("Tanh")
    return g * (tanh + x * sigmoid(x) * (1 - tanh * tanh))


_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)  # of GELU's approximation


def _gelu_gate(x: Value, approximate: str) -> Value:
    """The normal distribution's cumulative probability, or its approximation."""
    if approximate == "tanh":
        return 0.5 + 0.5 * ((x + x * x * x * _CUBIC) * _TANH_SCALE).apply("Tanh")
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).apply("Erf")


@rule("gelu")
def _gelu(s: Site, x: Value, approximate: str = "none") -> Value:
    return x * _gelu_gate(x, approximate)


@rule("gelu_backward")
def _gelu_backward(s: Site, g: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (2 * _TANH_SCALE) * (1 + x * x * (3 * _CUBIC))
    else:
        slope = (x * x * -0.5).apply("Exp") * (1 / math.sqrt(2 * math.pi))
    return g * (gate + x * slope)


def _halves(x: Value, dim: int) -> tuple[Value, Value]:
    half = x.shape[dim] // 2
    return slice_along(x, dim, 0, half), slice_along(x, dim, half, half)


@rule("glu")
def _glu(s: Site, x: Value, dim: int = -1) -> Value:
    signal, gate = _halves(x, dim)
    return signal * sigmoid(gate)


@rule("glu_backward")
def _glu_backward(s: Site, g: Value, x: Value, dim: int) -> Value:
    signal, logit = _halves(x, dim)
    gate = sigmoid(logit)
    return s.graph.concat([g * gate, g * signal * (gate * (1 - gate))], dim)


def _reduced(loss: Value, reduction: int) -> Value:
    if reduction == NO_REDUCTION:
        return loss
    return loss.reduce("Add", range(len(loss.shape))) / (loss.size if reduction == MEAN else 1)


def _spread(g: Value, slope: Value, reduction: int, factor: float = 1) -> Value:
    return slope * (g * (factor / slope.size if reduction == MEAN else factor))


def _huber(error: Value, delta: float) -> Value:
    clipped = error.clip(-delta, delta)
    return clipped * (error - 0.5 * clipped)


@rule("smooth_l1_loss")
def _smooth_l1(s: Site, x: Value, y: Value, reduction: int = MEAN, beta: float = 1) -> Value:
    return _reduced(_huber(x - y, beta) * (1 / beta) if beta else (x - y).apply("Abs"), reduction)


RULES.update(
    mse_loss=lambda s, x, y, reduction=MEAN: _reduced((x - y) * (x - y), reduction),
    mse_loss_backward=lambda s, g, x, y, reduction: _spread(g, x - y, reduction, 2),
    huber_loss=lambda s, x, y, reduction=MEAN, delta=1: _reduced(_huber(x - y, delta), reduction),
    huber_loss_backward=lambda s, g, x, y, reduction, delta: _spread(
        g, (x - y).clip(-delta, delta), reduction
    ),
    smooth_l1_loss_backward=lambda s, g, x, y, reduction, beta: _spread(
        g, (x - y).clip(-beta, beta), reduction, 1 / beta
    ),
    binary_cross_entropy_with_logits=lambda s, x, y, weight=None, pos=None, reduction=MEAN: (
        _reduced(
            (x * (1 - y) + _softplus(-x) * (1 if pos is None else (pos - 1) * y + 1))
            * (1 if weight is None else weight),
            reduction,
        )
    ),
)
