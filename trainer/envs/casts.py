"""Observations whose values do not fit the integer type that their space declares."""

import numpy as np
from absl import logging

from trainer.envs.spaces import Leaf


def first_loss(values: np.ndarray, dtype: np.dtype) -> float | None:
    """The first value that a cast to an integer type would change. Floats are only rounded."""
    if dtype.kind == "f" or np.can_cast(values.dtype, dtype):
        return None
    with np.errstate(invalid="ignore"):
        is_changed = values.astype(dtype) != values
    return values[is_changed][0].item() if is_changed.any() else None


def float_bounds(first: np.ndarray, leaf: Leaf) -> list[float] | None:
    """The bounds of a float Box to hold a leaf, if its first values show that it needs one.

    An image keeps its bytes for as long as they hold it, since floats take four times the memory.
    Floats whose brightest is exactly 1 are an image from 0 to 1, though they fit.
    """
    if leaf.kind != "box" or leaf.dtype.kind == "f" or not leaf.size:
        return None
    low, high = float(leaf.low.min()), float(leaf.high.max())
    is_image = leaf.dtype == np.uint8 and len(leaf.shape) > 1 and (low, high) == (0, 255)
    may_have_fractions = first.dtype.kind == "f" and (not is_image or first.max() == 1)
    if first_loss(first, leaf.dtype) is None and not may_have_fractions:
        return None
    if not low <= first.min() <= first.max() <= high:
        return [-np.inf, np.inf]
    return [0.0, 1.0] if is_image and first.max() <= 1 else [low, high]


class CastWatch:
    """Warns, once for each leaf, of values that its type cannot hold."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def checked(self, values: np.ndarray, leaf: Leaf) -> np.ndarray:
        """The values, which the caller is about to cast to the leaf's type."""
        if values.dtype == leaf.dtype or leaf.name in self._warned:
            return values
        if (lost := first_loss(values, leaf.dtype)) is not None:
            self._warned.add(leaf.name)
            logging.warning(
                "%s holds %s, which does not fit the %s of its space. The policy sees it cut to "
                "that type. Declare an observation_space of floats, and start a new run.",
                leaf.name,
                lost,
                leaf.dtype,
            )
        return values
