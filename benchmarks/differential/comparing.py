"""Run a generated algorithm both ways, and compare all that it returns and keeps."""

import dataclasses
import itertools
import os
import random
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from benchmarks.differential.programs import CALLS, Program
from trainer.accelerate.capture import Accelerator
from trainer.algorithms.core.learner import Setup
from trainer.envs.spec import EnvSpec
from trainer.experience.ring import Batch

_SPEC = EnvSpec.of(spaces.Box(-9, 9, (3,)), spaces.Discrete(2))
_ROWS = 4
_NAMES = ("generated_eager", "generated_accelerated")


@dataclasses.dataclass
class Outcome:
    """How the accelerated algorithm did."""

    difference: str | None  # the first from eager torch
    fallback: str | None
    replays: int  # calls in which none of `update`'s own Python ran


def compare(program: Program, seed: int = 0) -> Outcome:
    """Both sides take turns on the same batches, and are compared after every call."""
    rng, difference = np.random.default_rng(seed), None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's, about the order of schedulers and hooks
            sides = [_built(program, name, seed) for name in _NAMES]
            for call in range(1, CALLS + 1):
                batch = _batch(rng)
                expected, found = (_called(side, batch, seed + call) for side in sides)
                if difference := next(_differences(found, expected, f"call {call}: "), None):
                    break
    finally:
        for name in _NAMES:
            sys.modules.pop(name, None)
        for name in [name for name in os.environ if name.startswith(_NAMES)]:
            del os.environ[name]
    captured = sides[1].captured[0]
    return Outcome(difference, captured.fallback, captured.replays)


def _built(program: Program, name: str, seed: int) -> Any:
    sys.modules[name] = module = types.ModuleType(name)
    exec(compile(program.source, "generated.py", "exec"), vars(module))
    torch.manual_seed(seed)
    return module.Generated(Setup(_SPEC, accelerator=Accelerator(enabled=name != _NAMES[0])))


def _batch(rng: np.random.Generator) -> Batch:
    obs, next_obs = (
        {_SPEC.observations[0].name: rng.standard_normal((_ROWS, 3), "f")} for _ in range(2)
    )
    ones, rows = np.ones(_ROWS, "f"), np.arange(_ROWS)
    return Batch(obs, rows % 2, rng.standard_normal(_ROWS, "f"), ones, next_obs, ones, rows)


def _called(algorithm: Any, batch: Batch, seed: int) -> dict[str, Any]:
    """All that can be seen of an algorithm after one more call."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        result = algorithm.learn_from(batch, algorithm.setup.clock)
    except Exception as error:  # Both must then raise alike.
        result = f"{type(error).__name__}: {error}"[:40]
    return {
        "result": result,
        "weights": algorithm.state_dict(),
        "gradients": [parameter.grad for parameter in algorithm.trained],
        "flags": [parameter.requires_grad for parameter in algorithm.trained],
        "Python state": algorithm.shown(),
        "next draws": [torch.rand(()), random.random(), np.random.rand()],
    }


def _differences(found: Any, expected: Any, path: str) -> Iterator[str]:
    if type(found) is not type(expected):
        yield f"{path} is {found!r}, not {expected!r}"
    elif isinstance(expected, dict):
        for key in dict.fromkeys([*expected, *found]):
            yield from _differences(found.get(key), expected.get(key), f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(itertools.zip_longest(found, expected)):
            yield from _differences(*pair, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor):
        yield from _differences(found.detach().numpy(), expected.detach().numpy(), path)
    elif isinstance(expected, float | np.ndarray | np.floating):
        if np.array_equal(found, expected):
            return
        scale = np.abs(expected).max(initial=1)
        is_close = np.shape(found) == np.shape(expected) and np.allclose(
            found, expected, rtol=0, atol=2e-4 * scale, equal_nan=True
        )
        if not is_close:
            yield f"{path} is {found!r}, not {expected!r}"
    elif found != expected:
        yield f"{path} is {found!r}, not {expected!r}"
