"""The report as one HTML file that asks for nothing else. Its markup is in page.html."""

import base64
import hashlib
from importlib import resources
from typing import NamedTuple

import jinja2
import numpy as np

from trainer.experiments.jobs.display import figure
from trainer.experiments.report import plots
from trainer.experiments.report.comparison import Comparison, Curve, Task, plain, shown
from trainer.experiments.report.estimates import RESAMPLES
from trainer.experiments.report.plots import Plot, Scale

_DASHES = ("none", "7 4", "2 3")


class _Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


_FRAME = _Box(0, 0, 560, 300)  # a whole chart, in pixels
_AREA = _Box(54, 8, 492, 248)  # the part of it inside the axes


class _Line(NamedTuple):
    """One group's curve, in the pixels of `_AREA`."""

    rank: int
    centre: str  # an SVG path
    band: str  # likewise
    dots: list[tuple[float, float]]
    is_one_point: bool


class _Chart(NamedTuple):
    """A plot, in the pixels of `_AREA`. A mark is a position and its text."""

    title: str
    x_marks: list[tuple[float, str]]
    y_marks: list[tuple[float, str]]
    lines: list[_Line]


def render(comparison: Comparison) -> bytes:
    """The page, as UTF-8."""
    script = _resource("page.js")
    groups = [group for task in comparison.tasks for group in task.groups]
    page = _template().render(
        tasks=comparison.tasks,
        notes=comparison.notes,
        n_groups=len(groups),
        n_runs=sum(len(group.runs) for group in groups),
        style=_resource("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=_duration,
        figure=figure,
        pixels="{:.1f}".format,
        shown=shown,
        whole="{:,.0f}".format,
    )
    environment.globals.update(
        area=_AREA,
        charts=_charts,
        colour=_colour,
        dash=_dash,
        frame=_FRAME,
        in_colour=plots.in_colour,
        resamples=RESAMPLES,
        score_scale=_score_scale,
    )
    return environment.from_string(_resource("page.html"))


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _printable(value: object) -> object:
    """A value for the page. Text from runs loses its control characters, and is then escaped."""
    return plain(value) if type(value) is str else value  # markup is a subclass


def _charts(task: Task, tag: str) -> list[_Chart]:
    charts = []
    for plot in plots.plots(task, tag):
        x_marks = zip(_across(plot, np.array(plot.x.marks)), plot.x.texts(), strict=True)
        y_marks = zip(_down(plot, np.array(plot.y.marks)), plot.y.texts(), strict=True)
        lines = [_line(plot, rank, xs, curve) for rank, xs, curve in plot.lines]
        charts.append(_Chart(plot.title, list(x_marks), list(y_marks), lines))
    return charts


def _line(plot: Plot, rank: int, xs: np.ndarray, curve: Curve) -> _Line:
    across = _across(plot, xs)
    centre, low, high = (
        list(zip(across, _down(plot, values), strict=True)) for values in curve.values
    )
    return _Line(
        rank,
        centre=_path(centre),
        band=_path(low + high[::-1]),
        dots=centre if len(xs) <= plots.MAX_DOTS else [],
        is_one_point=len(xs) == 1,
    )


def _across(plot: Plot, xs: np.ndarray) -> np.ndarray:
    return plot.x.share(xs) * _AREA.width


def _down(plot: Plot, ys: np.ndarray) -> np.ndarray:
    """Pixels from the top. A diverged value is brought near enough for a browser to draw."""
    return (1 - plot.y.share(ys).clip(-100, 100)) * _AREA.height


def _path(points: list[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _colour(rank: int) -> str:
    return plots.COLOURS[rank % len(plots.COLOURS)]


def _dash(rank: int) -> str:
    """The dash pattern, which changes each time that the colours run out."""
    return _DASHES[rank // len(plots.COLOURS) % len(_DASHES)]


def _score_scale(task: Task) -> Scale:
    scores = [score for group in task.groups for score in group.scores]
    return plots.scale(min(scores), max(scores), margin=0.04)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 7200:
        return f"{seconds / 60:.3g} min"
    return f"{seconds / 3600:,.1f} h"
