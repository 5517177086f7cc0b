"""Check that advice fires on broken runs and mends them, and is silent on the shipped configs.

Each run's symptoms are saved when it ends, so the same command resumes. After a change to the
rules, it judges the saved symptoms again, and trains only where the advised lines have changed.
Delete the folder after a change to how runs train or to what is measured.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.advice.cases import BROKEN, Broken, shipped
from benchmarks.advice.histories import History, history_of
from benchmarks.results import table

_BROKEN_HEADER = ["broken run", "advice", "at step", "lines", "score", "mended", "target", "result"]
_SHIPPED_HEADER = ["shipped config", "steps", "seconds", "advice", "result"]


class Row(NamedTuple):
    cells: list[str]
    is_right: bool


def judge_broken(name: str, case: Broken, folder: Path, seed: int) -> Row:
    """It must get its advice first, and reach the target only with the advised lines."""
    config = f"{case.config}\ntrain_rl.seed = {seed}\n"
    broken = history_of(config, folder / f"{name}.json")
    score, target = _score(broken, case), f"{case.target:g}"
    if not (given := broken.advice()):
        return Row([f"`{name}`", "none", "–", "–", f"{score:.4g}", "–", target], is_right=False)
    step, advice = given[0]
    lines = advice.finding.lines
    mended = _score(history_of(config + "\n".join(lines), folder / f"{name}.mended.json"), case)
    names = ", ".join(one.name for _, one in given)
    shown = ", ".join(f"`{line}`" for line in lines)
    return Row(
        [f"`{name}`", names, f"{step:,}", shown, f"{score:.4g}", f"{mended:.4g}", target],
        is_right=advice.name == case.advice and score < case.target <= mended,
    )


def judge_shipped(name: str, config: str, folder: Path, seed: int) -> Row:
    history = history_of(f"{config}\ntrain_rl.seed = {seed}\n", folder / f"{name}.json")
    given = ", ".join(f"{advice.name} at {step:,}" for step, advice in history.advice())
    cost = [f"{history.symptoms[-1].steps:,}", f"{history.seconds:.0f}"]
    return Row([f"`{name}`", *cost, given or "none"], is_right=not given)


def _score(history: History, case: Broken) -> float:
    return history.symptoms[-1].metrics[case.metric]


def _cells(row: Row) -> list[str]:
    return [*row.cells, "right" if row.is_right else "WRONG"]


def main(arguments: list[str] | None = None) -> None:
    healthy = shipped()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="broken runs and shipped configs (default: all)")
    add("--output_dir", type=Path, default=Path("runs/advice"))
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    known = [*BROKEN, *healthy]
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no {', '.join(unknown)}. The choices are {', '.join(known)}.")

    folder = options.output_dir / f"seed={options.seed}"
    rows = {}
    for name in options.names or known:
        if name in BROKEN:
            rows[name] = judge_broken(name, BROKEN[name], folder, options.seed)
        else:
            rows[name] = judge_shipped(name, healthy[name], folder, options.seed)
        print(" | ".join(_cells(rows[name])), file=sys.stderr, flush=True)
    for header, group in ((_BROKEN_HEADER, BROKEN), (_SHIPPED_HEADER, healthy)):
        if lines := [_cells(row) for name, row in rows.items() if name in group]:
            print(table(header, lines), end="\n\n")
    if not all(row.is_right for row in rows.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
