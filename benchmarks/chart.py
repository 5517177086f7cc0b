"""Draw the results of benchmarks.speed as multiples of Stable-Baselines3's speed."""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks import results
from benchmarks.results import NAMES, OURS, Row, rate
from benchmarks.workloads import NATIVE_SUFFIX, WORKLOADS

_COLOURS = {OURS: "#1f6fd0", "rltools": "#e08a2e", "sbx": "#62a87c", "sb3": "#a8adb4"}
_TITLES = (
    "Like for like: all on Gymnasium's environments",
    "Ours on native environments, SB3 on Gymnasium's",
)
_GAP = 0.9  # between workloads, in bars
Bars = dict[str, dict[str, float]]


def panels(rows: dict[str, Row]) -> dict[str, Bars]:
    """By title, workload and contender. A row needs our figure and SB3's."""
    found: dict[str, Bars] = {title: {} for title in _TITLES}
    for name in WORKLOADS:
        for title, key in zip(_TITLES, (name, name + NATIVE_SUFFIX), strict=True):
            if (base := rate(row := rows.get(key, {}), "sb3")) and rate(row, OURS):
                shown = _COLOURS if key == name else (OURS, "sb3")
                found[title][name] = {k: r / base for k in shown if (r := rate(row, k))}
    return {title: bars for title, bars in found.items() if bars}


def draw(data: dict[str, Any]) -> Figure:
    if not (found := panels(data["rows"])):
        raise ValueError("no row has both our figure and SB3's")
    heights = [sum(len(row) + _GAP for row in bars.values()) for bars in found.values()]
    picture = Figure(figsize=(8, 1.6 + 0.135 * sum(heights)), dpi=150, layout="constrained")
    axes = picture.subplots(len(found), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for plot, (title, bars) in zip(axes, found.items(), strict=True):
        _draw_panel(plot, title, bars)
    cores, cpu = data["machine"]["cores"], data["machine"]["cpu"]
    label = f"Environment steps a second, as a multiple of Stable-Baselines3's ({cores}-core {cpu})"
    picture.supxlabel(label, fontsize=9, parse_math=False, wrap=True)
    drawn = {k for bars in found.values() for row in bars.values() for k in row}
    keys = [Patch(color=colour, label=NAMES[k]) for k, colour in _COLOURS.items() if k in drawn]
    picture.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return picture


def _draw_panel(plot: Any, title: str, bars: Bars) -> None:
    top, middles = 0.0, []
    for row in bars.values():
        for place, (contender, times) in enumerate(row.items()):
            bar = plot.barh(top + place, times, 0.9, color=_COLOURS[contender])
            if contender != "sb3":
                weight = "bold" if contender == OURS else "normal"
                plot.bar_label(bar, [f"{times:.1f}×"], padding=3, fontsize=8, fontweight=weight)
        middles.append(top + (len(row) - 1) / 2)
        top += len(row) + _GAP
    plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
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
