"""Find the height, width and channels in an encoder's input, and put them in torch's order."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

_MIN_BOARD_SIDE = 3


class Planes(nn.Module):
    """Lays one part of an encoder's input out as [batch, channel, height, width].

    `order` lists the part's axes: any number that hold channels, then the height and the width.
    """

    def __init__(self, shape: tuple[int, ...], order: tuple[int, ...]) -> None:
        super().__init__()
        *channels, height, width = (shape[axis] for axis in order)
        self.shape = (math.prod(channels), height, width)
        self.is_in_order = self.shape == shape and order == (0, 1, 2)
        self._axes = (0, *(axis + 1 for axis in order))

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self._axes).reshape(-1, *self.shape)


class _OneHotPlanes(Planes):
    """A plane for each code of a grid of codes, which the reader has made one flat row."""

    places: Tensor  # in that row

    def __init__(self, places: np.ndarray) -> None:
        super().__init__(places.shape, (0, 1, 2))
        self.is_in_order = False
        self.register_buffer("places", torch.tensor(places.ravel()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.places).reshape(-1, *self.shape)


def is_image(space: Any) -> bool:
    """Whether the reader has made this part an image, with its channels first."""
    return has_byte_planes(space) and space.low.min() == 0 and space.high.max() == 255


def has_byte_planes(space: Any) -> bool:
    return len(space.shape) == 3 and space.dtype == np.uint8 and isinstance(space, spaces.Box)


def is_board(space: Any) -> bool:
    """Whether a part has channels, a height and a width, as a game's board or a depth image has."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or not 3 <= len(space.shape) <= 4:
        return False
    return math.prod(space.shape) > 0 and (
        min(space.shape[axis] for axis in _axis_order(space)[-2:]) >= _MIN_BOARD_SIDE
    )


def planes_of(space: Any) -> Planes | None:
    """The planes of a part with two axes or more. A table is a single plane."""
    if len(space.shape) < 2 or not math.prod(space.shape):
        return None
    order = _axis_order(space)
    if not isinstance(space, spaces.MultiDiscrete):
        return Planes(space.shape, order)
    counts = space.nvec.astype(np.int64)
    starts = counts.cumsum().reshape(counts.shape) - counts
    sides = [counts.shape[axis] for axis in order[-2:]]
    counts, starts = (x.transpose(order).reshape(-1, *sides) for x in (counts, starts))
    if (counts != counts[:, :1, :1]).any():  # The cells differ, so this is no grid.
        return None
    pairs = zip(starts, counts[:, 0, 0], strict=True)
    return _OneHotPlanes(np.stack([start + code for start, n in pairs for code in range(n)]))


def _axis_order(space: Any) -> tuple[int, ...]:
    """The axes of channels, then of height and width. The channels come first or last.

    Two equal neighbours are the sides of a square. Otherwise the channels are the shorter end.
    """
    order = tuple(range(len(space.shape)))
    if len(order) < 3:
        return order
    first, middle, last = space.shape[-3:]
    if first == middle != last and first >= _MIN_BOARD_SIDE:
        has_channels_last = True
    elif is_image(space) or first != middle == last >= _MIN_BOARD_SIDE:
        has_channels_last = False
    else:
        has_channels_last = last <= first
    return (*order[:-3], order[-1], order[-3], order[-2]) if has_channels_last else order
