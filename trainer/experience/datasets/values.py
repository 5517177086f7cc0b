"""Check pieces of a dataset's arrays, and convert them to what the ring holds."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from absl import logging

from trainer.envs.spaces import Leaf
from trainer.envs.spec import EnvSpec, allows_an_action
from trainer.experience.datasets.base import BadDataError

_SLACK = 1e-3  # of an action's range, by which rounding may have left it outside


class Piece(NamedTuple):
    """Rows of the array `name`, from row `first` on."""

    name: str
    values: np.ndarray
    first: int = 0

    def refuse(self, wrong: np.ndarray, reason: str) -> None:
        """If any entry is `wrong`, name the first."""
        if wrong.any():
            place = int(wrong.argmax())
            row, entry = divmod(place, wrong[0].size)
            where = f"row {self.first + row}"
            if wrong[0].size > 1:
                where += f", entry {entry}"
            value = self.values.flat[place]
            shown = "NaN" if value != value else value
            raise BadDataError(f"'{self.name}' holds {shown} in {where}, {reason}")

    def shaped(self, shape: tuple[int, ...], expected_by: str) -> np.ndarray:
        values, found = self.values, self.values.shape[1:]
        if values.dtype.kind not in "biuf":
            raise BadDataError(f"'{self.name}' holds {values.dtype}, not numbers")
        if found != shape and not math.prod(found) == math.prod(shape) == 1:
            raise BadDataError(f"each row of '{self.name}' has shape {found}, but {expected_by}")
        if values.dtype.kind == "f":
            self.refuse(~np.isfinite(values), "where a finite number is needed")
        return values.reshape(len(values), *shape)

    def floats(self, values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
        with np.errstate(over="ignore"):
            cast = values.astype(dtype, copy=False)
        if cast is not values:
            self.refuse(np.isinf(cast), f"which is too large for {cast.dtype}")
        return cast


def rewards(piece: Piece) -> np.ndarray:
    return piece.floats(piece.shaped((), "a reward is one number"), np.float32)


def flags(piece: Piece, shape: tuple[int, ...] = ()) -> np.ndarray:
    expected = f"the actions have {shape[0]} options" if shape else "a flag is one number"
    values = piece.shaped(shape, expected)
    piece.refuse((values != 0) & (values != 1), "and a flag is 0 or 1")
    return values != 0


def masks(piece: Piece, spec: EnvSpec) -> np.ndarray:
    """Action masks. One that allows nothing, as at an episode's end, reads as allowing all."""
    mask = flags(piece, (sum(spec.choices),))
    return mask | ~allows_an_action(mask, spec.choices)[:, None]


def observations(piece: Piece, leaf: Leaf) -> np.ndarray:
    values, outside = _of_leaf(piece, leaf), _outside(leaf)
    # Environments do overstep a Box's bounds. Bytes that do are images on another scale.
    if leaf.kind == "discrete" or (values.dtype == np.uint8 and leaf.dtype.kind == "f"):
        piece.refuse((values < leaf.low) | (values > leaf.high), outside)
    if leaf.dtype.kind == "f":
        return piece.floats(values, leaf.dtype)
    with np.errstate(invalid="ignore"):
        cast = values.astype(leaf.dtype, copy=False)
    if cast is not values:
        piece.refuse(cast != values, outside)
    return cast


def packed_actions(
    pieces: Sequence[Piece], spec: EnvSpec, mask: np.ndarray | None, clip: bool = False
) -> np.ndarray:
    """Packed actions, from a piece for each leaf. Without `clip`, one far outside is refused."""
    parts, option = [], 0
    for piece, leaf in zip(pieces, spec.actions, strict=True):
        values = _of_leaf(piece, leaf).astype(np.float64).reshape(-1, leaf.size)
        low, high = (bound.astype(np.float64).ravel() for bound in (leaf.low, leaf.high))
        if leaf.kind == "discrete":
            piece.refuse((values < low) | (values > high) | (values % 1 != 0), _outside(leaf))
            values = values - low
            if mask is not None:
                options = option + np.cumsum([0, *leaf.counts[:-1]]) + values.astype(np.int64)
                _allow(mask, options, piece)
            option += sum(leaf.counts)
        elif not clip:
            slack = _SLACK * np.where(high < low + 1e30, high - low, 1) + 1e-6 * np.abs(values)
            piece.refuse(
                (values < low - slack) | (values > high + slack),
                f"{_outside(leaf)}. If the environment clipped the actions, clip them in the data",
            )
        parts.append(
            piece.floats(values.clip(low, high) if leaf.kind == "box" else values, np.float32)
        )
    shape, dtype = spec.action_layout()
    return np.concatenate(parts, 1).reshape(-1, *shape).astype(dtype, copy=False)


def _allow(mask: np.ndarray, taken: np.ndarray, piece: Piece) -> None:
    """Some environments, such as Taxi, accept what their mask advises against."""
    if not (allowed := np.take_along_axis(mask, taken, 1).all(1)).all():
        logging.log_first_n(
            logging.WARNING,
            "'%s' holds an action that its mask forbids, first in row %d. Where such an action "
            "was taken, it counts as legal.",
            1,
            piece.name,
            piece.first + allowed.argmin(),
        )
        np.put_along_axis(mask, taken, True, 1)


def _of_leaf(piece: Piece, leaf: Leaf) -> np.ndarray:
    return piece.shaped(leaf.shape, f"the {leaf.name} space has shape {leaf.shape}")


@functools.lru_cache  # printing a space takes longer than checking a short episode
def _outside(leaf: Leaf) -> str:
    space = leaf.space if leaf.size <= 8 else type(leaf.space).__name__
    return f"which is outside the {leaf.name} space, {' '.join(str(space).split())}"
