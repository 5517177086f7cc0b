"""The Ray actor that runs one `Group` for `RayVecEnv`. It imports neither torch nor numba.

Everything crosses as bytes: Ray would hand arrays over read-only, and cannot pickle gin's errors.
"""

import pickle
import random
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from trainer.config.parcels import Parcel
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.buffers import Buffers
from trainer.envs.vector.group import EnvError, Group
from trainer.errors import ConfigError, RunError
from trainer.system.seeds import GLOBALS, derive_seed


class Rows:
    """One worker's rows of the buffers, on either side of the network."""

    def __init__(self, buffers: Buffers, indices: range) -> None:
        rows, b = slice(indices.start, indices.stop), buffers
        self.action = b.action[rows]
        self._usual = [a[rows] for a in (*b.obs.values(), b.reward, b.terminated, b.truncated)]
        self._ends = [a[rows] for a in (*b.final_obs.values(), b.episode_reward, b.episode_length)]

    def read(self, with_ends: bool) -> list[bytes]:
        return [array.tobytes() for array in self._usual + self._ends * with_ends]

    def write(self, parts: list[bytes]) -> None:
        for array, data in zip(self._usual + self._ends, parts, strict=False):
            _fill(array, data)


def _fill(array: np.ndarray, data: bytes) -> None:
    array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


class Worker:
    def step(self, action: bytes) -> bytes:
        return _reply(lambda: self._step(action))

    def handle(self, request: bytes) -> bytes:
        return _reply(lambda: self._handle(*pickle.loads(request)))

    def _step(self, action: bytes) -> Any:
        _fill(self._rows.action, action)
        infos = self._group.step()
        return self._rows.read(bool(infos)), infos

    def _handle(self, method: str, args: tuple[Any, ...]) -> Any:
        return (getattr(self, f"_{method}", None) or getattr(self._group, method))(*args)

    def _build(self, parcel: Parcel, indices: range) -> None:
        self._group, self._indices = Group(parcel.open()), indices
        self._group.build(indices)

    def _begin(self, seed: int, episodes: list[int]) -> Any:
        random.seed(own_seed := derive_seed(seed, GLOBALS, self._indices.start, sum(episodes)))
        np.random.seed(own_seed)
        return self._group.begin(seed, episodes)

    def _attach(self, description: dict[str, Any]) -> None:
        self._group.attach(buffers := Buffers(EnvSpec(description), self._indices.stop))
        self._rows = Rows(buffers, self._indices)

    def _read(self) -> list[bytes]:
        return self._rows.read(with_ends=False)


def _reply(work: Callable[[], Any]) -> bytes:
    try:
        return cloudpickle.dumps(work())
    except ConfigError as error:
        return pickle.dumps(ConfigError(error.message, error.setting))
    except RunError as error:
        return pickle.dumps(EnvError(error.message))
    except Exception:
        return pickle.dumps(EnvError(f"A worker failed:\n{traceback.format_exc()}"))
