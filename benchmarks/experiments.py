"""How much a sweep saves over runs one after another, and what a step of RayVecEnv costs."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import sealed_ray
from benchmarks.processes import ENTRY

_RUNS, _N_ENVS = 8, 8
_SECONDS = 3  # for each measurement of a step


def _timed(*commands: list[str]) -> tuple[float, float]:
    """Wall and CPU seconds. The second leaves out environment workers."""
    wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for command in commands:
        subprocess.run([*ENTRY, *command], check=True, capture_output=True)
    return time.perf_counter() - wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def _results(folder: Path) -> list[str]:
    logs = (map(json.loads, p.read_text().splitlines()) for p in folder.glob("*/metrics.jsonl"))
    return sorted(
        str([{k: v for k, v in row.items() if "timing/" not in k} for row in log]) for log in logs
    )


def sweep() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for backend in ("DummyVecEnv", "SubprocVecEnv"):
        flags = ["--config_file=ppo_cartpole.gin", "--num_threads=1", f"--vec_env_class={backend}"]
        with tempfile.TemporaryDirectory() as folder:
            _timed([*flags, f"--output_dir={folder}/warm", "--config=train_rl.total_steps = 1"])
            alone = _timed(
                *([*flags, f"--seed={n}", f"--output_dir={folder}/alone/{n}"] for n in range(_RUNS))
            )
            swept = _timed(["sweep", *flags, f"--seeds=0-{_RUNS - 1}", f"--output_dir={folder}/s"])
            same = _results(Path(folder, "alone")) == _results(Path(folder, "s"))
        print(
            f"{_RUNS} runs on {backend}: {alone[0]:.1f} s one after another, {swept[0]:.1f} s as a "
            f"sweep, which is {swept[0] / alone[0]:.0%} (CPU: {alone[1]:.1f} s and {swept[1]:.1f} "
            f"s). The results are {'equal' if same else 'DIFFERENT'}."
        )


class Idle(gym.Env):
    """It waits rather than computes, as if each worker had a core of its own."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size: int, pause: float) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (size,), np.uint8)
        self._obs, self._pause = np.zeros(size, np.uint8), pause

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._obs, {}

    def step(self, action: Any) -> Any:
        if self._pause:
            time.sleep(self._pause)
        return self._obs, 0.0, False, False, {}


def _step_seconds(backend: Any, size: int = 16, pause: float = 0.0, **options: Any) -> float:
    from trainer.envs.factory import EnvFactory

    factory = EnvFactory.resolve(None, Idle, {"size": size, "pause": pause})
    with backend(factory, _N_ENVS, **options) as envs:
        envs.reset(0)
        times, deadline = list[float](), time.perf_counter() + _SECONDS
        while len(times) < 2000 and time.perf_counter() < deadline:
            started = time.perf_counter()
            envs.step(np.zeros(_N_ENVS, np.int64))
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def ray() -> None:
    if not sealed_ray.is_sealed():
        if reason := sealed_ray.why_not_sealed():
            sys.exit(reason)
        sealed_ray.run_sealed("-m", "benchmarks.experiments", "ray", check=True)
        return
    from trainer import DummyVecEnv, RayVecEnv
    from trainer.envs.vector.ray_cluster import connected

    with sealed_ray.cluster() as nodes, connected(nodes.address, [str(Path(__file__).parent)]):
        for size, workers in ((16, 2), (16, 4), (4 * 84 * 84, 2)):
            overhead = _step_seconds(RayVecEnv, size, n_workers=workers)
            overhead -= _step_seconds(DummyVecEnv, size)
            even = overhead / (_N_ENVS * (1 - 1 / workers))
            ours = _step_seconds(RayVecEnv, size, 4 * even, n_workers=workers)
            gain = _step_seconds(DummyVecEnv, size, 4 * even) / ours
            print(
                f"{_N_ENVS} environments, {workers} workers, {size:,} bytes an observation: "
                f"{overhead * 1e3:.2f} ms a vector step. It pays from {even * 1e3:.2f} ms an "
                f"environment step, and at four times that is {gain:.2f} times DummyVecEnv's speed."
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sweep, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="default: all")
    chosen = parser.parse_args().part
    for part in [parts[chosen]] if chosen else parts.values():
        part()
