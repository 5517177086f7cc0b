"""Matrix products and normalisation layers."""

from collections.abc import Sequence
from typing import Any

from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.rules.reductions import mean, total
from trainer.accelerate.rules.table import RULES, Site, rule


def _untransposed(x: Value) -> tuple[Value, int]:
    """`x` without a swap of its last two axes, which a matrix product does for free."""
    rank = len(x.shape)
    swapped = x.op == "Transpose" and x.attributes["perm"] == (*range(rank - 2), rank - 1, rank - 2)
    return (x.inputs[0], 1) if swapped else (x, 0)


@rule("mm")
def _mm(s: Site, a: Value, b: Value, *bias: Value) -> Value:
    shape = (a.shape[0], b.shape[1])
    if (
        shape[1] == 1 and shape[0] >= 128 and all(x.size == 1 for x in bias)
    ):  # the runtime has a fast kernel for one row, not one column
        return _mm(s, b.permute([1, 0]), a.permute([1, 0]), *bias).reshape(shape)
    (a, flip_a), (b, flip_b) = _untransposed(a), _untransposed(b)
    return s.graph.node("Gemm", a, b, *bias, shape=shape, transA=flip_a, transB=flip_b)


@rule("addmm")
def _addmm(s: Site, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return _mm(s, a * alpha, b, bias * beta)


@rule("bmm")
def _bmm(s: Site, a: Value, b: Value) -> Value:
    (a, flip_a), (b, flip_b) = _untransposed(a), _untransposed(b)
    flips: dict[str, Any] = {"transA": flip_a, "transB": flip_b}
    return s.graph.node("FusedMatMul", a, b, shape=s.shape, domain="com.microsoft", **flips)


RULES.update(
    baddbmm=lambda s, bias, a, b, beta=1, alpha=1: _bmm(s, a, b) * alpha + bias * beta,
    mv=lambda s, a, b: _mm(s, a, b.reshape([b.size, 1])),
    dot=lambda s, a, b: _mm(s, a.reshape([1, a.size]), b.reshape([b.size, 1])),
)


def _standardise(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The mean, the variance and the inverse deviation."""
    centre = mean(x, axes)
    variance = mean((x - centre) * (x - centre), axes)
    return centre, variance, _inverse_root(variance + eps)


def _inverse_root(x: Value) -> Value:
    return x.apply("Sqrt").apply("Reciprocal")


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


@rule("convolution")
def _convolution(s: Site, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    """Forward only, for acting. Torch's own kernels are the faster way to train convolutions."""
    stride, padding, dilation, transposed, _, groups = options
    if transposed:
        raise UnsupportedError("a transposed convolution")

    def each_axis(sizes: list[int]) -> tuple[int, ...]:
        return tuple(sizes) * ((len(x.shape) - 2) // len(sizes))

    return s.graph.node(
        "Conv",
        *(operand for operand in (x, weight, bias) if operand is not None),
        shape=s.shape,
        strides=each_axis(stride),
        pads=each_axis(padding) * 2,
        dilations=each_axis(dilation),
        group=groups,
    )
