"""The limit of a workload: its bare environment steps, and its updates' matrix multiplies."""

import functools
import math
import time
import timeit
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import trainer
from benchmarks import contenders, processes
from benchmarks.workloads import NATIVE, WORKLOADS, Workload
from trainer.envs.factory import EnvFactory
from trainer.system.machine import usable_cores

_NATIVE_ENVS = 256  # enough to hide the Python call around the compiled step
_ATARI_FRAMES = 4


class FlopCounter(TorchDispatchMode):
    """Torch's counts for matrix multiplies and convolutions: two for each multiply-add."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if count := flop_registry.get(func.overloadpacket):
            self.total += count(*args, **kwargs or {}, out_val=result)
        return result


def update_flops(workload: Workload) -> float:
    """The mean of two eager updates, since TD3 trains its actor in every second one."""
    counts: list[int] = []

    class Counted(getattr(trainer, workload.algorithm)):  # type: ignore[misc]
        def update(self, *args: Any, **kwargs: Any) -> Any:
            with FlopCounter() as counter:
                metrics = super().update(*args, **kwargs)
            counts.append(counter.total)
            if len(counts) == 2:
                raise contenders.Finished
            return metrics

    backend = NATIVE if NATIVE in workload.backends else "DummyVecEnv"
    contenders.train(workload, backend, Counted, accelerate=False)
    return sum(counts) / 2


def best_flops_per_second() -> float:
    """Square float32 products on all cores, by torch's BLAS and by NumPy's."""
    best = 0.0
    for size in (512, 1024, 2048):
        a, b, out = torch.rand(3, size, size)
        for multiply in (
            lambda a=a, b=b, out=out: torch.mm(a, b, out=out),
            lambda a=a, b=b, out=out: np.matmul(a.numpy(), b.numpy(), out=out.numpy()),
        ):
            time.sleep(0.1)  # the other library's threads stop spinning
            seconds = min(timeit.repeat(multiply, number=1, repeat=8192 // size))
            best = max(best, 2 * size**3 / seconds)
    return best


def step_seconds(workload: Workload, backend: str) -> float:
    """One environment step on one core, under random actions and with no wrapper."""
    if backend == NATIVE and not workload.is_atari:
        factory = EnvFactory.resolve(workload.env, None if workload.is_registered else workload.env)
        with trainer.NativeVecEnv(factory, _NATIVE_ENVS) as envs:
            envs.reset(0)
            shape, dtype = envs.spec.action_layout()
            actions = np.random.default_rng(0).integers(2, size=(64, _NATIVE_ENVS, *shape))
            return _best_mean(envs.step, list(actions.astype(dtype))) / _NATIVE_ENVS
    env: Any = gym.make(f"ale_py:{workload.env}" if workload.is_atari else workload.env).unwrapped
    env.reset(seed=0)
    env.action_space.seed(0)

    def step(action: Any) -> None:
        if env.step(action)[2]:
            env.reset()

    def emulate(action: Any) -> None:  # no screen is read
        for _ in range(_ATARI_FRAMES):
            env.ale.act(int(action))

    samples = [env.action_space.sample() for _ in range(100 if workload.is_atari else 500)]
    return _best_mean(emulate if workload.is_atari else step, samples)


def _best_mean(step: Callable[[Any], Any], actions: list[Any]) -> float:
    return min(timeit.repeat(lambda: list(map(step, actions)), number=1, repeat=7)) / len(actions)


def limit(
    workload: Workload, step: float, flops: float, flops_per_second: float, cores: int
) -> dict[str, Any]:
    """`step` is in seconds on one core, and `flops` is for one update."""
    stepping = step / min(cores, workload.n_envs)
    multiplying = flops * workload.updates_per_step / flops_per_second
    return {
        "rates": [1 / (stepping + multiplying)],
        "environment_share": stepping / (stepping + multiplying),
        "step_seconds": step,
        "update_flops": flops,
        "flops_per_second": flops_per_second,
    }


def _serve() -> None:
    """The machine's speed drifts, so each answer uses the best rates of all requests so far."""
    speed, counted = 0.0, functools.cache(lambda name: update_flops(WORKLOADS[name]))
    steps: dict[str, float] = {}
    for name in processes.requests():
        with processes.replying_to_errors():
            workload, limits = WORKLOADS[name], {}
            speed = max(speed, best_flops_per_second())
            for row, backend in workload.rows(name).items():
                steps[row] = min(steps.get(row, math.inf), step_seconds(workload, backend))
                limits[row] = limit(workload, steps[row], counted(name), speed, usable_cores())
            processes.reply(limits)


if __name__ == "__main__":
    _serve()
