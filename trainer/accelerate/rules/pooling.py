"""Pooling of images, over a view of their windows, and upsampling.

Images here are [batch, height, width, channel], and so are results in memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.rules.convolutions import TO_OURS, TO_TORCHS
from trainer.accelerate.rules.joining import padded
from trainer.accelerate.rules.table import RULES, Site, rule
from trainer.accelerate.strides import Shape

_MOST_COMPARED = 25  # pixels of a window, each of which is an operand of one loop


class _Windows(NamedTuple):
    size: Shape
    stride: Shape
    padding: Shape

    @classmethod
    def of(cls, x: Value, size: Any, stride: Any, padding: Any, rounds_up: bool) -> "_Windows":
        if len(x.shape) != 4 or x.dtype.kind != "f" or not x.size or rounds_up:
            raise UnsupportedError("this kind of pooling")
        return cls(*(tuple(pair * 2)[:2] for pair in (size, stride or size, padding or [0])))

    def view(self, x: Value, fill: float) -> Value:
        """[batch, row, column, row in the window, column in the window, channel]."""
        x = x.permute(TO_OURS).dense()
        x = padded(x, [0, *self.padding, 0], [0, *self.padding, 0], fill)
        counts = [(x.shape[i + 1] - self.size[i]) // self.stride[i] + 1 for i in range(2)]
        steps = [x.strides[i + 1] * self.stride[i] for i in range(2)]
        shape = [x.shape[0], *counts, *self.size, x.shape[3]]
        return x.view(shape, [x.strides[0], *steps, *x.strides[1:]])


@rule("max_pool2d_with_indices")
def _max_pool(
    s: Site,
    x: Value,
    size: list[int],
    stride: Any = None,
    padding: Any = None,
    dilation: Sequence[int] = (1,),
    rounds_up: bool = False,
) -> tuple[Value, Value]:
    """Each maximum and its pixel's number. As in torch, that is the first, or the last NaN."""
    windows = _Windows.of(x, size, stride, padding, rounds_up)
    if set(dilation) != {1} or math.prod(windows.size) > _MOST_COMPARED:
        raise UnsupportedError("this kind of pooling")
    view, width = windows.view(x, -math.inf), x.shape[3]
    batch, rows, columns, _, _, channels = view.shape
    top = np.arange(rows)[:, None, None] * windows.stride[0] - windows.padding[0]
    left = np.arange(columns)[:, None] * windows.stride[1] - windows.padding[1]
    corner = top * width + left
    first_inside = np.maximum(top, 0) * width + np.maximum(left, 0)
    best, place = s.typed(-math.inf), s.graph.value(first_inside - corner, np.dtype(np.int32))
    for i, j in np.ndindex(windows.size):
        pixel = view.slice([0, 0, 0, i, j, 0], [batch, rows, columns, 1, 1, channels])
        pixel = pixel.reshape([batch, rows, columns, channels])
        wins = (pixel > best).apply("Or", ~pixel.equals(pixel))
        best, place = wins.where(pixel, best), wins.where(i * width + j, place)
    return best.permute(TO_TORCHS), (place + corner).permute(TO_TORCHS)


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(s: Site, g: Value, x: Value, *options: Any) -> Value:
    if len(x.shape) != 4 or not x.size:
        raise UnsupportedError("this kind of pooling")
    batch, channels, height, width = x.shape
    places = options[-1].permute(TO_OURS).checked(height * width, False, s.operator)
    zeros = s.typed(0).expand([batch, height, width, channels])
    strides = (height * width * channels, 0, 0, 1)
    return zeros.scatter(g.permute(TO_OURS), 0, strides, places * channels, "Add").permute(
        TO_TORCHS
    )


@rule("avg_pool2d")
def _average_pool(
    s: Site,
    x: Value,
    size: list[int],
    stride: Any = None,
    padding: Any = None,
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    windows = _Windows.of(x, size, stride, padding, rounds_up)
    if any(windows.padding) and not counts_padding:
        raise UnsupportedError("an average that leaves out the padding")
    sums = windows.view(x, 0).reduce("Add", [3, 4])
    sums = sums.reshape([s.shape[axis] for axis in TO_OURS])
    return (sums / (divisor or math.prod(windows.size))).permute(TO_TORCHS)


@rule("avg_pool2d_backward")
def _average_pool_backward(
    s: Site,
    g: Value,
    x: Value,
    size: list[int],
    stride: Any = None,
    padding: Any = None,
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    windows = _Windows.of(x, size, stride, padding, rounds_up)
    if windows.stride != windows.size or any(windows.padding):
        raise UnsupportedError("the gradient of windows that do not tile the image")
    shares = _enlarged(g / (divisor or math.prod(windows.size)), windows.size).permute(TO_OURS)
    uncovered = [0, x.shape[2] - shares.shape[1], x.shape[3] - shares.shape[2], 0]
    return padded(shares, [0] * 4, uncovered).permute(TO_TORCHS)


def _enlarged(x: Value, factors: Sequence[int]) -> Value:
    """One of torch's images, with each pixel repeated down and across."""
    (down, across), (batch, channels, rows, columns) = factors, x.shape
    pixels = x.permute(TO_OURS).dense().reshape([batch, rows, 1, columns, 1, channels])
    pixels = pixels.expand([batch, rows, down, columns, across, channels])
    return pixels.reshape([batch, rows * down, columns * across, channels]).permute(TO_TORCHS)


def _whole_factors(
    large: Sequence[int], small: Sequence[int], scales: Sequence[Any] = ()
) -> list[int]:
    """How many times as high and as wide one image is as another. `scales` must agree."""
    factors = [a // b for a, b in zip(large[-2:], small[-2:], strict=True)]
    is_whole = all(a % b == 0 for a, b in zip(large[-2:], small[-2:], strict=True))
    if not is_whole or any(a not in (None, b) for a, b in zip(scales, factors, strict=False)):
        raise UnsupportedError("windows of several sizes")
    return factors


@rule("upsample_nearest2d")
def _upsample(s: Site, x: Value, size: list[int], *scales: float | None) -> Value:
    return _enlarged(x, _whole_factors(size, x.shape, scales))


@rule("upsample_nearest2d_backward")
def _upsample_backward(
    s: Site, g: Value, size: list[int], old_shape: list[int], *scales: float | None
) -> Value:
    return _average_pool(s, g, _whole_factors(size, old_shape, scales), divisor=1)


RULES.update(
    _adaptive_avg_pool2d=lambda s, x, counts: _average_pool(s, x, _whole_factors(x.shape, counts)),
    _adaptive_avg_pool2d_backward=lambda s, g, x: _average_pool_backward(
        s, g, x, _whole_factors(x.shape, g.shape)
    ),
)
