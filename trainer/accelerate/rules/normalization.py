"""Layer and batch normalisation."""

from collections.abc import Sequence
from typing import Any

from trainer.accelerate.graph import Value
from trainer.accelerate.rules.reductions import mean, total
from trainer.accelerate.rules.table import Site, rule


def _standardise(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The mean, the variance and the inverse deviation."""
    centre = mean(x, axes)
    variance = mean((x - centre) * (x - centre), axes)
    return centre, variance, _inverse_root(variance + eps)


def _inverse_root(x: Value) -> Value:
    return 1 / x.apply("Sqrt")


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardise_backward(g: Value, unit: Value, scale: Value, axes: Sequence[int]) -> Value:
    return (g - mean(g, axes) - unit * mean(g * unit, axes)) * scale


@rule("native_layer_norm")
def _layer_norm(
    s: Site, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    centre, _, scale = _standardise(x, range(-len(shape), 0), eps)
    return _affine((x - centre) * scale, weight, bias), centre, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    s: Site,
    g: Value,
    x: Value,
    shape: list[int],
    centre: Value,
    scale: Value,
    weight: Value | None,
    *_: Any,
) -> tuple[Value, Value, Value]:
    unit, rows = (x - centre) * scale, range(len(x.shape) - len(shape))
    inner = _standardise_backward(_affine(g, weight, None), unit, scale, range(-len(shape), 0))
    return (inner, total(g * unit, rows), total(g, rows)) if rows else (inner, g * unit, g)


def _by_channel(x: Value, *vectors: Value | None) -> list[Any]:
    shape = [size if axis == 1 else 1 for axis, size in enumerate(x.shape)]
    return [v.reshape(shape) if v is not None and v.size else None for v in vectors]


@rule("native_batch_norm")
def _batch_norm(s: Site, x: Value, *arguments: Any) -> tuple[Value, Value | None, Value | None]:
    weight, bias, running_mean, running_var = _by_channel(x, *arguments[:4])
    training, momentum, eps = arguments[4:]
    if not training:
        return (
            _affine((x - running_mean) * _inverse_root(running_var + eps), weight, bias),
            None,
            None,
        )
    centre, variance, scale = _standardise(x, [0, *range(2, len(x.shape))], eps)
    if running_mean is not None:  # aten changes these two without declaring it
        count = x.size // x.shape[1]
        unbiased = variance * (count / (count - 1))
        for position, old, new in ((3, running_mean, centre), (4, running_var, unbiased)):
            s.assign(position, (old + (new - old) * momentum).reshape([old.size]))
    return _affine((x - centre) * scale, weight, bias), centre, scale


@rule("native_batch_norm_backward")
def _batch_norm_backward(s: Site, g: Value, x: Value, *arguments: Any) -> tuple[Value, ...]:
    weight, running_mean, running_var, centre, scale = _by_channel(x, *arguments[:5])
    training, eps, _ = arguments[5:]
    if not training:
        centre, scale = running_mean, _inverse_root(running_var + eps)
    axes, unit, inner = [0, *range(2, len(x.shape))], (x - centre) * scale, _affine(g, weight, None)
    inner = _standardise_backward(inner, unit, scale, axes) if training else inner * scale
    return inner, total(g * unit, axes), total(g, axes)
