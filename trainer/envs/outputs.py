"""Check and convert what environments return."""

import math
import numbers
from typing import Any

import numpy as np

from trainer.envs.spaces import Leaf
from trainer.envs.spec import Obs


def numbers_in(info: Any) -> dict[str, float]:
    """The finite scalars of an `info`, with nested keys joined by '/'. The rest is left behind."""
    found = {}
    for key, value in info.items() if isinstance(info, dict) else ():
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real) and math.isfinite(value):
            found[str(key)] = float(value)
        elif isinstance(value, dict) and value is not info:
            found |= {f"{key}/{inner}": number for inner, number in numbers_in(value).items()}
    return found


class ValueCheck:
    """Finds a NaN, an infinity or a discrete value outside its space, in [env, ...] arrays."""

    def __init__(self, leaves: list[Leaf], obs: Obs) -> None:
        self._floats = [
            (leaf, obs[leaf.name].reshape(-1)) for leaf in leaves if leaf.dtype.kind == "f"
        ]
        self._discrete = [(leaf, obs[leaf.name]) for leaf in leaves if leaf.kind == "discrete"]

    def fault(self) -> tuple[int, str] | None:
        """The first bad row, and what is wrong with it."""
        for leaf, flat in self._floats:
            # The fastest test of a few numbers; it also fires when large finite ones overflow.
            quick = len(flat) <= 64 and math.isfinite(sum(flat.tolist()))
            if not quick and not (finite := np.isfinite(flat)).all():
                row, entry = divmod(int(finite.argmin()), leaf.size)
                return row, f"entry {entry} of {leaf.name} is {flat[finite.argmin()]}"
        for leaf, values in self._discrete:
            if (outside := (values < leaf.low) | (values > leaf.high)).any():
                row, value = int(outside.argmax()) // leaf.size, values.flat[outside.argmax()]
                return row, f"{leaf.name} holds {value}, which is outside {leaf.space}"
        return None
