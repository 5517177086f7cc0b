"""The arrays through which actions go in and results come out, in one block of memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.envs.spec import EnvSpec
from trainer.envs.vector.base import Episode, Step

_ALIGNMENT = 64


class Buffers:
    def __init__(self, spec: EnvSpec, n_envs: int, memory: Any = None) -> None:
        """With no `memory`, the block is private to this process."""
        self._memory: Any = (
            np.zeros(self.size(spec, n_envs), np.uint8) if memory is None else memory
        )
        arrays, offset = {}, 0
        for name, (shape, dtype) in _layout(spec).items():
            arrays[name] = np.ndarray((n_envs, *shape), dtype, self._memory, offset)
            offset += _aligned(arrays[name].nbytes)
        leaves = spec.observation_layout()
        self.obs = {name: arrays[f"obs/{name}"] for name in leaves}
        self.final_obs = {name: arrays[f"final/{name}"] for name in leaves}
        self.action, self.reward = arrays["action"], arrays["reward"]
        self.terminated, self.truncated = arrays["terminated"], arrays["truncated"]
        self.episode_reward, self.episode_length = (
            arrays["episode_reward"],
            arrays["episode_length"],
        )
        self.episode_number = arrays["episode_number"]  # kept here to outlive a worker
        self.busy = arrays["busy"]  # set while an environment runs, to name one that hangs or dies
        self.plain = Step(self.obs, self.reward, self.terminated, self.truncated, self.final_obs)

    @staticmethod
    def size(spec: EnvSpec, n_envs: int) -> int:
        sizes = (
            math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in _layout(spec).values()
        )
        return sum(_aligned(size * n_envs) for size in sizes)

    def clear(self) -> None:
        np.frombuffer(self._memory, np.uint8).fill(0)

    def copy_from(self, other: "Buffers") -> None:
        memoryview(self._memory)[:] = memoryview(other._memory)

    def step_with_ends(
        self, infos: dict[int, dict[str, float]], skipped: Sequence[int] = ()
    ) -> Step:
        """The step now in the arrays. An episode length of 0 means that only a wrapper ended it."""
        ended = (self.terminated | self.truncated).nonzero()[0].tolist()
        episodes = [
            Episode(env, self.episode_reward.item(env), length, infos.get(env, {}))
            for env in ended
            if (length := self.episode_length.item(env))
        ]
        return Step(*self.plain[:5], ended, episodes, skipped)


def _layout(spec: EnvSpec) -> dict[str, tuple[tuple[int, ...], Any]]:
    leaves = spec.observation_layout().items()
    return {
        **{f"{kind}/{name}": layout for kind in ("obs", "final") for name, layout in leaves},
        "action": spec.action_layout(),
        **dict.fromkeys(["reward", "episode_reward"], ((), np.float64)),
        **dict.fromkeys(["terminated", "truncated", "busy"], ((), bool)),
        **dict.fromkeys(["episode_length", "episode_number"], ((), np.int64)),
    }


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
