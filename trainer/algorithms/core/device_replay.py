"""Replay whose observations are on the GPU too, so that a batch need not be copied there."""

import contextlib
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.devices import to_device
from trainer.envs.spec import Obs
from trainer.experience.ring import Experience

_SHARE_OF_FREE_MEMORY = 0.5  # The rest is for updates.
_UPLOAD_BYTES = 64 << 20


def free_memory(device: str) -> int:
    """The bytes of a device's own that are free. One that shares the host's memory has none."""
    return torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else 0


class DeviceObservations:
    """A copy of a ring's observations on a device, from which it reads those of a batch.

    The ring stays whole on the host, for checkpoints. The few observations that it keeps apart,
    at the ends of episodes, still come from there.
    """

    def __init__(self, ring: Experience, device: str) -> None:
        self._ring = ring
        self._device = device
        self._columns = ring.observation_columns()
        self._copies: dict[str, Tensor] = {}
        for name, column in self._columns.items():
            dtype = to_device(column[:0], device).dtype
            self._copies[name] = torch.zeros(column.shape, dtype=dtype, device=device)
        self._copied_until = 0  # a time of the ring, whose row may since have been written again

    @classmethod
    def if_they_fit(cls, ring: Experience, device: str) -> Self | None:
        columns = ring.observation_columns().values()
        if any(column.dtype.kind == "u" and column.itemsize > 1 for column in columns):
            return None  # Torch cannot write these at an index.
        if sum(column.nbytes for column in columns) < _SHARE_OF_FREE_MEMORY * free_memory(device):
            with contextlib.suppress(torch.OutOfMemoryError):  # Another run has just taken it.
                return cls(ring, device)
        return None

    def read(self, first: np.ndarray, last: np.ndarray, following: np.ndarray) -> tuple[Obs, Obs]:
        """The observations at the places `first`, and those that came after `last`."""
        self._copy_new_rows()
        ring = self._ring
        obs, next_obs = self._gathered(first), self._gathered(following)
        if len(rows := np.flatnonzero(ring.is_kept_apart(first))):
            self._overwrite(obs, rows, ring.obs(first[rows]))
        if len(rows := np.flatnonzero(ring.is_kept_apart(following) | ring.has_final(last))):
            self._overwrite(next_obs, rows, ring.next_obs(last[rows]))
        return obs, next_obs

    def _gathered(self, places: np.ndarray) -> Obs:
        return {
            name: copy[to_device(self._ring.sources(name, places), self._device)]
            for name, copy in self._copies.items()
        }

    def _overwrite(self, obs: Obs, rows: np.ndarray, values: Obs) -> None:
        index = to_device(rows, self._device)
        for name, array in values.items():
            obs[name][index] = to_device(array, self._device)

    def _copy_new_rows(self) -> None:
        ring = self._ring
        indices = np.arange(
            max(self._copied_until, ring.oldest_needed) * ring.n_envs, ring.end + ring.n_envs
        )
        for name, column in self._columns.items():
            pieces = math.ceil(len(indices) * column[0].nbytes / _UPLOAD_BYTES)
            for places in np.array_split(indices % len(column), max(pieces, 1)):
                index = to_device(places, self._device)
                self._copies[name][index] = to_device(column[places], self._device)
        self._copied_until = ring.time
