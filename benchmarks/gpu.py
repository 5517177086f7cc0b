"""Run the CUDA tests, and time three workloads on the GPU beside eager torch and SB3.

Every part has a time limit, so that the whole takes under 8 minutes.
"""

import argparse
import contextlib
import json
import subprocess
import sys

from benchmarks import contenders
from benchmarks.processes import ROOT
from benchmarks.results import table
from benchmarks.workloads import DEFAULT, GPU_WORKLOADS

_SIDES = {"ours": "ours", "eager": "eager torch", "sb3": "SB3"}
_TEST_SECONDS, _RUN_SECONDS, _TIMED_SECONDS = 100, 40, 6


def _time_here(name: str, side: str, device: str) -> None:
    """Train until one turn has been timed, and print its steps a second."""
    workload = GPU_WORKLOADS[name]
    idle_steps = workload.settings.get("learning_starts", 0)
    watch = contenders.Stopwatch(
        iter(()), lambda x: print(json.dumps(x)), idle_steps, _TIMED_SECONDS
    )
    if side == "sb3":
        backend = "SubprocVecEnv" if workload.is_atari else "DummyVecEnv"
        with contextlib.suppress(contenders.Finished):
            contenders.train_sb3(workload, backend, watch, device=device)
    else:
        callbacks = [lambda run: watch.read(run.env_steps)]
        contenders.train(
            workload, DEFAULT, device=device, accelerate=side == "ours", callbacks=callbacks
        )


def _output_within(seconds: float, *arguments: str) -> tuple[str, bool]:
    """What `python -m arguments` prints, and whether it succeeded in time."""
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            return process.communicate(timeout=seconds)[0], process.returncode == 0
        except subprocess.TimeoutExpired:
            process.kill()  # Its workers end with it.
            return f"{process.communicate()[0]}\nIt did not end within {seconds:g} s.", False


def _rate(name: str, side: str, device: str, seconds: float) -> float | None:
    """Steps a second, or None after saying what went wrong. A fallback to eager torch is wrong."""
    output, is_done = _output_within(
        seconds, "benchmarks.gpu", f"--device={device}", "--only", name, side
    )
    readings = [line for line in output.splitlines() if line.startswith('{"')]
    if is_done and readings and "runs in eager torch" not in output:
        return json.loads(readings[-1])["rate"]
    print(f"{name}, {_SIDES[side]}, failed:\n{output[-3000:]}", flush=True)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="default: cuda")
    parser.add_argument("--limit", type=float, default=_RUN_SECONDS, help="the seconds for a run")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        _time_here(options.only[0], options.only[1], options.device)
        return

    import torch

    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the command itself, give --device=cpu")
    output, all_went_well = _output_within(
        _TEST_SECONDS, "pytest", "-q", "--tb=short", "tests/accelerate/test_cuda.py"
    )
    print(output[-6000:], flush=True)
    rows = []
    for name in GPU_WORKLOADS:
        own, *others = (_rate(name, side, options.device, options.limit) for side in _SIDES)
        all_went_well &= None not in (own, *others)
        rates = [f"{rate:,.0f}" if rate else "failed" for rate in (own, *others)]
        rows.append([name, *rates, *(f"{own / x:.1f}×" if own and x else "–" for x in others)])
    print(f"Steps a second on {options.device}, with torch {torch.__version__}:\n")
    print(table(["workload", *_SIDES.values(), "times eager", "times SB3"], rows))
    sys.exit(0 if all_went_well else 1)


if __name__ == "__main__":
    main()
