"""The report as one HTML file that asks for nothing else. All text from runs goes through `_e`."""

import base64
import hashlib
import html
from collections.abc import Iterable, Iterator
from importlib import resources

import numpy as np

from trainer.experiments.jobs.display import figure
from trainer.experiments.report import plots
from trainer.experiments.report.comparison import Comparison, Group, Task, plain, shown
from trainer.experiments.report.estimates import RESAMPLES
from trainer.experiments.report.plots import Plot, Scale

_WIDTH, _HEIGHT = 560, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 14, 8, 44
_DASHES = ("none", "7 4", "2 3")
_METHOD = (
    "A line is the interquartile mean (IQM) across seeds, and its band a 95% percentile bootstrap "
    f"interval from {RESAMPLES:,} resamples. With fewer than four seeds the IQM is the mean, and "
    "with few seeds the interval is too narrow. The table scores each run by its last value. Wall "
    "time is the seeds' mean at the same step."
)


def render(comparison: Comparison) -> bytes:
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    tasks = comparison.tasks
    groups = [group for task in tasks for group in task.groups]
    runs = sum(len(group.runs) for group in groups)
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}; img-src data:">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Report: {_e(', '.join(task.name for task in tasks[:3]))}</title>",
        f'<link rel="icon" href="data:,"><style>{style}</style></head><body>',
        f"<header><h1>Training report</h1><p>{_count(runs, 'run')} in "
        f"{_count(len(groups), 'group')}</p></header>",
        *_notes(comparison.notes),
        *(part for task in tasks for part in _section(task)),
        f"<footer>{_METHOD}</footer><script>{script}</script></body></html>",
    ]
    return "\n".join(parts).encode()


def _e(text: str) -> str:
    return html.escape(plain(text))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _notes(notes: list[str]) -> Iterator[str]:
    if notes:
        yield f'<details class="notes"{" open" * (len(notes) <= 5)}>'
        yield f"<summary>What was left out ({len(notes):,})</summary><ul>"
        yield from (f"<li>{_e(note)}</li>" for note in notes)
        yield "</ul></details>"


def _section(task: Task) -> Iterator[str]:
    yield f'<section><div class="charts"><div class="bar"><h2>{_e(task.name)}</h2><nav>'
    for number, tag in enumerate(task.tags):
        yield f'<button aria-pressed="{str(not number).lower()}">{_e(tag)}</button>'
    yield "</nav></div>"
    for number, tag in enumerate(task.tags):
        yield f'<div class="pair"{" hidden" * bool(number)}>'
        for plot in plots.plots(task, tag):
            yield from _chart(task, tag, plot)
        yield "</div>"
    yield "</div>"
    yield from _table(task)
    yield "<details><summary>Settings that do not differ</summary><ul class='shared'>"
    yield from (f"<li>{_e(name)} = {_e(value)}</li>" for name, value in task.shared.items())
    yield "</ul></details></section>"


def _marks(task: Task, rank: int) -> str:
    """The attributes that tie a group's row to its lines."""
    turn, colour = divmod(rank, len(plots.COLOURS))
    return (
        f'data-group="{rank}" class="{"on" * (rank < plots.in_colour(task))}" '
        f'style="--colour:{plots.COLOURS[colour]};--dash:{_DASHES[turn % len(_DASHES)]}"'
    )


