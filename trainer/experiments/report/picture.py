"""The report's curves as a PNG, with the leading groups and their scores as the legend."""

import io
import textwrap
from typing import Any

from trainer.envs.suites import explaining_missing_extras
from trainer.errors import ConfigError
from trainer.experiments.jobs.display import figure
from trainer.experiments.report import plots
from trainer.experiments.report.comparison import Comparison, Task, plain

_MAX_TASKS = 60
_MAX_NOTES = 6
_GREY = "#c3c9d4"
_WIDTH, _CHART_HEIGHT, _LINE_HEIGHT = 12.0, 4.0, 0.2  # inches


def render(comparison: Comparison) -> bytes:
    """The picture, as the bytes of a PNG file."""
    with explaining_missing_extras():
        import matplotlib
        from matplotlib.figure import Figure

    tasks, notes = comparison
    if len(tasks) > _MAX_TASKS:
        raise ConfigError(f"A picture holds at most {_MAX_TASKS} environments. Use an .html file.")
    lines = ["Interquartile mean across seeds, with a 95% bootstrap interval.", *notes[:_MAX_NOTES]]
    if len(notes) > _MAX_NOTES:
        lines.append(f"And {len(notes) - _MAX_NOTES:,} more notes, which an .html report lists.")
    footer = "\n".join(_wrapped(line, 170) for line in lines)
    legends = [_legend(task) for task in tasks]
    heights = [_CHART_HEIGHT + _height("\n".join(legend)) for legend in legends] + [_height(footer)]
    # A name with dollar signs is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 10}):
        picture = Figure((_WIDTH, sum(heights)), layout="constrained")
        *panels, last = picture.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
        for panel, task, legend in zip(panels, tasks, legends, strict=True):
            _draw(panel, task, legend)
        last.text(0.01, 0.9, footer, va="top", fontsize=8, color="#5d6778")
        file = io.BytesIO()
        picture.savefig(file, format="png", dpi=130)
    return file.getvalue()


def _draw(panel: Any, task: Task, legend: list[str]) -> None:
    from matplotlib.lines import Line2D

    colours = [*plots.COLOURS[: plots.in_colour(task)], _GREY]
    pair = panel.subplots(1, 2, sharey=True)
    for axes, plot in zip(pair, plots.plots(task, task.tags[0]), strict=True):
        for rank, xs, curve in reversed(plot.lines):
            colour = colours[min(rank, len(colours) - 1)]
            centre, low, high = curve.values
            marker = "." if len(xs) <= plots.MAX_DOTS else None
            axes.plot(xs, centre, color=colour, lw=0.7 if colour == _GREY else 1.8, marker=marker)
            if colour != _GREY:
                edge = 6 if len(xs) == 1 else 0  # so that one point's band shows
                axes.fill_between(xs, low, high, color=colour, alpha=0.15, lw=edge)
        axes.set_xticks(plot.x.marks, plot.x.texts())
        axes.set_yticks(plot.y.marks, plot.y.texts())
        axes.set(xlim=plot.x[:2], ylim=plot.y[:2], xlabel=plot.title, axisbelow=True)
        axes.grid(axis="y", color="#e3e6ec")
        axes.spines[["top", "right"]].set_visible(False)
    pair[0].set_ylabel(plain(task.tags[0]))
    panel.suptitle(_wrapped(task.name, 100), fontweight="bold")
    handles = [Line2D([], [], color=colour, lw=2) for colour in colours[: len(legend)]]
    panel.legend(handles, legend, loc="outside lower left", frameon=False, fontsize=9)


def _legend(task: Task) -> list[str]:
    entries = []
    for group in task.groups[: plots.in_colour(task)]:
        interval = f" ({' to '.join(map(figure, group.interval))})" if group.interval else ""
        state = f"n = {len(group.runs)}"
        if group.flag:
            state += f", {group.flag}"
        entries.append(
            _wrapped(f"{figure(group.iqm)}{interval}, {state}: {task.label(group)}", 150)
        )
    others = len(task.groups) - len(entries)
    if others:
        entries.append(f"{others:,} other groups")
    return entries


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(plain(text), width, max_lines=3, placeholder=" …")


def _height(text: str) -> float:
    return _LINE_HEIGHT * (text.count("\n") + 2)
