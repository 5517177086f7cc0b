"""Train each workload beside Stable-Baselines3, SBX, RLtools and rejax, and beside its limit."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import contenders, memory, results
from benchmarks.processes import Child, Failed, Unavailable, add_interpreter_option
from benchmarks.results import NAMES, OURS, Entry, Results, Row, digits, figure, ratio_text
from benchmarks.workloads import LIKE_FOR_LIKE_PEERS, NATIVE_SUFFIX, WORKLOADS
from trainer.system.machine import usable_cores

PEERS = (*LIKE_FOR_LIKE_PEERS, "rejax")
_NATIVE_PEERS = ("rejax", "sb3")
_TRIAL_TURNS = 2


class _Trainer(Child):
    """A contender that has warmed up, and waits for its turn."""

    def __init__(self, python: Path | str, contender: str, name: str, variant: str) -> None:
        super().__init__(python, "benchmarks.contenders", [contender, name, variant])
        self.variant = variant
        self.rates: list[float] = []
        try:
            self.first = self.read()
        except BaseException:
            self.close()
            raise

    def turn(self, seconds: float) -> float:
        return self.ask(seconds)["rate"]

    def entry(self) -> Entry:
        training = self.first["first_steps"] / statistics.median(self.rates)
        return {
            "rates": self.rates,
            "variant": self.variant,
            "startup_seconds": max(self.first["first_time"] - self.started - training, 0),
            "peak_megabytes": memory.peak_megabytes(self.pid),
        }


class _Race:
    """One workload. Every contender starts alone, and then they take turns."""

    def __init__(self, name: str, options: argparse.Namespace, saved: Results) -> None:
        self.name, self.options, self.saved = name, options, saved
        self.rows, self.stack = WORKLOADS[name].rows(name), contextlib.ExitStack()
        self.peers = {
            row: [peer for peer in WORKLOADS[name].peers(backend) if peer in options.peers]
            for row, backend in self.rows.items()
        }

    def run(self, remembered: Row) -> dict[str, Row]:
        """Ours has an entry under each row's name, and the peers have theirs."""
        entries: Row = {}
        trainers: dict[str, _Trainer] = {}
        needed = dict.fromkeys(peer for peers in self.peers.values() for peer in peers)
        with self.stack:
            for key in (*self.rows, *needed):
                variant = remembered.get(key, {}).get("variant")
                if key == "sbx" and "sb3" in trainers and not variant:
                    # It steps with SB3's backends, so their trial need not be repeated.
                    variant = trainers["sb3"].variant.partition("/")[0]
                try:
                    trainers[key] = self._start(key, variant)
                except (Unavailable, Failed) as error:
                    entries[key] = self.saved.explain(f"{key} on {self.name}", error)
            for _ in range(self.options.repeats):
                for key, trainer in list(trainers.items()):
                    try:
                        trainer.rates.append(trainer.turn(self.options.seconds))
                    except Failed as error:
                        entries[key] = self.saved.explain(f"{key} on {self.name}", error)
                        del trainers[key]
            entries |= {key: trainer.entry() for key, trainer in trainers.items()}
        return {
            row: {OURS: entries[row]} | {peer: entries[peer] for peer in peers}
            for row, peers in self.peers.items()
        }

    def _start(self, key: str, remembered: str | None) -> _Trainer:
        if key in self.rows:
            return self._launch(OURS, self.rows[key])
        workload = WORKLOADS[self.name]
        if reason := contenders.obstacle(key, workload):
            raise Unavailable(reason)
        if key == "rltools":
            _build(self.name, self.options)
        variants = contenders.variants(key, workload, usable_cores())
        candidates = [
            self._launch(key, variant)
            for variant in ([remembered] if remembered in variants else variants)
        ]
        trials = dict.fromkeys(candidates, 0.0)
        turns = 1 if workload.is_atari else _TRIAL_TURNS  # one rollout there takes seconds
        for candidate in candidates * turns * (len(candidates) > 1):
            trials[candidate] += candidate.turn(self.options.seconds / 4)
        best, *others = sorted(trials, key=lambda candidate: -trials[candidate])
        for other in others:
            other.close()
        return best

    def _launch(self, contender: str, variant: str) -> _Trainer:
        pythons = {
            "sbx": self.options.peers_python,
            "rltools": self.options.rltools_python,
            "rejax": self.options.rejax_python,
        }
        trainer = _Trainer(pythons.get(contender, sys.executable), contender, self.name, variant)
        self.saved.note_versions(contender, trainer.first["versions"])
        return self.stack.enter_context(trainer)


