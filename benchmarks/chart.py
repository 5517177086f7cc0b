"""Draw the results of benchmarks.speed as multiples of a peer's speed."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks import results
from benchmarks.results import NAMES, OURS, Row, rate
from benchmarks.workloads import NATIVE_SUFFIX, WORKLOADS

_COLOURS = {
    OURS: "#1f6fd0",
    "rltools": "#e08a2e",
    "sbx": "#62a87c",
    "rejax": "#9a78c2",
    "sb3": "#a8adb4",
}
_GAP = 0.9  # between workloads, in bars
Bars = dict[str, dict[str, float]]


class Panel(NamedTuple):
    """A group of rows with an axis of its own."""

    title: str
    suffix: str  # of its rows' names
    contenders: tuple[str, ...]  # The bars are multiples of the last one's speed.


_PANELS = (
    Panel(
        "Like for like, on Gymnasium's environments: multiples of SB3",
        "",
        (OURS, "rltools", "sbx", "sb3"),
    ),
    Panel(
        "Compiled environments on both sides: multiples of rejax", NATIVE_SUFFIX, (OURS, "rejax")
    ),
    Panel("Compiled environments for us alone: multiples of SB3", NATIVE_SUFFIX, (OURS, "sb3")),
)


def panels(rows: dict[str, Row]) -> dict[Panel, Bars]:
    """The bars by panel, workload and contender. A row needs our figure and the panel's base."""
    found: dict[Panel, Bars] = {}
    for panel in _PANELS:
        for name in WORKLOADS:
            row = rows.get(name + panel.suffix, {})
            base = rate(row, panel.contenders[-1])
            if base and rate(row, OURS):
                bars = {k: speed / base for k in panel.contenders if (speed := rate(row, k))}
                found.setdefault(panel, {})[name] = bars
    return found


def draw(data: dict[str, Any]) -> Figure:
    if not (found := panels(data["rows"])):
        raise ValueError("no row has both our figure and that of SB3 or rejax")
    heights = [sum(len(row) + _GAP for row in bars.values()) for bars in found.values()]
    inches = 0.7 + 0.55 * len(found) + 0.135 * sum(heights)
    picture = Figure(figsize=(8, inches), dpi=150, layout="constrained")
    grid = {"height_ratios": heights, "hspace": 0.06}
    axes = picture.subplots(len(found), gridspec_kw=grid, squeeze=False)[:, 0]
    for plot, (panel, bars) in zip(axes, found.items(), strict=True):
        _draw_panel(plot, panel, bars)
    cores, cpu = data["machine"]["cores"], data["machine"]["cpu"]
    label = f"Environment steps a second on a {cores}-core {cpu}. SB3 is Stable-Baselines3."
    picture.supxlabel(label, fontsize=9, parse_math=False, wrap=True)
    drawn = {k for bars in found.values() for row in bars.values() for k in row}
    keys = [Patch(color=colour, label=NAMES[k]) for k, colour in _COLOURS.items() if k in drawn]
    picture.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return picture


def _draw_panel(plot: Any, panel: Panel, bars: Bars) -> None:
    top, middles = 0.0, []
    for row in bars.values():
        for place, (contender, times) in enumerate(row.items()):
            bar = plot.barh(top + place, times, 0.9, color=_COLOURS[contender])
            if contender != panel.contenders[-1]:
                weight = "bold" if contender == OURS else "normal"
                plot.bar_label(bar, [f"{times:.1f}×"], padding=3, fontsize=8, fontweight=weight)
        middles.append(top + (len(row) - 1) / 2)
        top += len(row) + _GAP
    plot.set_title(panel.title, loc="left", fontsize=10, fontweight="bold")
    plot.set_yticks(middles, list(bars), fontsize=9)
    plot.set_ylim(top - _GAP, -1)
    plot.margins(x=0.08)
    plot.tick_params(length=0, labelsize=9)
    plot.xaxis.set_major_formatter("{x:g}×")
    plot.grid(axis="x", color="#e8e8e8")
    plot.set_axisbelow(True)
    plot.spines[:].set_visible(False)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of benchmarks.speed")
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    options = parser.parse_args(arguments)
    try:
        draw(results.load(options.results, "speed")).savefig(options.picture)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
