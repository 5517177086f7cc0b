"""When a compiled step is held against Python's, and how the two are compared."""

import math
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from trainer.envs.compiler.constants import MISSING, own_attributes

FIRST_STEPS = 128  # every one of which is checked, in one environment after another
FIRST_ENDS = 8
MAX_GAP = 2**17  # environment steps between two checks, and a quarter of those between two ends
# NumPy may add in another order, as it does for an array that is laid out by columns.
_TOLERANCE = {4: 1e-5, 8: 1e-9}


class Schedule:
    """Chooses the environment to watch. Checks thin out as a run goes on, but never cease."""

    def __init__(self, n_envs: int) -> None:
        self._n_envs = n_envs
        self.checked_steps = 0
        self.checked_ends = 0
        self.watched = 0  # or -1 for none
        self.steps = 0  # of the vector
        self.next_due = 0  # the step before which nothing needs to be looked at
        self._step_due = 0
        self._end_due = 0

    def is_due(self, has_ended: bool) -> bool:
        """Whether to check the step that the watched environment has just taken."""
        return self.watched >= 0 and (has_ended or self.steps >= self._step_due)

    @property
    def allows_stretches(self) -> bool:
        """Whether the first steps, each of which is checked, are over."""
        return self.checked_steps >= FIRST_STEPS

    def begin_stretch(self, steps: int) -> int | None:
        """Choose for so many steps at once. Returns the environment whose end to halt at, if any.

        A step that falls due among them is checked at their end.
        """
        wants_an_end = self.steps >= self._end_due
        if not wants_an_end and self.steps + steps < self._step_due:
            self.watched = -1
        elif self.watched < 0:
            self.watched = self.checked_steps % self._n_envs
        return self.watched if wants_an_end else None

    def note_check(self, has_ended: bool) -> None:
        self.checked_steps += 1
        self._step_due = self.steps + self._gap(self.checked_steps - FIRST_STEPS, MAX_GAP)
        if has_ended:
            self.checked_ends += 1
            self._end_due = self.steps + self._gap(
                2 * (self.checked_ends - FIRST_ENDS), 4 * MAX_GAP
            )

    def _gap(self, doublings: int, most: int) -> int:
        return max(1, min(2 ** min(max(doublings, 0), 32), most // self._n_envs))

    def advance(self) -> None:
        """Choose for the next step. To see an end, one environment is watched until it comes."""
        due = min(self._step_due, self._end_due)
        if self.steps + 1 < due:
            self.watched = -1
        elif self.watched < 0 or self.steps < self._end_due:
            self.watched = self.checked_steps % self._n_envs
        self.next_due = due - 1


def difference(
    compiled: Any, python: Any, opened: Collection[type], is_exact: bool = False
) -> str | None:
    """The first difference between two values, in words. Objects of `opened` classes are data."""
    waiting, seen = [("", compiled, python)], set()
    while waiting:
        path, a, b = waiting.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        pairs = _pairs(a, b, opened, is_exact) if type(a) is type(b) else None
        if pairs is None:
            return f"{path} is {_shown(a)} compiled, and {_shown(b)} in Python"
        if pairs:
            seen.add((id(a), id(b)))
        waiting += [(path + step, x, y) for step, x, y in pairs]
    return None


def _shown(value: Any) -> str:
    return "missing" if value is MISSING else f"{value!r:.200}"


def _pairs(
    a: Any, b: Any, opened: Collection[type], is_exact: bool
) -> list[tuple[str, Any, Any]] | None:
    """The parts of two values of one type that are still to compare, or None if they differ."""
    if isinstance(a, dict) or type(a) in opened:
        form = "[{!r}]" if isinstance(a, dict) else ".{}"
        x, y = (a, b) if isinstance(a, dict) else (own_attributes(a), own_attributes(b))
        return [(form.format(key), x.get(key, MISSING), y.get(key, MISSING)) for key in {**x, **y}]
    if isinstance(a, list | tuple | deque):
        if len(a) != len(b):
            return None
        return [(f"[{i}]", x, y) for i, (x, y) in enumerate(zip(a, b, strict=True))]
    return [] if _are_alike(a, b, is_exact) else None


def _are_alike(a: Any, b: Any, is_exact: bool) -> bool:
    if isinstance(a, np.random.Generator):
        return a.bit_generator.state == b.bit_generator.state
    if isinstance(a, np.ndarray):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if a.tobytes() == b.tobytes():
            return True
        tolerance = 0.0 if is_exact else _TOLERANCE.get(a.itemsize, 0.0)
        return a.dtype.kind == "f" and np.allclose(a, b, tolerance, tolerance, equal_nan=True)
    if isinstance(a, float | np.floating):
        tolerance = 0.0 if is_exact else _TOLERANCE[4 if isinstance(a, np.float32) else 8]
        return math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance) or (a != a and b != b)
    return bool(a == b)