def _build(name: str, options: argparse.Namespace) -> None:
    _Trainer(options.rltools_python, "rltools", name, "build").close()


def _build_all(options: argparse.Namespace) -> None:
    for name in options.workloads:
        if not contenders.obstacle("rltools", WORKLOADS[name]):
            print(f"Compiling RLtools for {name}", flush=True)
            try:
                _build(name, options)
            except (Unavailable, Failed) as error:
                sys.exit(f"RLtools: {error}")


def _measure(options: argparse.Namespace, remembered: dict[str, Row], saved: Results) -> None:
    with contextlib.ExitStack() as stack:
        child = options.limits and stack.enter_context(Child(sys.executable, "benchmarks.limits"))

        def limits_of(name: str) -> Row:
            try:
                return child.ask(name) if child else {}
            except (Unavailable, Failed) as error:
                saved.explain(f"The limit of {name}", Failed(str(error)))
                return {}

        for name in options.workloads:
            before = limits_of(name)
            earlier = remembered.get(name + NATIVE_SUFFIX, {}) | remembered.get(name, {})
            rows = _Race(name, options, saved).run(earlier)
            limits = before and limits_of(name)
            for row, entries in rows.items():
                saved.add(row, entries | ({"limit": limits[row]} if row in limits else {}))
                found = (f"{NAMES[k]} {figure(entries, k)}" for k in entries)
                print(f"{row}: {', '.join(found)}", file=sys.stderr, flush=True)


def report(rows: dict[str, Row]) -> str:
    """The tables of like-for-like rows, of compiled ones, and of start-up and memory."""
    native = {name: row for name, row in rows.items() if name.endswith(NATIVE_SUFFIX)}
    like_for_like = {name: row for name, row in rows.items() if name not in native}
    parts = []
    if like_for_like:
        parts.append("Environment steps a second, like for like on Gymnasium's environments:")
        parts.append(_speed_table(like_for_like, LIKE_FOR_LIKE_PEERS))
    if native:
        parts.append("On compiled environments, with rejax on gymnax's and SB3 on Python's:")
        parts.append(_speed_table(native, _NATIVE_PEERS))
    everyone = (OURS, *PEERS)
    lines = [[name, *(_costs(row.get(k, {})) for k in everyone)] for name, row in rows.items()]
    parts.append("Start-up and peak memory:")
    parts.append(results.table(["workload", *(NAMES[k] for k in everyone)], lines))
    return "\n\n".join(parts)


def _speed_table(rows: dict[str, Row], peers: Sequence[str]) -> str:
    header = ["workload", NAMES[OURS]]
    for peer in peers:
        header += [NAMES[peer], "ratio"]
    lines = []
    for name, row in rows.items():
        line = [name, figure(row, OURS)]
        for peer in peers:
            line += [figure(row, peer), ratio_text(row, peer)]
        share = results.ratio(row, "limit")
        line += [figure(row, "limit"), f"{share:.0%}" if share else "–"]
        lines.append([*line, row.get("sb3", {}).get("variant", "–")])
    return results.table([*header, "limit", "of the limit", "SB3's best"], lines)


def _costs(entry: Entry) -> str:
    if "rates" not in entry:
        return "–"
    size = entry["peak_megabytes"]
    return f"{entry['startup_seconds']:.1f} s" + (f", {digits(size)} MB" if size else "")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    results.add_options(parser, seconds=2, peers=PEERS)
    add("--no-limits", dest="limits", action="store_false", help="do not measure the limits")
    add("--backends-from", type=Path, metavar="JSON", help="take each peer's best from this file")
    add("--build", action="store_true", help="only compile RLtools' configurations")
    add_interpreter_option(parser, "peers", "SBX")
    add_interpreter_option(parser, "rltools", "RLtools")
    add_interpreter_option(parser, "rejax", "rejax")
    options = parser.parse_args(arguments)
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; the choices are {', '.join(WORKLOADS)}")
    options.workloads = list(dict.fromkeys(options.workloads or WORKLOADS))
    try:
        earlier = options.backends_from and results.load(options.backends_from, "speed")["rows"]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.build:
        _build_all(options)
    else:
        names = [row for name in options.workloads for row in WORKLOADS[name].rows(name)]
        results.run(
            parser, options, "speed", names, lambda s: _measure(options, earlier or {}, s), report
        )


if __name__ == "__main__":
    main()
