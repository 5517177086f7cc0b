"""Environments compiled and in Python: the time of a step, and the time to start.

    python -m benchmarks.compiled_envs [NAME ...]

A name is an example's, a registered id, or 'module:Class'. Times are the processor's. A step is
the median over turns that the two backends take with random actions. A start is measured in a new
process, with an empty cache and with a full one, less the start of `DummyVecEnv`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import gymnasium as gym
import numpy as np

import trainer
from trainer.envs.factory import EnvFactory
from trainer.envs.vector.base import VecEnv

EXAMPLES = {
    "Battery": "examples.battery:Battery",
    "Inventory": "examples.inventory:Inventory",
    "CoinGrid": "examples.coin_grid:CoinGrid",
}
TASKS = (
    *("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    "FrozenLake-v1",
)
N_ENVS = 256
_STARTS = 3
_WARM_UP = 3000  # vector steps, after which checks against Python are as rare as they get
_TURNS, _COMPILED_STEPS, _PYTHON_STEPS = 7, 1024, 24


def factory_of(name: str) -> EnvFactory:
    source = EXAMPLES.get(name, name)
    return EnvFactory.resolve(None, source) if ":" in source else EnvFactory.resolve(source)


class Player:
    """Steps a backend with random actions, which obey its masks, and times only the steps."""

    def __init__(self, envs: VecEnv) -> None:
        self._envs = envs
        self._obs = envs.reset(0)
        self._rng = np.random.default_rng(0)

    def _actions(self) -> np.ndarray:
        spec, count = self._envs.spec, self._envs.n_envs
        if spec.is_discrete:
            scores = self._rng.random((count, spec.choices[0])) + self._obs.get("action_mask", 0)
            return scores.argmax(1)
        space: Any = spec.action_space
        if isinstance(space, gym.spaces.MultiDiscrete):
            return self._rng.integers(space.nvec, size=(count, *space.shape)).astype(np.float32)
        return self._rng.uniform(space.low, space.high, (count, *space.shape)).astype(np.float32)

    def seconds_per_step(self, steps: int) -> float:
        seconds = 0.0
        for _ in range(steps):
            actions = self._actions()
            start = time.process_time()
            self._obs = self._envs.step(actions).obs
            seconds += time.process_time() - start
        return seconds / steps / self._envs.n_envs


def step_times(name: str) -> tuple[float, float, float]:
    """The seconds of a step in Python and compiled, and their ratio."""
    factory = factory_of(name)
    with (
        trainer.DummyVecEnv(factory, N_ENVS) as one,
        trainer.NativeVecEnv(factory, N_ENVS) as other,
    ):
        python, compiled = Player(one), Player(other)
        compiled.seconds_per_step(_WARM_UP)
        turns = [
            (python.seconds_per_step(_PYTHON_STEPS), compiled.seconds_per_step(_COMPILED_STEPS))
            for _ in range(_TURNS)
        ]
    slow, fast = (statistics.median(times) for times in zip(*turns, strict=True))
    return slow, fast, statistics.median(a / b for a, b in turns)


def _print_start_time(name: str, backend: str) -> None:
    """From the factory to the end of 200 steps of 8 environments, with the first checks."""
    factory, make = factory_of(name), getattr(trainer, backend)
    start = time.process_time()
    with make(factory, 8) as envs:
        Player(envs).seconds_per_step(200 if backend == "NativeVecEnv" else 1)
        print(time.process_time() - start)


def start_times(name: str, bytecode: str) -> tuple[float, float, float]:
    """The seconds to start in Python, compiled for the first time, and from the cache."""

    def seconds(backend: str) -> float:
        command = [sys.executable, "-m", "benchmarks.compiled_envs", "--start", name, backend]
        return float(subprocess.check_output(command, env=env))

    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONPYCACHEPREFIX": bytecode}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        plain = statistics.median(seconds("DummyVecEnv") for _ in range(_STARTS))
        first = seconds("NativeVecEnv")
        return plain, first, statistics.median(seconds("NativeVecEnv") for _ in range(_STARTS))


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--start"]:
        _print_start_time(*arguments[1:])
        return
    print("| environment | Python µs | compiled µs | ratio | first start s | cached start s |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as bytecode:
        for name in arguments or [*EXAMPLES, *TASKS]:
            slow, fast, ratio = step_times(name)
            plain, first, cached = start_times(name, bytecode)
            steps = f"{slow * 1e6:.1f} | {fast * 1e6:.3f} | {ratio:.0f}"
            print(f"| {name} | {steps} | {first - plain:.1f} | {cached - plain:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
