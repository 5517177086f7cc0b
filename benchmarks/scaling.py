"""How PPO on Acrobot scales with the number of environments, and with the rollout's length."""

import argparse
import contextlib
import io
import sys

from benchmarks import contenders, results
from benchmarks.processes import versions
from benchmarks.results import OURS, Results, Row, digits, figure, rate
from benchmarks.workloads import NATIVE_SUFFIX, WORKLOADS, Workload, ppo

_BASE = WORKLOADS["ppo_acrobot"]
_ENVS, _STEPS = _BASE.n_envs, _BASE.settings["n_steps"]
_SHAPES = [(_ENVS, _STEPS), (100, _STEPS), (320, _STEPS), (_ENVS, 256), (_ENVS, 1024)]
_SIZES = _BASE.settings["batch_size"], _BASE.settings["n_epochs"]
POINTS = {
    row: (workload, backend)
    for envs, steps in _SHAPES
    for workload in [ppo(_BASE.env, envs, steps, *_SIZES, native=True)]
    for row, backend in workload.rows(f"{envs}×{steps}").items()
}


def _rates(workload: Workload, backend: str, seconds: float, repeats: int) -> list[float]:
    readings: list[dict[str, float]] = []
    watch = contenders.Stopwatch(iter([seconds] * repeats), readings.append, warm_up=0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        contenders.train(workload, backend, callbacks=[lambda run: watch.read(run.env_steps)])
    return [reading["rate"] for reading in readings[1:]]


def _measure(options: argparse.Namespace, saved: Results) -> None:
    saved.note_versions(OURS, versions("torch", "llvmlite", "numba", "numpy", "gymnasium"))
    for name, (workload, backend) in POINTS.items():
        row = {OURS: {"rates": _rates(workload, backend, options.seconds, options.repeats)}}
        saved.add(name, row)
        print(f"{name}: {figure(row, OURS)}", file=sys.stderr, flush=True)


def report(rows: dict[str, Row]) -> str:
    """If time is linear in the rollout's length, the last column stays at 1."""
    lines = []
    for name in sorted(rows, key=lambda name: NATIVE_SUFFIX in name):
        workload, backend = POINTS[name]
        first = f"{_ENVS}×{_STEPS}" + NATIVE_SUFFIX * (NATIVE_SUFFIX in name)
        speed, base = rate(rows[name], OURS) or 0, rate(rows.get(first, {}), OURS)
        shape = [backend, str(workload.n_envs), str(workload.settings["n_steps"])]
        times = [figure(rows[name], OURS), digits(1000 * workload.chunk / speed)]
        lines.append([*shape, *times, f"{speed / base:.2f}×" if base else "–"])
    header = ["backend", "environments", "rollout", "steps/s", "ms a rollout, with its updates"]
    return results.table([*header, f"steps/s against {_ENVS}×{_STEPS}"], lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    results.add_options(parser, seconds=0.5)
    options = parser.parse_args(arguments)
    results.run(parser, options, "scaling", list(POINTS), lambda s: _measure(options, s), report)


if __name__ == "__main__":
    main()
