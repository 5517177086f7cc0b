"""Whole updates of many kinds of network, compiled against eager torch: time and peak memory.

Each side runs in a process of its own, on one thread, and the two take turns.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time

import torch

from benchmarks import results
from benchmarks.idioms_workloads import IDIOMS
from benchmarks.memory import peak_megabytes
from benchmarks.processes import Child, Failed, reply, replying_to_errors, requests, versions
from benchmarks.results import OURS, Results, Row, digits
from trainer.accelerate.capture import Accelerator, Captured

EAGER = "eager"
_WARM_UP = 8  # calls, which include the recording, the compiling and the first checks
_FEWEST_CALLS = 3  # of a turn


def serve(name: str, side: str) -> None:
    """A side's process. Each request is a number of seconds, and its reply a turn's speed."""
    with replying_to_errors():
        torch.set_num_threads(1)
        torch.manual_seed(0)
        update = Captured(IDIOMS[name](), name, Accelerator(enabled=side == OURS))
        for _ in range(_WARM_UP):
            update()
        reply(None)
        for seconds in requests():
            times: list[float] = []
            while sum(times) < seconds or len(times) < _FEWEST_CALLS:
                start = time.process_time()
                update()
                times.append(time.process_time() - start)
            reply({"rate": 1 / statistics.median(times), "fallback": update.fallback})


def measure_one(name: str, seconds: float, repeats: int) -> Row:
    row: Row = {side: {"rates": []} for side in (OURS, EAGER)}
    with contextlib.ExitStack() as stack:
        children = {}
        for side in row:
            child = Child(sys.executable, "benchmarks.idioms", [name, "--serve", side])
            children[side] = stack.enter_context(child)
        for child in children.values():
            child.read()  # it has warmed up
        for _ in range(repeats):
            for side, child in children.items():
                turn = child.ask(seconds)
                row[side]["rates"].append(turn["rate"])
                row[side]["fallback"] = turn["fallback"]
        for side, child in children.items():
            row[side]["megabytes"] = peak_megabytes(child.pid)
    return row


def measure(names: list[str], options: argparse.Namespace, saved: Results) -> None:
    saved.note_versions(OURS, versions("torch", "llvmlite"))
    for name in names:
        if options.resume and results.rate(saved.rows.get(name, {}), OURS):
            continue
        try:
            saved.add(name, measure_one(name, options.seconds, options.repeats))
        except Failed as error:
            saved.add(name, {OURS: saved.explain(name, error)})
        print(" | ".join(_cells(name, saved.rows[name])), file=sys.stderr)


def time_ratio(row: Row) -> float:
    """Compiled time over eager time: the median over pairs of turns, which cancels drift."""
    pairs = zip(row[OURS]["rates"], row[EAGER]["rates"], strict=True)
    return statistics.median(eager / ours for ours, eager in pairs)


def _cells(name: str, row: Row) -> list[str]:
    cells = [name, *["–"] * 7]
    if results.rate(row, OURS):
        sides = row[OURS], row[EAGER]
        cells[1:3] = (digits(1e3 / statistics.median(side["rates"])) for side in sides)
        cells[3] = f"{time_ratio(row):.2f}"
        ours, eager = (side["megabytes"] for side in sides)
        if ours and eager:
            cells[4:7] = f"{ours:.0f}", f"{eager:.0f}", f"{ours / eager:.2f}"
        cells[7] = row[OURS]["fallback"] or "no"
    return cells


def report(rows: dict[str, Row]) -> str:
    header = ["idiom", "compiled ms", "eager ms", "time ratio"]
    header += ["compiled MB", "eager MB", "memory ratio", "fell back"]
    return results.table(header, (_cells(name, row) for name, row in rows.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(IDIOMS)}")
    results.add_options(parser, seconds=0.3)
    parser.add_argument("--resume", action="store_true", help="skip the idioms that --to holds")
    parser.add_argument("--serve", choices=(OURS, EAGER), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in IDIOMS]:
        parser.error(f"no such idiom: {', '.join(unknown)}. --help lists them")
    if options.serve:
        serve(options.names[0], options.serve)
        return
    names = options.names or list(IDIOMS)
    results.run(
        parser, options, "idioms", names, functools.partial(measure, names, options), report
    )


if __name__ == "__main__":
    main()
