"""The arrays through which actions go in and results come out, in one block of memory."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from trainer.envs.spec import EnvSpec
from trainer.envs.vector.base import Episode, Step

LastInfos = dict[int, dict[str, float]]  # by environment, the numbers in an episode's last info
_ALIGNMENT = 64


class Buffers:
    """The [env, ...] arrays of one vector step. Without `memory`, no other process shares them."""

    def __init__(
        self,
        spec: EnvSpec,
        n_envs: int,
        info_keys: Sequence[str] = (),
        memory: mmap.mmap | np.ndarray | None = None,
    ) -> None:
        self.spec = spec
        size = self.size(spec, n_envs, info_keys)
        self._bytes = (
            np.zeros(size, np.uint8) if memory is None else np.frombuffer(memory, np.uint8)
        )
        arrays = {}
        offset = 0
        for name, (shape, dtype) in _layout(spec, info_keys).items():
            arrays[name] = np.ndarray((n_envs, *shape), dtype, self._bytes, offset)
            offset += _aligned(arrays[name].nbytes)

        self.arrays = arrays  # all of them, by name
        leaves = spec.observation_layout()
        self.action = arrays["action"]
        self.obs = {name: arrays[f"obs/{name}"] for name in leaves}
        self.reward = arrays["reward"]
        self.terminated = arrays["terminated"]
        self.truncated = arrays["truncated"]
        self.info = {key: arrays[f"info/{key}"] for key in info_keys}

        # These are written only where an episode ends.
        self.final_obs = {name: arrays[f"final/{name}"] for name in leaves}
        self.episode_reward = arrays["episode_reward"]
        self.episode_length = arrays["episode_length"]
        self.episode_info = {key: arrays[f"episode_info/{key}"] for key in info_keys}

        self.episode_number = arrays["episode_number"]  # kept here to outlive a worker
        self.busy = arrays["busy"]  # set while an environment runs, to name one that hangs or dies
        self.plain_step = self._step()  # the result of every step in which no episode ends

    @staticmethod
    def size(spec: EnvSpec, n_envs: int, info_keys: Sequence[str]) -> int:
        """The bytes of the block."""
        return sum(
            _aligned(n_envs * math.prod(shape) * np.dtype(dtype).itemsize)
            for shape, dtype in _layout(spec, info_keys).values()
        )

    def clear(self) -> None:
        self._bytes.fill(0)

    def copy_from(self, other: "Buffers") -> None:
        self._bytes[:] = other._bytes

    def step_with_ends(self, last_infos: LastInfos, skipped: Sequence[int] = ()) -> Step:
        """The step now in the arrays, with the episodes that it ended."""
        ended = (self.terminated | self.truncated).nonzero()[0].tolist()
        episodes = []
        for env in ended:
            length = self.episode_length.item(env)
            if length == 0:  # only a wrapper ended it, and the game underneath goes on
                continue
            reward = self.episode_reward.item(env)
            info_totals = {}
            for key, totals in self.episode_info.items():
                info_totals[key] = totals.item(env)
            episodes.append(Episode(env, reward, length, last_infos.get(env, {}), info_totals))
        return self._step(ended, episodes, skipped)

    def _step(
        self,
        ended: Sequence[int] = (),
        episodes: Sequence[Episode] = (),
        skipped: Sequence[int] = (),
    ) -> Step:
        return Step(
            self.obs,
            self.reward,
            self.terminated,
            self.truncated,
            self.final_obs,
            ended,
            episodes,
            skipped,
            self.info,
        )


def _layout(
    spec: EnvSpec, info_keys: Sequence[str]
) -> dict[str, tuple[tuple[int, ...], DTypeLike]]:
    """The shape and dtype of one environment's row of each array."""
    leaves = spec.observation_layout().items()
    return {
        **{f"obs/{name}": layout for name, layout in leaves},
        **{f"final/{name}": layout for name, layout in leaves},
        "action": spec.action_layout(),
        "reward": ((), np.float64),
        "episode_reward": ((), np.float64),
        "terminated": ((), bool),
        "truncated": ((), bool),
        "busy": ((), bool),
        "episode_length": ((), np.int64),
        "episode_number": ((), np.int64),
        **{f"info/{key}": ((), np.float32) for key in info_keys},
        **{f"episode_info/{key}": ((), np.float64) for key in info_keys},
    }


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
