"""Convolutions in one and two dimensions, as matrix products over a view of the image's patches.

Images here are [batch, height, width, channel], and so are results in memory. Weights are
[output, height, width, channel]. A sequence is an image with one row.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.accelerate.graph import FLOAT32, UnsupportedError, Value
from trainer.accelerate.rules.joining import padded
from trainer.accelerate.rules.products import tiled_product
from trainer.accelerate.rules.reductions import total
from trainer.accelerate.rules.table import Site, rule
from trainer.accelerate.strides import Shape, memory_order

TO_OURS, TO_TORCHS = (0, 2, 3, 1), (0, 3, 1, 2)


class _Geometry(NamedTuple):
    """Each is a pair, for height and width."""

    stride: Shape
    padding: Shape
    dilation: Shape


def _geometry(x: Value, stride: Any, padding: Any, dilation: Any, *rest: Any) -> _Geometry:
    groups = rest[2]
    is_plain = max(stride) == 1 or max(dilation) == 1
    if (
        len(x.shape) not in (3, 4)
        or x.dtype != FLOAT32
        or groups != 1
        or not is_plain
        or not x.size
    ):
        raise UnsupportedError("this kind of convolution")
    if len(x.shape) == 3:
        return _Geometry((1, *stride), (0, *padding), (1, *dilation))
    return _Geometry(*(tuple(pair * 2)[:2] for pair in (stride, padding, dilation)))


def _ours(shape: Shape) -> Shape:
    """The shape that one of torch's images, sequences or weights has here."""
    return (shape[0], *(1, *shape[2:])[-2:], shape[1])


def _from_torch(x: Value) -> Value:
    return x.permute([0, *range(2, len(x.shape)), 1]).reshape(_ours(x.shape))


def _to_torch(x: Value, like: Value) -> Value:
    x = x.permute(TO_TORCHS)
    return x if len(like.shape) == 4 else x.reshape([*x.shape[:2], x.shape[3]])


@rule("convolution")
def _convolution(s: Site, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    """A transposed convolution is the gradient of a plain one's image."""
    geometry, is_transposed = _geometry(x, *options), options[3]
    if is_transposed:
        result = _image_gradient(_from_torch(x), _from_torch(weight), geometry, _ours(s.shape))
    else:
        result = _correlated(_from_torch(x), _from_torch(weight), geometry)
    return _to_torch(result if bias is None else result + bias, like=x)


@rule("convolution_backward")
def _convolution_backward(
    s: Site, given: Value, x: Value, weight: Value, bias_shape: Any, *options: Any
) -> tuple[Value, Value, Value]:
    geometry, is_transposed = _geometry(x, *options), options[3]
    g, x, weight = _from_torch(given).dense(), _from_torch(x), _from_torch(weight)
    if is_transposed:
        of_image = _correlated(g, weight, geometry, counts=x.shape[1:3])
        of_weight = _weight_gradient(x.dense(), g, weight.shape[1:3], geometry)
    else:
        of_image = _image_gradient(g, weight, geometry, x.shape)
        of_weight = _weight_gradient(g, x, weight.shape[1:3], geometry)
    return _to_torch(of_image, given), _to_torch(of_weight, given), total(g, [0, 1, 2])


def _patches(
    x: Value, kernel: Sequence[int], geometry: _Geometry, counts: Sequence[int] | None
) -> tuple[Value, Shape]:
    """[batch, row, column] and then a patch's three axes in memory order; and that order."""
    stride, padding, dilation = geometry
    x = padded(x, [0, *padding, 0], [0, *padding, 0])
    spans = [(kernel[i] - 1) * dilation[i] + 1 for i in range(2)]
    counts = counts or [(x.shape[i + 1] - spans[i]) // stride[i] + 1 for i in range(2)]
    batch, down, across, channel = x.strides
    patches = x.view(
        [x.shape[0], *counts, *kernel, x.shape[3]],
        [
            batch,
            down * stride[0],
            across * stride[1],
            down * dilation[0],
            across * dilation[1],
            channel,
        ],
    )
    order = memory_order(x.strides[1:])
    return patches.permute([0, 1, 2, *(3 + axis for axis in order)]), order


def _correlated(
    x: Value, weight: Value, geometry: _Geometry, counts: Sequence[int] | None = None
) -> Value:
    """The convolution itself. It has `counts` rows and columns, or as many as fit."""
    patches, order = _patches(x, weight.shape[1:3], geometry, counts)
    outputs = weight.shape[0]
    matrix = weight.permute([0, *(1 + axis for axis in order)]).reshape(
        [outputs, weight.size // outputs]
    )
    return tiled_product(patches, matrix.transposed()).reshape([*patches.shape[:3], outputs])


def _weight_gradient(g: Value, x: Value, kernel: Sequence[int], geometry: _Geometry) -> Value:
    rows = g.reshape([math.prod(g.shape[:3]), g.shape[3]])
    patches, order = _patches(x, kernel, geometry, counts=g.shape[1:3])
    result = tiled_product(patches.permute([3, 4, 5, 0, 1, 2]), rows).transposed().dense()
    result = result.reshape([g.shape[3], *patches.shape[3:]])
    return result.permute([0, *(1 + order.index(axis) for axis in range(3))])


def _image_gradient(g: Value, weight: Value, geometry: _Geometry, shape: Shape) -> Value:
    """Pixel s·i + p gets Σₐ g[i − a] w[s·a + p]: for each phase p, a convolution of stride 1.

    A cell is the pixels of one i. Only cells that hold a pixel of the unpadded image are computed.
    """
    stride, padding, dilation = geometry
    outputs, channels = weight.shape[0], weight.shape[3]
    taps = [-(-weight.shape[i + 1] // stride[i]) for i in range(2)]
    first = [padding[i] // stride[i] for i in range(2)]
    cells = [-(-(shape[i + 1] + padding[i]) // stride[i]) - first[i] for i in range(2)]

    to_whole_taps = [taps[i] * stride[i] - weight.shape[i + 1] for i in range(2)]
    weight = padded(weight, [0] * 4, [0, *to_whole_taps, 0])
    by_phase = weight.reshape([outputs, taps[0], stride[0], taps[1], stride[1], channels])
    matrix = by_phase.permute([1, 3, 0, 2, 4, 5]).reshape(
        [math.prod(taps) * outputs, math.prod(stride) * channels]
    )

    before = [max((taps[i] - 1) * dilation[i] - first[i], 0) for i in range(2)]
    after = [max(first[i] + cells[i] - g.shape[i + 1], 0) for i in range(2)]
    g = padded(g, [0, *before, 0], [0, *after, 0])
    batch, down, across, channel = g.strides
    backwards = g.view(
        [shape[0], *cells, *taps, outputs],
        [batch, down, across, -down * dilation[0], -across * dilation[1], channel],
        (before[0] + first[0]) * down + (before[1] + first[1]) * across,
    )
    phases = tiled_product(backwards, matrix).reshape([shape[0], *cells, *stride, channels])
    sizes = [shape[0], cells[0] * stride[0], cells[1] * stride[1], channels]
    corner = [0, padding[0] % stride[0], padding[1] % stride[1], 0]
    return phases.permute([0, 1, 3, 2, 4, 5]).reshape(sizes).slice(corner, shape)
