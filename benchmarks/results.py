"""The JSON file that the timing benchmarks share: saving, merging, and comparing two.

A row maps each contender to an entry: `rates` (higher is faster) and `run` (when), with whatever
else was measured, or only a `note` that says why there is no figure.
"""

import argparse
import datetime
import json
import math
import platform
import re
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.processes import ROOT, Failed, Unavailable
from trainer.system.machine import usable_cores, usable_memory

FORMAT = 1
OURS = "ours"
NAMES = {
    OURS: "rl-trainer",
    "sb3": "SB3",
    "sbx": "SBX",
    "rltools": "RLtools",
    "rejax": "rejax",
    "torchrl": "TorchRL",
    "gymnasium": "Gymnasium",
}
Entry = dict[str, Any]
Row = dict[str, Entry]


class Results:
    """Starts from the file at `path` if there is one, and rewrites it after every `add`."""

    def __init__(self, benchmark: str, path: Path | None = None) -> None:
        self.path, self.has_failures = path, False
        self.run = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        empty = {"format": FORMAT, "benchmark": benchmark, "machine": machine()}
        self.data: Any = empty | {"runs": {}, "rows": {}}
        if path and path.exists():
            self.data = load(path, benchmark)
        self.rows: dict[str, Row] = self.data["rows"]

    def begin(self) -> None:
        """Before measuring: refuse a file that the results could not go into."""
        if self.data["machine"] != machine():
            raise ValueError(f"{self.path} is from another machine. Use it with --compare")
        self.data["runs"][self.run] = {"commit": _commit(), "versions": {}}
        self._save()

    def note_versions(self, contender: str, versions: dict[str, str]) -> None:
        self.data["runs"][self.run]["versions"][contender] = versions

    def add(self, name: str, entries: Row) -> None:
        """Replaces these contenders' entries, but never a figure with the lack of one."""
        row = self.rows.setdefault(name, {})
        for contender, entry in entries.items():
            if "rates" in entry or "rates" not in row.get(contender, {}):
                row[contender] = entry | {"run": self.run}
        self._save()

    def explain(self, where: str, error: Unavailable | Failed) -> Entry:
        if isinstance(error, Unavailable):
            return {"note": str(error)}
        self.has_failures = True
        print(f"{where} failed:\n{error}", file=sys.stderr)
        return {"note": f"failed: {str(error).splitlines()[-1]}"}

    def _save(self) -> None:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = self.path.with_name(f".{self.path.name}.part")
            unfinished.write_text(json.dumps(self.data, indent=1) + "\n", "utf-8")
            unfinished.replace(self.path)


def load(path: Path, benchmark: str) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(data, dict) or not {"benchmark", "machine", "runs", "rows"} <= data.keys():
        raise ValueError(f"{path} holds no benchmark results")
    if data.get("format") != FORMAT:
        raise ValueError(f"{path} has format {data.get('format')}, and this reads format {FORMAT}")
    if data["benchmark"] != benchmark:
        raise ValueError(f"{path} holds the results of '{data['benchmark']}', not '{benchmark}'")
    return data


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": usable_cores(),
        "memory_gb": round((usable_memory() or 0) / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def rate(row: Row, contender: str) -> float | None:
    rates = row.get(contender, {}).get("rates")
    return statistics.median(rates) if rates else None


def spread(entry: Entry) -> float:
    """Half the range, as a share of the median."""
    return (max(entry["rates"]) - min(entry["rates"])) / 2 / statistics.median(entry["rates"])


def ratio(row: Row, peer: str | None) -> float | None:
    """How many times as fast as `peer` we are."""
    ours, theirs = rate(row, OURS), rate(row, peer or "")
    return ours / theirs if ours and theirs else None


def fastest_peer(row: Row) -> str | None:
    peers = [name for name in NAMES if name != OURS and rate(row, name)]
    return max(peers, key=lambda name: rate(row, name) or 0, default=None)


def digits(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(2 - math.floor(math.log10(abs(rounded) or 1)), 0)}f}"


