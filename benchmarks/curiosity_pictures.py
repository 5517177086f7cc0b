"""Draw the results of benchmarks/curiosity.py: learning curves, and where each agent went."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import trainer

Rows = dict[tuple[str, bool, str], list[Any]]  # runs, by kind of maze, TV and agent
Maps = dict[str, dict[str, Any]]  # a run, by its row's label and its title
_COLORS = {"plain PPO": "#666666", "episodic curiosity": "#0072b2", "ICM": "#e69f00"}
_COLORS |= {"RND": "#cc79a7"}


def draw(rows: Rows, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _curves(rows).savefig(folder / "curiosity_curves.png", dpi=100)
    shipped: Maps = {}
    generated: Maps = {}
    for (kind, tv, agent), runs in rows.items():
        if not runs[0]["maze"]:
            shipped.setdefault(_task(kind, tv), {})[agent] = runs[0]
        elif not tv and "layout_seed" in runs[0]["maze"]:
            generated[f"{agent}\n{kind}"] = {f"seed {r['maze']['layout_seed']}": r for r in runs}
    for name, maps in (("visits", shipped), ("other_mazes", generated)):
        if maps:
            _maps(maps).savefig(folder / f"curiosity_{name}.png", dpi=90)


def _task(kind: str, tv: bool) -> str:
    return kind + ", with the TV" * tv


def _curves(rows: Rows) -> Figure:
    panels = list(dict.fromkeys(key[:2] for key in rows))
    figure = Figure((10, 1.15 * len(panels) + 0.4), layout="constrained")
    grid = figure.subplots(-(-len(panels) // 2), 2, sharex=True, sharey=True, squeeze=False)
    lines = {}
    for (kind, tv, agent), runs in rows.items():
        axes = grid.flat[panels.index((kind, tv))]
        axes.set_title(_task(kind, tv))
        for run in runs:
            steps, success = np.transpose(run["curve"])
            (lines[agent],) = axes.plot(steps / 1e6, success, color=_COLORS[agent], alpha=0.85)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("million steps", fontsize="medium")
    figure.supylabel("training episodes that reach the goal", fontsize="medium")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
    return figure


def _maps(rows: Maps) -> Figure:
    columns = max(map(len, rows.values()))
    figure = Figure((2.1 * columns + 1.3, 2.35 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    colors, scale = colormaps["YlOrRd"].with_extremes(bad="white"), LogNorm(1, 1e5)
    for line, (label, runs) in zip(grid, rows.items(), strict=True):
        line[0].set_ylabel(label)
        for axes, (title, run) in zip(line, runs.items(), strict=False):
            layout = trainer.Maze(**run["maze"]).layout
            image = axes.imshow(np.ma.masked_equal(run["visits"], 0), cmap=colors, norm=scale)
            walls = np.array([[mark == "#" for mark in row] for row in layout.rows])
            axes.imshow(np.where(walls[..., None], (0.2, 0.23, 0.27, 1), 0))
            for mark, (row, column) in (("S", layout.start), ("G", layout.goal)):
                box = {"boxstyle": "circle,pad=0.1", "facecolor": "white"}
                axes.text(column, row, mark, ha="center", va="center", fontsize=8, bbox=box)
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"{title}: {run['success']:.0%}", fontsize="medium")
    figure.colorbar(image, ax=grid, label="visits in training", extend="max")
    return figure
