"""Layer, group and batch normalisation."""

from collections.abc import Sequence
from typing import Any

from trainer.accelerate.graph import Value
from trainer.accelerate.rules.reductions import mean, total
from trainer.accelerate.rules.table import Site, rule


def _centred(x: Value, centre: Value, use: str) -> Value:
    """x − centre, computed in the loop of each use and so never stored."""
    return x.apply("Sub", centre, use=use)


def _standardise(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The mean, the variance and the inverse deviation."""
    centre = mean(x, axes)
    centred = _centred(x, centre, "variance")
    variance = mean(centred * centred, axes)
    return centre, variance, _inverse_root(variance + eps)


def _inverse_root(x: Value) -> Value:
    return 1 / x.apply("Sqrt")


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule("native_layer_norm")
def _layer_norm(
    s: Site, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    centre, _, scale = _standardise(x, range(-len(shape), 0), eps)
    return _affine(_centred(x, centre, "result") * scale, weight, bias), centre, scale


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
    axes, rows = range(-len(shape), 0), range(len(x.shape) - len(shape))

    def unit(use: str) -> Value:
        return _centred(x, centre, use) * scale

    def weighted(use: str) -> Value:
        return g if weight is None else g.apply("Mul", weight, use=use)

    of_mean, of_scale = mean(weighted("mean"), axes), mean(weighted("scale") * unit("scale"), axes)
    of_x = (weighted("x") - of_mean - unit("x") * of_scale) * scale
    return of_x, (g * unit("weight")).reduce("Add", rows), g.reduce("Add", rows)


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
    return _affine(_centred(x, centre, "result") * scale, weight, bias), centre, scale


@rule("native_batch_norm_backward")
def _batch_norm_backward(s: Site, g: Value, x: Value, *arguments: Any) -> tuple[Value, ...]:
    weight, running_mean, running_var, centre, scale = _by_channel(x, *arguments[:5])
    training, eps, _ = arguments[5:]
    if not training:
        centre, scale = running_mean, _inverse_root(running_var + eps)
    axes, count = [0, *range(2, len(x.shape))], x.size // x.shape[1]
    of_bias, of_weight = total(g, axes), total(g * _centred(x, centre, "weight"), axes) * scale
    if training:
        g = g - of_bias / count - _centred(x, centre, "x") * (of_weight * scale / count)
    return g * _affine(scale, weight, None), of_weight, of_bias


def _for_each_channel(by_group: Value, x: Value) -> Value:
    """[batch, group] as [batch, channel, 1, ...], to go with `x`."""
    batch, groups = by_group.shape[:2]
    repeated = by_group.reshape([batch, groups, 1]).expand([batch, groups, x.shape[1] // groups])
    return repeated.reshape([*x.shape[:2], *[1] * (len(x.shape) - 2)])


def _group_mean(x: Value, groups: int) -> Value:
    """[batch, group]. Pixels are summed first, which suits any layout of the channels."""
    by_channel = x.reduce("Add", range(2, len(x.shape)))
    sums = total(by_channel.reshape([x.shape[0], groups, x.shape[1] // groups]), 2)
    return sums.reshape([x.shape[0], groups]) / (x.size // sums.size)


@rule("native_group_norm")
def _group_norm(
    s: Site, x: Value, weight: Value | None, bias: Value | None, *sizes_and_eps: Any
) -> tuple[Value, Value, Value]:
    *_, groups, eps = sizes_and_eps
    centre = _group_mean(x, groups)
    centred = x - _for_each_channel(centre, x)
    scale = _inverse_root(_group_mean(centred * centred, groups) + eps)
    result = _affine(centred * _for_each_channel(scale, x), *_by_channel(x, weight, bias))
    return result, centre, scale


@rule("native_group_norm_backward")
def _group_norm_backward(
    s: Site, g: Value, x: Value, centre: Value, scale: Value, weight: Value | None, *sizes: Any
) -> tuple[Value, Value, Value]:
    groups, pixels = centre.shape[1], range(2, len(x.shape))
    centre, scale = _for_each_channel(centre, x), _for_each_channel(scale, x)
    unit, [weight] = (x - centre) * scale, _by_channel(x, weight)
    sums = g.reduce("Add", pixels), (g * unit).reduce("Add", pixels)
    count = x.size // sums[0].size
    means = (_group_mean(_affine(summed, weight, None), groups) / count for summed in sums)
    of_mean, of_scale = (_for_each_channel(by_group, x) for by_group in means)
    inner = (_affine(g, weight, None) - of_mean - unit * of_scale) * scale
    return inner, total(sums[1], 0), total(sums[0], 0)