def _chart(task: Task, tag: str, plot: Plot) -> Iterator[str]:
    width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM

    def points(xs: np.ndarray, ys: np.ndarray) -> Iterable[tuple[float, float]]:
        down = (1 - plot.y.share(ys).clip(-100, 100)) * height
        return zip(plot.x.share(xs) * width, down, strict=True)

    def path(xs: np.ndarray, ys: np.ndarray) -> str:
        return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points(xs, ys))

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
    yield f'aria-label="{_e(tag)} against {plot.title}"><g transform="translate({_LEFT} {_TOP})">'
    for mark, text in zip(plot.y.marks, plot.y.texts(), strict=True):
        y = (1 - plot.y.share(mark)) * height
        yield f'<path class="grid" d="M0,{y:.1f}h{width}"/>'
        yield f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{text}</text>'
    for mark, text in zip(plot.x.marks, plot.x.texts(), strict=True):
        x = plot.x.share(mark) * width
        yield f'<path class="axis" d="M{x:.1f},{height}v4"/>'
        yield f'<text x="{x:.1f}" y="{height + 18}" text-anchor="middle">{text}</text>'
    yield f'<path class="axis" d="M0,{height}h{width}"/>'
    yield f'<text x="{width / 2}" y="{height + 38}" text-anchor="middle">{plot.title}</text>'
    yield f'<svg width="{width}" height="{height}">'  # which clips
    for rank, xs, curve in reversed(plot.lines):
        centre, low, high = curve.values
        yield f"<g {_marks(task, rank)}><title>{_e(task.label(task.groups[rank]))}</title>"
        outline = path(np.r_[xs, xs[::-1]], np.r_[low, high[::-1]])
        yield f'<path class="band{" thin" * (len(xs) == 1)}" d="{outline}z"/>'
        yield f'<path class="line" d="{path(xs, centre)}"/>'
        if len(xs) <= plots.MAX_DOTS:
            yield from (
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in points(xs, centre)
            )
        yield "</g>"
    yield "</svg></g></svg>"


def _table(task: Task) -> Iterator[str]:
    scores = [score for group in task.groups for score in group.scores]
    spread = plots.scale(min(scores), max(scores), margin=0.04)
    yield '<div class="scroll"><table><caption>'
    yield f"Ranked by the last {_e(task.tags[0])}."
    if len(task.groups) > 1:
        yield "Point at a row to find its curve, and tick it to keep it in colour."
    yield '</caption><thead><tr><th><input type="checkbox" aria-label="All groups"'
    yield f"{' checked' * (plots.in_colour(task) == len(task.groups))}></th>"
    yield '<th class="n">IQM</th><th class="n">95% interval</th><th>each seed</th>'
    for name in task.columns:
        yield f"<th>{_e(task.heading(name)).replace('.', '.<wbr>')}</th>"
    yield '<th class="n">seeds</th><th class="n">steps</th><th class="n">time</th>'
    yield "</tr></thead><tbody>"
    for rank, group in enumerate(task.groups):
        checked = " checked" * (rank < plots.in_colour(task))
        interval = " to ".join(map(figure, group.interval)) if group.interval else "–"
        interval = f'<span class="flag">{group.flag}</span>' if group.flag else interval
        yield f'<tr {_marks(task, rank)}><td><label><input type="checkbox"{checked} '
        yield f'aria-label="{_e(task.label(group))}"><svg width="26" height="8">'
        yield '<path class="line" d="M0,4h26"/></svg></label></td>'
        yield f'<td class="n score">{figure(group.iqm)}</td><td class="n">{interval}</td>'
        yield f"<td>{_strip(group, spread)}</td>"
        for name in task.columns:
            yield f'<td class="setting">{_e(shown(group.settings.get(name, "–")))}</td>'
        yield f'<td class="n" title="{_e(", ".join(group.seeds))}">{len(group.runs)}</td>'
        yield f'<td class="n">{group.steps:,.0f}</td>'
        yield f'<td class="n">{_duration(group.seconds)}</td></tr>'
    yield "</tbody></table></div>"


def _strip(group: Group, spread: Scale) -> str:
    """The interval as a bar, and each run as a dot."""
    width = 140
    low, high = spread.share(np.array(group.interval or [group.iqm] * 2)) * width
    dots = (
        f'<circle cx="{spread.share(score) * width:.1f}" cy="7" r="2.5">'
        f"<title>{_e(run.name)}: {figure(score)}</title></circle>"
        for run, score in zip(group.runs, group.scores, strict=True)
    )
    return (
        f'<svg class="strip" width="{width}" height="14"><path class="grid" d="M0,7h{width}"/>'
        f'<rect x="{low:.1f}" y="1" width="{high - low:.1f}" height="12" rx="2"/>'
        f"{''.join(dots)}</svg>"
    )


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
