"""Plain 2-D convolutions, as matrix products over a view of the image's patches.

Images here are [batch, height, width, channel], and so are results in memory.
"""

import math
from collections.abc import Sequence
from typing import Any

from trainer.accelerate.graph import FLOAT32, UnsupportedError, Value
from trainer.accelerate.rules.joining import padded
from trainer.accelerate.rules.products import tiled_product
from trainer.accelerate.rules.reductions import total
from trainer.accelerate.rules.table import Site, rule
from trainer.accelerate.strides import Shape, memory_order

TO_OURS, TO_TORCHS = (0, 2, 3, 1), (0, 3, 1, 2)


def _geometry(x: Value, stride: Any, padding: Any, dilation: Any, *rest: Any) -> tuple[Any, Any]:
    transposed, _, groups = rest[:3]
    if len(x.shape) != 4 or x.dtype != FLOAT32 or transposed or {groups, *dilation} != {1}:
        raise UnsupportedError("this kind of convolution")
    return (stride * 2)[:2], (padding * 2)[:2]


def _patches(
    x: Value, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> tuple[Value, Shape]:
    """[batch, row, column] and then a patch's three axes in memory order; and that order."""
    x = padded(x, [0, *padding, 0], [0, *padding, 0])
    counts = [(x.shape[i + 1] - kernel[i]) // stride[i] + 1 for i in range(2)]
    steps = [x.strides[i + 1] * stride[i] for i in range(2)]
    patches = x.view(
        [x.shape[0], *counts, *kernel, x.shape[3]], [x.strides[0], *steps, *x.strides[1:]]
    )
    order = memory_order(x.strides[1:])
    return patches.permute([0, 1, 2, *(3 + axis for axis in order)]), order


def _correlated(x: Value, weight: Value, stride: Sequence[int], padding: Sequence[int]) -> Value:
    """`weight` is [output, height, width, channel]."""
    patches, order = _patches(x, weight.shape[1:3], stride, padding)
    outputs = weight.shape[0]
    matrix = weight.permute([0, *(1 + axis for axis in order)]).reshape(
        [outputs, weight.size // outputs]
    )
    return tiled_product(patches, matrix.transposed()).reshape([*patches.shape[:3], outputs])


@rule("convolution")
def _convolution(s: Site, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding = _geometry(x, *options)
    result = _correlated(x.permute(TO_OURS), weight.permute(TO_OURS), stride, padding)
    return (result if bias is None else result + bias).permute(TO_TORCHS)


@rule("convolution_backward")
def _convolution_backward(
    s: Site, g: Value, x: Value, weight: Value, bias_shape: Any, *options: Any
) -> tuple[Value, Value, Value]:
    stride, padding = _geometry(x, *options)
    g, x, weight = g.permute(TO_OURS).dense(), x.permute(TO_OURS), weight.permute(TO_OURS)
    rows = g.reshape([math.prod(g.shape[:3]), g.shape[3]])
    patches, order = _patches(x, weight.shape[1:3], stride, padding)
    of_weight = tiled_product(patches.permute([3, 4, 5, 0, 1, 2]), rows).transposed().dense()
    of_weight = of_weight.reshape([g.shape[3], *patches.shape[3:]])
    of_weight = of_weight.permute([0, *(1 + order.index(axis) for axis in range(3))])
    of_image = _image_gradient(g, weight, stride, padding, x.shape)
    return of_image.permute(TO_TORCHS), of_weight.permute(TO_TORCHS), total(rows, 0)


def _image_gradient(
    g: Value, weight: Value, stride: Sequence[int], padding: Sequence[int], shape: Shape
) -> Value:
    """Pixel s·i + p gets Σₐ g[i − a] w[s·a + p]: for each phase p, a convolution of stride 1."""
    outputs, channels = weight.shape[0], weight.shape[3]
    taps = [-(-weight.shape[i + 1] // stride[i]) for i in range(2)]
    cells = [-(-(shape[i + 1] + 2 * padding[i]) // stride[i]) for i in range(2)]
    to_whole_taps = [taps[i] * stride[i] - weight.shape[i + 1] for i in range(2)]
    weight = padded(weight, [0] * 4, [0, *to_whole_taps, 0])
    to_all_cells = [cells[i] - g.shape[i + 1] for i in range(2)]
    g = padded(g, [0, taps[0] - 1, taps[1] - 1, 0], [0, *to_all_cells, 0])
    by_phase = weight.reshape([outputs, taps[0], stride[0], taps[1], stride[1], channels])
    matrix = by_phase.permute([1, 3, 0, 2, 4, 5]).reshape(
        [math.prod(taps) * outputs, math.prod(stride) * channels]
    )
    batch, down, across, channel = g.strides
    backwards = g.view(
        [shape[0], *cells, *taps, outputs],
        [batch, down, across, -down, -across, channel],
        (taps[0] - 1) * down + (taps[1] - 1) * across,
    )
    phases = tiled_product(backwards, matrix).reshape([shape[0], *cells, *stride, channels])
    sizes = [shape[0], cells[0] * stride[0], cells[1] * stride[1], channels]
    return phases.permute([0, 1, 3, 2, 4, 5]).reshape(sizes).slice([0, *padding, 0], shape)
