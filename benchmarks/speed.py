"""Run the workloads beside Stable-Baselines3, and print the ratios."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.workloads import WORKLOADS

# Stable-Baselines3 is credited with the best of these; '/1' is one torch thread.
_SB3_BACKENDS = ("DummyVecEnv", "DummyVecEnv/1", "SubprocVecEnv", "SubprocVecEnv/1")


def measure(contender: str, workload: str, backend: str, seconds: float) -> float:
    command = [
        sys.executable,
        "-m",
        "benchmarks.contenders",
        contender,
        workload,
        backend,
        str(seconds),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{contender} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(name: str, seconds: float, repeats: int) -> dict[str, list[float]]:
    """The first round finds the peer's best backend. Later rounds alternate it with ours."""
    trials = {backend: measure("sb3", name, backend, seconds) for backend in _SB3_BACKENDS}
    best = max(trials, key=lambda backend: trials[backend])
    rates = {f"sb3 {best}": [trials[best]]}
    for repeat in range(repeats):
        if repeat:
            rates[f"sb3 {best}"].append(measure("sb3", name, best, seconds))
        for backend in WORKLOADS[name].backends:
            rates.setdefault(backend, []).append(measure("ours", name, backend, seconds))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=4, help="timed for each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--to", type=Path, help="a JSON file, written as results come in")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; the choices are {', '.join(WORKLOADS)}")

    results = {}
    print("| workload | backend | steps/s (range) | SB3 steps/s (range) | SB3's best | ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in arguments.workloads or WORKLOADS:
        results[name] = compare(name, arguments.seconds, arguments.repeats)
        (peer, theirs), *rows = results[name].items()
        for backend, rates in rows:
            ratio = statistics.median(rates) / statistics.median(theirs)
            cells = [name, backend, _summary(rates), _summary(theirs), peer[4:], f"{ratio:.1f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)
        if arguments.to:
            arguments.to.write_text(json.dumps(results, indent=1))


def _summary(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


if __name__ == "__main__":
    main()
