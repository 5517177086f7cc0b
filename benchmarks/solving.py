"""Time whole commands, start-up included, to a policy that reaches the task's target return."""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.processes import ENTRY, ROOT, output_of

EPISODES = 20


class Task(NamedTuple):
    env: str
    target: float
    every: int  # steps between evaluations, on both sides
    backend: str  # our fastest


TASKS = {
    "ppo_cartpole": Task("CartPole-v1", 475, 2048, "NativeVecEnv"),
    "ppo_acrobot": Task("Acrobot-v1", -90, 8192, "NativeVecEnv"),
    "ppo_pendulum": Task("Pendulum-v1", -200, 4096, "NativeVecEnv"),
    "ppo_lunarlander": Task("LunarLander-v3", 200, 16384, "SubprocVecEnv"),
    "fastest_halfcheetah": Task("HalfCheetah-v5", 6000, 2500, "SubprocVecEnv"),
}


def ours(name: str, seed: int, folder: str, *more: str) -> dict[str, Any]:
    task = TASKS[name]
    bindings = [
        f"train_rl.steps_per_epoch = {task.every}",
        "train_rl.eval_every = 1",
        f"train_rl.eval_episodes = {EPISODES}",
        f"train_rl.n_eval_envs = {EPISODES}",
        "train_rl.callbacks = [@EarlyStopping]",
        f"EarlyStopping.threshold = {task.target}",
        *more,
    ]
    flags = [f"--config_file={name}.gin", f"--seed={seed}", f"--vec_env_class={task.backend}"]
    output_of([*ENTRY, *flags, f"--output_dir={folder}", *(f"--config={b}" for b in bindings)])
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {
        "steps": rows[-1]["env_steps"],
        "reached": rows[-1]["eval/episode_return"] >= task.target,
        "eval_seconds": sum(row["timing/eval_time"] for row in rows),
    }


def sb3(name: str, seed: int, folder: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.solving_sb3", name, str(seed), folder]
    return json.loads(output_of(command, cwd=ROOT).splitlines()[-1])


def _seconds(side: Any, name: str, seed: int) -> float:
    """Without the evaluations. Infinite if the whole run did not reach the target."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        result = side(name, seed, folder)
        seconds = time.perf_counter() - started - result["eval_seconds"]
    ending = f"{seconds:.1f} s, {result['steps']:,} steps" + ", not reached" * (
        not result["reached"]
    )
    print(f"{name}, seed {seed}, {side.__name__}: {ending}", file=sys.stderr, flush=True)
    return seconds if result["reached"] else math.inf


def _spread(seconds: list[float]) -> str:
    if not seconds:
        return "–"
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"


def main() -> None:
    from benchmarks.results import table  # which SB3's process should not spend time importing

    parser = argparse.ArgumentParser(prog="python -m benchmarks.solving", description=__doc__)
    quick = [name for name in TASKS if name.startswith("ppo")]  # SB3's SAC takes about an hour
    parser.add_argument("configs", nargs="*", help=f"default: {' '.join(quick)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(9), help="default: 0 to 8")
    parser.add_argument("--peer-seeds", type=int, nargs="*", help="those of them that SB3 runs")
    options = parser.parse_args()
    if unknown := set(options.configs) - set(TASKS):
        parser.error(f"no task {', '.join(unknown)}; the choices are {', '.join(TASKS)}")

    with tempfile.TemporaryDirectory() as folder:  # each side first warms its caches, untimed
        sb3("ppo_cartpole", 0, folder)
    lines = []
    for name in options.configs or quick:
        with tempfile.TemporaryDirectory() as folder:
            ours(name, 0, folder, "train_rl.n_epochs = 1")
        own, peer = [], []
        for seed in options.seeds:
            own.append(_seconds(ours, name, seed))
            if options.peer_seeds is None or seed in options.peer_seeds:
                peer.append(_seconds(sb3, name, seed))
        ratio = f"{statistics.median(peer) / statistics.median(own):.1f}×" if peer else "–"
        lines.append([f"`{name}`", f"{TASKS[name].target:g}", _spread(own), _spread(peer), ratio])
    print(table(["config", "target", "our seconds", "SB3's", "ratio of the medians"], lines))


if __name__ == "__main__":
    main()