def figure(row: Row, contender: str, show: Callable[[float], str] = digits) -> str:
    median = rate(row, contender)
    if median is None:
        return "–"
    has_spread = len(row[contender]["rates"]) > 1
    return show(median) + f" ±{spread(row[contender]):.0%}" * has_spread


def ratio_text(row: Row, peer: str | None) -> str:
    """A star marks figures from different runs, between which the machine may have drifted."""
    if peer is None or (times := ratio(row, peer)) is None:
        return "–"
    return f"{digits(times)}×" + "*" * (row[OURS]["run"] != row[peer]["run"])


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    return text + "\n\n\\* The two figures are from different runs." * ("×*" in text)


def notes(rows: dict[str, Row]) -> str:
    """Each reason for a missing figure, once."""
    found: dict[str, list[str]] = {}
    for name, row in rows.items():
        for contender, entry in row.items():
            if "note" in entry:
                found.setdefault(f"{NAMES[contender]}: {entry['note']}", []).append(name)
    return "\n".join(
        f"- {note} ({', '.join(names) if len(names) < 5 else f'{len(names)} rows'})."
        for note, names in found.items()
    )


def comparison(rows: dict[str, Row], baseline: dict[str, Any], show: Callable[[float], str]) -> str:
    """Our change in speed, and in the ratio to a peer, which cancels the machine's drift."""
    lines = []
    for name, row in rows.items():
        old = baseline["rows"].get(name, {})
        now, before = rate(row, OURS), rate(old, OURS)
        change = against = "–"
        if now and before:
            ranges = row[OURS]["rates"], old[OURS]["rates"]
            overlap = max(map(min, ranges)) <= min(map(max, ranges))
            change = f"{now / before - 1:+.0%}" + " (ranges overlap)" * overlap
        peer = fastest_peer({k: entry for k, entry in row.items() if rate(old, k)})
        if peer and now and before:
            against = f"{ratio_text(old, peer)} to {ratio_text(row, peer)} {NAMES[peer]}"
        lines.append([name, figure(old, OURS, show), figure(row, OURS, show), change, against])
    text = table(["row", "baseline", "now", "change in speed", "ratio to the fastest peer"], lines)
    return text + "\n\nThe baseline is from another machine." * (baseline["machine"] != machine())


def _positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise ValueError
        return kind(text)

    return positive_number


def add_options(parser: argparse.ArgumentParser, seconds: float, peers: Sequence[str] = ()) -> None:
    add = parser.add_argument
    add("--seconds", type=_positive(float), default=seconds, help=f"of a turn (default: {seconds})")
    add("--repeats", type=_positive(int), default=3, help="turns of each contender (default: 3)")
    add("--to", type=Path, metavar="JSON", help="save results as they come, merged into this file")
    add("--compare", type=Path, metavar="JSON", help="show the change from these saved results")
    add("--show", action="store_true", help="measure nothing, and report what --to holds")
    if peers:
        add("--peers", nargs="*", choices=peers, default=peers, help="default: all; empty for none")


def run(
    parser: argparse.ArgumentParser,
    options: argparse.Namespace,
    benchmark: str,
    names: Sequence[str],
    measure: Callable[[Results], None],
    report: Callable[[dict[str, Row]], str],
    show: Callable[[float], str] = digits,
) -> None:
    """Check the files, measure, and print the report on the rows in `names`."""
    try:
        if options.show and not (options.to and options.to.exists()):
            raise ValueError("--show needs --to with a file of results")
        baseline = options.compare and load(options.compare, benchmark)
        results = Results(benchmark, options.to)
        if not options.show:
            results.begin()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not options.show:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too cleans up
        try:
            measure(results)
        except KeyboardInterrupt:
            print("Interrupted. These rows were finished.", file=sys.stderr)
            results.has_failures = True
    rows = {name: results.rows[name] for name in names if name in results.rows}
    parts = [report(rows), notes(rows), comparison(rows, baseline, show) if baseline else ""]
    print("\n\n".join(filter(None, parts)))
    if results.has_failures:
        sys.exit(1)
