"""What the page's charts and the picture's have in common: colours, axes and their marks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainer.experiments.report.comparison import Curve, Task

COLOURS = ("#2a78d6", "#e8702a", "#1b9e77", "#d6369b", "#7a5cd6", "#b8930a", "#22a7bd", "#c8372d")
MAX_DOTS = 12  # a curve of so few points shows them
_TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}


class Scale(NamedTuple):
    """An axis: its ends, and the values that are marked on it."""

    low: float
    high: float
    marks: list[float]

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """How far along the axis the values lie, from 0 at `low` to 1 at `high`."""
        return (np.asarray(values) - self.low) / (self.high - self.low)

    def texts(self) -> list[str]:
        """The marks as text, such as '20k'."""
        top = max(map(abs, self.marks))
        units = ((1e9, "G"), (1e6, "M"), (1e3, "k"))
        size, suffix = next((unit for unit in units if 5 * unit[0] <= top < 1e12), (1, ""))
        return [f"{mark / size:.10g}{suffix}" if mark else "0" for mark in self.marks]


class Plot(NamedTuple):
    """One chart of a task's curves."""

    title: str  # of the x axis
    x: Scale
    y: Scale
    lines: list[tuple[int, np.ndarray, Curve]]  # each group's rank, its x values and its curve


def in_colour(task: Task) -> int:
    """How many of the best groups stand out. Among many, fewer do, so that their bands show."""
    return len(task.groups) if len(task.groups) <= len(COLOURS) else 5


def plots(task: Task, tag: str) -> Iterator[Plot]:
    """A tag's two plots: against steps, and against wall time."""
    curves = {rank: g.curves[tag] for rank, g in enumerate(task.groups) if tag in g.curves}
    y = _value_scale(curves, in_colour(task))
    longest = max((curve.seconds[-1] for curve in curves.values()), default=0)
    unit = next((name for name, size in _TIME_UNITS.items() if longest >= 3 * size), "seconds")
    for title, xs in (
        (task.unit, [curve.steps for curve in curves.values()]),
        (f"wall time, {unit}", [curve.seconds / _TIME_UNITS[unit] for curve in curves.values()]),
    ):
        x = scale(0, max((values[-1] for values in xs), default=0) * 1.02 or 1)
        yield Plot(title, x, y, list(zip(curves, xs, curves.values(), strict=True)))


def scale(low: float, high: float, margin: float = 0.0) -> Scale:
    """An axis over this range, with marks at multiples of 1, 2 or 5 times a power of ten."""
    low, high = (min(max(float(end), -1e300), 1e300) for end in (low, high))
    if high - low <= max(abs(low) * 1e-6, 1e-300):
        pad = max(abs(low) * 0.1, 1e-300) if low else 1
        low, high = low - pad, high + pad
    low, high = low - margin * (high - low), high + margin * (high - low)
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 6.5)
    return Scale(low, high, [n * step for n in range(math.ceil(low / step), int(high // step) + 1)])


def _value_scale(curves: dict[int, Curve], leaders: int) -> Scale:
    """The axis for the leaders' bands and the other lines, but not for a diverged group's."""
    best = [curve.values for rank, curve in curves.items() if rank < leaders]
    best = best or [curve.values for curve in curves.values()]
    if not best:
        return scale(0, 1)
    low = min(values.low.min() for values in best)
    high = max(values.high.max() for values in best)
    centres = np.concatenate([curve.values.centre for curve in curves.values()])
    room = 3 * ((high - low) or abs(high)) or math.inf
    near = centres[(centres >= low - room) & (centres <= high + room)]
    return scale(min(low, near.min()), max(high, near.max()), margin=0.04)
