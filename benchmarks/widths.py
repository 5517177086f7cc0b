"""The return on HalfCheetah that TD7 and CrossQ reach in a minute of one core, by their width."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gin

from benchmarks.processes import ENTRY, ROOT, output_of
from benchmarks.results import table

SECONDS = 60
# For each config, its widths and the bindings that set one.
CONFIGS = {
    "td7_halfcheetah": (
        (32, 64, 128),
        ["TD7.hidden_sizes = [{0}, {0}]", "TD7.embedding_size = {0}"],
    ),
    "crossq_halfcheetah": ((64, 128, 256), ["CrossQ.critic_hidden_sizes = [{0}, {0}]"]),
}


@gin.configurable
class Minute:
    """A callback that ends a run once it has trained for `SECONDS` of the processor's time."""

    def on_start(self, run: object) -> None:
        self._started = time.process_time()

    def __call__(self, run: Any) -> None:
        if time.process_time() - self._started >= SECONDS:
            run.stop()


def train(config: str, bindings: list[str], seed: int) -> tuple[float, float]:
    """The steps taken in the minute, and the mean return of 10 episodes after it."""
    bindings = [
        "import benchmarks.widths",
        "train_rl.callbacks = [@Minute()]",
        "train_rl.steps_per_epoch = 500",
        "train_rl.eval_every = 0",
        *bindings,
    ]
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--output_dir={folder}", "--num_threads=1", "--vec_env_class=DummyVecEnv"]
        flags += [f"--config_file={config}.gin", f"--seed={seed}"]
        output_of([*ENTRY, *flags, *(f"--config={binding}" for binding in bindings)], cwd=ROOT)
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        score = output_of([*ENTRY, "evaluate", f"--output_dir={folder}", "--episodes=10"], cwd=ROOT)
    return last["env_steps"], json.loads(score)["mean_return"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widths", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="default: 0 and 1")
    seeds = parser.parse_args().seeds
    lines = []
    for config, (widths, bindings) in CONFIGS.items():
        for width in widths:
            sized = [binding.format(width) for binding in bindings]
            steps, returns = zip(*(train(config, sized, seed) for seed in seeds), strict=True)
            each = ", ".join(f"{value:,.0f}" for value in returns)
            lines.append([f"`{config}`", str(width), f"{statistics.mean(steps):,.0f}", each])
            print(" | ".join(lines[-1]), file=sys.stderr, flush=True)
    print(table(["config", "width", "steps", "return of each seed"], lines))


if __name__ == "__main__":
    main()
