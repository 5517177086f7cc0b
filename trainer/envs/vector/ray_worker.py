"""The Ray actor that runs one `Group` for `RayVecEnv`. It imports neither torch nor numba.

Everything crosses as bytes: Ray would hand arrays over read-only, and cannot pickle gin's errors.
"""

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from trainer.config.parcels import Parcel
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.buffers import Buffers, LastInfos
from trainer.envs.vector.group import Group
from trainer.envs.vector.remote import GroupHost, portable_error


class Rows:
    """One worker's rows of the buffers, on either side of the network."""

    def __init__(self, buffers: Buffers, indices: range) -> None:
        rows = slice(indices.start, indices.stop)
        at_every_step = [
            *buffers.obs.values(),
            *buffers.info.values(),
            buffers.reward,
            buffers.terminated,
            buffers.truncated,
        ]
        at_ends = [
            *buffers.final_obs.values(),
            *buffers.episode_info.values(),
            buffers.episode_reward,
            buffers.episode_length,
        ]
        self.action = buffers.action[rows]
        self._usual = [array[rows] for array in at_every_step]
        self._all = [array[rows] for array in at_every_step + at_ends]

    def read(self, with_ends: bool) -> list[bytes]:
        return [array.tobytes() for array in (self._all if with_ends else self._usual)]

    def write(self, parts: list[bytes]) -> None:
        for array, data in zip(self._all, parts, strict=False):
            _fill(array, data)


class Worker:
    """The actor. A request is a pickled task with its arguments, and a reply may be an error."""

    def __init__(self, parcel: Parcel) -> None:
        self._host = GroupHost(parcel)

    def handle(self, request: bytes) -> bytes:
        try:
            return cloudpickle.dumps(self._host.perform(*pickle.loads(request)))
        except Exception as error:
            return pickle.dumps(portable_error(error))


def attach(group: Group, description: dict[str, Any], info_keys: Sequence[str]) -> None:
    """The task that gives a group buffers of its own."""
    group.attach(Buffers(EnvSpec(description), group.indices.stop, info_keys))


def step(group: Group, action: bytes) -> tuple[list[bytes], LastInfos]:
    """The task that steps a group, and returns its rows."""
    rows = _rows(group.buffers, group.indices)
    _fill(rows.action, action)
    last_infos = group.step()
    return rows.read(with_ends=bool(last_infos)), last_infos


def read(group: Group) -> list[bytes]:
    """The task that returns a group's rows as they are."""
    return _rows(group.buffers, group.indices).read(with_ends=False)


_rows = functools.lru_cache(maxsize=1)(Rows)


def _fill(array: np.ndarray, data: bytes) -> None:
    array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
