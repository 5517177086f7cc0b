"""The rows, on the shapes of TorchRL's own benchmarks, and the data that every side is given.

A side is a module with a function for each kind of case. That takes an exit stack and the case's
arguments, and returns the calls to time by name: its library's ways to do the job.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Ways = dict[str, Callable[[], Any]]

N_ENVS, ROLLOUT, FRAMES = 8, 128, 4
GAMMA, LAMBDA, TAU = 0.95, 0.95, 0.005
OBSERVATIONS, ACTIONS, HIDDEN = 8, 4, 64  # HIDDEN is the width of the trunk's output
DQN_SIZES, HEAD_SIZES = (128, 128, 128), (128, 128)
ACTOR_SIZES = (*DQN_SIZES, HIDDEN, *HEAD_SIZES)
CAPACITY, BATCH, FILL, EPISODE, SLICE, N_STEPS = 10_000, 256, 400, 123, 32, 3
ALPHA, BETA = 0.7, 0.5
OFF_POLICY = ("DQN", "DDPG", "TD3", "SAC", "REDQ", "TQC", "CQL", "IQL")
ON_POLICY = ("A2C", "PPO", "REINFORCE")

ITEM = {"vector": ((5,), np.dtype(np.float32)), "image": ((3, 32, 32), np.dtype(np.uint8))}
VECTOR, SCALAR = {"vector": ITEM["vector"]}, {"vector": ((1,), np.dtype(np.float32))}


class Case(NamedTuple):
    group: str
    kind: str
    arguments: dict[str, Any]


def _cases() -> Iterator[tuple[str, Case]]:
    either = (False, True)
    vectors = {
        f"{backend}, {data}": {"parallel": backend == "parallel", "pixels": data == "pixels"}
        for data, backend in itertools.product(("vectors", "pixels"), ("serial", "parallel"))
    }
    for (name, vector), wrapped in itertools.product(vectors.items(), either):
        yield name + ", wrappers" * wrapped, Case("step", "stepping", vector | {"wrapped": wrapped})
    for name, vector in vectors.items():
        yield name, Case("collect", "collection", vector)

    shapes = [(estimator, 300, 500) for estimator in ("TD(0)", "TD(1)", "TD(λ)", "GAE")]
    for estimator, envs, steps in [*shapes, ("GAE", 1, 512), ("GAE", 32, 512)]:
        arguments = {"estimator": estimator, "envs": envs, "steps": steps}
        yield f"{estimator}, {envs}×{steps}", Case("returns", "returns", arguments)
    yield f"{N_STEPS}-step, sampled", Case("returns", "n_step", {})

    for algorithm, backward in itertools.product(OFF_POLICY + ON_POLICY, either):
        name = f"{algorithm}, forward" + " and backward" * backward
        size = 1280 if algorithm in ON_POLICY or algorithm == "IQL" else 128
        yield name, Case("loss", "loss", {"name": algorithm, "size": size, "backward": backward})

    for storage in ("memory", "disk"):
        for sampler in ("uniform", "without replacement", "prioritised", "slices"):
            kinds = {"storage": storage, "sampler": sampler}
            yield f"sample, {storage}, {sampler}", Case("replay", "sample", kinds)
            if sampler != "slices":  # these keep nothing of their own, so fill as uniform does
                yield f"fill, {storage}, {sampler}", Case("replay", "fill", kinds)
        yield f"add singly, {storage}", Case("replay", "add_singly", {"storage": storage})
    for size in (10_000, 100_000, 1_000_000):
        yield f"extend then sample, {size:,}", Case("replay", "extend", {"capacity": size})
    for size in (1_000_000, 10_000_000):
        yield f"large prioritised draw, {size:,}", Case("replay", "large_draw", {"capacity": size})
    yield "update priorities", Case("replay", "reprioritise", {})

    for width in (128, 1024):
        yield f"3×{width}", Case("polyak", "polyak", {"width": width})


CASES = {f"{case.group}: {name}": case for name, case in _cases()}
GROUPS = list(dict.fromkeys(case.group for case in CASES.values()))


def floats(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-0.9, 0.9, shape).astype(np.float32)


def observations(layout: dict[str, Any], count: int) -> dict[str, np.ndarray]:
    return {name: np.ones((count, *shape), dtype) for name, (shape, dtype) in layout.items()}


def priorities(count: int) -> np.ndarray:
    return 1 + floats(count)


def trajectories(steps: int, envs: int) -> tuple[np.ndarray, ...]:
    """Rewards, values, next values and terminations, as [time, env]."""
    values, terminated = floats(steps + 1, envs, seed=1), floats(steps, envs, seed=2) < -0.72
    return floats(steps, envs), values[:-1], values[1:], terminated


def lambda_of(estimator: str) -> float:
    return {"TD(0)": 0.0, "TD(1)": 1.0}.get(estimator, LAMBDA)
