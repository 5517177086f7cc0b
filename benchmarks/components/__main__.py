"""Time each component beside TorchRL's, Stable-Baselines3's and Gymnasium's."""

import argparse
import contextlib
import sys
from typing import Any

from benchmarks import results
from benchmarks.components.cases import CASES, GROUPS
from benchmarks.processes import Child, Failed, Unavailable, add_interpreter_option
from benchmarks.results import NAMES, OURS, Results, Row, digits, fastest_peer, figure
from trainer.system.machine import usable_cores

PEERS = ("torchrl", "sb3", "gymnasium")


def microseconds(rate: float) -> str:
    return digits(1e6 / rate)


def _measure(options: argparse.Namespace, names: list[str], saved: Results) -> None:
    sides: dict[str, Child] = {}
    absent: Row = {}
    threads = 1 if options.cpu_time else usable_cores()
    settings = {"threads": threads, "cpu_time": options.cpu_time, "compile": options.compile}
    with contextlib.ExitStack() as stack:
        for side in (OURS, *options.peers):
            try:
                python = options.peers_python if side == "torchrl" else sys.executable
                child = stack.enter_context(Child(python, "benchmarks.components.serving", [side]))
                saved.note_versions(side, child.ask(["start", settings]))
                sides[side] = child
            except (Unavailable, Failed) as error:
                absent[side] = saved.explain(side, error)
        for name in names:
            saved.add(name, absent | (row := _race(name, sides, options, saved)))
            found = (f"{NAMES[k]} {figure(row, k, microseconds)}" for k in row)
            print(f"{name}: {', '.join(found)}", file=sys.stderr, flush=True)


def _race(name: str, sides: dict[str, Child], options: argparse.Namespace, saved: Results) -> Row:
    row: Row = {}

    def ask(side: str, method: str, **arguments: Any) -> Any:
        try:
            return sides[side].ask([method, arguments])
        except (Unavailable, Failed) as error:
            row[side] = saved.explain(f"{side} on '{name}'", error)

    for side in sides:
        if way := ask(side, "open", name=name, seconds=options.seconds):
            row[side] = {"rates": [], "variant": way}
    for side in [*row] * options.repeats:
        if (rates := row[side].get("rates")) is not None:
            rates.append(ask(side, "turn", seconds=options.seconds))
    for side in sides:
        ask(side, "close")
    return row


def report(rows: dict[str, Row]) -> str:
    lines, behind = [], []
    for name, row in rows.items():
        peer = fastest_peer(row)
        best = f"{NAMES[peer]} {row[peer]['variant']}" if peer else "–"
        figures = (figure(row, side, microseconds) for side in (OURS, *PEERS))
        lines.append([name, *figures, results.ratio_text(row, peer), best])
        if (results.ratio(row, peer) or 1) < 1:
            behind.append(name)
    header = ["component", *(NAMES[side] for side in (OURS, *PEERS)), "ratio", "fastest peer"]
    text = f"Microseconds a call:\n\n{results.table(header, lines)}"
    return text + f"\n\nBehind a peer: {'; '.join(behind)}." * bool(behind)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.components", description=__doc__)
    add = parser.add_argument
    add("chosen", nargs="*", help=f"groups ({' '.join(GROUPS)}) or starts of rows; default: all")
    results.add_options(parser, seconds=0.2, peers=PEERS)
    add("--compile", action="store_true", help="also try TorchRL's losses under torch.compile")
    add("--cpu-time", action="store_true", help="CPU time on one thread, for a busy machine")
    add_interpreter_option(parser, "peers", "TorchRL")
    options = parser.parse_args(arguments)
    for start in options.chosen:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"no row starts with '{start}'; the groups are {', '.join(GROUPS)}")
    names = [name for name in CASES if name.startswith(tuple(options.chosen or [""]))]
    title = "components" + " by CPU time" * options.cpu_time
    results.run(
        parser, options, title, names, lambda s: _measure(options, names, s), report, microseconds
    )


if __name__ == "__main__":
    main()
