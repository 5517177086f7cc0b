"""One [time, env] ring behind rollouts, replay and datasets."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.envs.spec import Obs
from trainer.envs.vector.base import Step
from trainer.experience.frames import FrameStacks
from trainer.experience.returns import lambda_returns, n_step_returns
from trainer.experience.sparse import SparseRows
from trainer.experience.storage import Layout, allocate

_SEGMENT_BYTES = 64 << 20
_FLAGS = ("terminated", "truncated", "skipped")


class Batch(NamedTuple):
    """Transitions, each [batch, ...]: arrays when sampled, tensors inside `update`."""

    obs: Obs
    action: Any
    reward: Any  # the discounted sum over n steps
    discount: Any  # γⁿ, and 0 after termination
    next_obs: Obs
    weight: Any  # the sampler's importance weights
    indices: Any  # time * n_envs + env


class Transitions(NamedTuple):
    """Consecutive rows of a dataset, each [row, ...]."""

    obs: Obs
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    skipped: np.ndarray  # no transition; such a row is terminated, and the one before has ended
    next_obs: Obs  # the next row's `obs`, unless the episode ends


class Rollout(NamedTuple):
    """The latest steps. `obs` and `action` are flattened to [time * env, ...]."""

    obs: Obs
    action: np.ndarray
    reward: np.ndarray  # [time, env], as are the flags
    terminated: np.ndarray
    truncated: np.ndarray
    skipped: np.ndarray  # not transitions: the environment was resetting
    edges: np.ndarray  # the flat rows whose next observation is not in `obs`
    edge_obs: Obs  # and those observations

    def returns(
        self, value: np.ndarray, value_of: Callable[[Obs], np.ndarray], gamma: float, lam: float
    ) -> np.ndarray:
        """Flat λ-returns, given the values of `obs` and a way to get those of `edge_obs`."""
        n_envs = self.reward.shape[1]
        next_value = np.zeros(self.reward.size, np.float32)
        next_value[:-n_envs] = value[n_envs:]
        next_value[self.edges] = value_of(self.edge_obs)
        flags = self.terminated, self.truncated
        return lambda_returns(
            self.reward, next_value.reshape(-1, n_envs), *flags, gamma, lam
        ).ravel()


class Experience:
    """Holds the last `steps` vector steps. Observations are stored once, raw, in their own dtype.

    Row t holds observation t and what followed it, so the next observation is in row t + 1, or
    among the sparse final observations where an episode ended.
    """

    def __init__(
        self,
        observations: Layout,
        action: tuple[tuple[int, ...], np.dtype],
        n_envs: int,
        steps: int,
        stacked: Sequence[str] = (),
        folder: Path | None = None,
    ) -> None:
        self.n_envs, self.steps = n_envs, steps
        self.time = 0  # vector steps added so far
        self.given = 0  # the first of them, which came from a dataset
        self.on_disk = folder is not None
        self.reward_scale, self.reward_limit = 1.0, math.inf  # applied when rewards are read
        self.any_skipped = False
        self._depth = max((observations[name][0][0] for name in stacked), default=1)
        self._rows = steps + self._depth  # the current observation, and an old stack's frames
        self._size = self._rows * n_envs  # a place in the ring is an index modulo this
        columns: Layout = {
            **{k: (shape[k in stacked :], dtype) for k, (shape, dtype) in observations.items()},
            "action": action,
            "reward": ((), np.dtype(np.float32)),
            **dict.fromkeys(_FLAGS, ((), np.dtype(bool))),
        }
        sized = {k: ((self._rows, n_envs, *shape), dtype) for k, (shape, dtype) in columns.items()}
        self._columns = allocate(sized, folder)
        self._flat = {
            k: a.reshape(self._rows * n_envs, *a.shape[2:]) for k, a in self._columns.items()
        }
        self.terminated, self.truncated = self._columns["terminated"], self._columns["truncated"]
        self._stacks = {
            k: FrameStacks(self._columns[k], observations[k][0][0], folder) for k in stacked
        }
        self._plain = [name for name in observations if name not in stacked]
        self._finals = SparseRows(observations, self._rows, n_envs, folder)
        self._has_flags = bytearray(self._rows)

    @property
    def start(self) -> int:
        """The index of the oldest transition. An index is `time * n_envs + env`."""
        return max(self.time - self.steps, 0) * self.n_envs

    @property
    def end(self) -> int:
        return self.time * self.n_envs

    @property
    def collected(self) -> int:
        """Environment steps so far, which a dataset's rows are not."""
        return (self.time - self.given) * self.n_envs

    def __len__(self) -> int:
        return self.end - self.start

    def begin(self, obs: Obs, envs: Sequence[int] = ()) -> None:
        """Set the current observation. `envs` leave the episodes they were in, as if truncated."""
        self._truncate(envs)
        self._write_obs(self.time % self._rows, obs, continues=False)

    def add(self, action: np.ndarray, step: Step) -> None:
        row, columns = self.time % self._rows, self._columns
        columns["action"][row] = action
        columns["reward"][row] = step.reward
        if self._has_flags[row]:
            self._has_flags[row] = False
            self._finals.clear_row(row)
            for name in _FLAGS:
                columns[name][row] = False
        if step.ended or step.skipped:
            self._has_flags[row] = True
            self.terminated[row], self.truncated[row] = step.terminated, step.truncated
            self._finals.put(
                [row * self.n_envs + env for env in step.ended], step.final_obs, step.ended
            )
            if skipped := list(step.skipped):
                self._truncate(skipped)
                self.any_skipped = columns["skipped"][row, skipped] = True
                self.terminated[row, skipped], columns["reward"][row, skipped] = True, 0
        self.time += 1
        self._write_obs(self.time % self._rows, step.obs)

    def fill(self, pieces: Iterable[Transitions], count: int) -> None:
        """Begin an empty ring with `count` rows. Each environment's column takes an equal stretch
        of them, whose last episode ends there as truncated.
        """
        steps, flat, first = -(-count // self.n_envs), self._flat, 0
        for piece in pieces:
            env, time = np.divmod(np.arange(first, first := first + len(piece.reward)), steps)
            places = time * self.n_envs + env
            truncated = piece.truncated | ((time == steps - 1) & ~piece.terminated)
            columns = piece._asdict() | piece.obs | {"truncated": truncated}
            for name in flat.keys() - self._stacks.keys():
                flat[name][places] = columns[name]
            for name, stacks in self._stacks.items():
                stacks.fill(places, piece.obs[name])
            ends = (piece.terminated | truncated) & ~piece.skipped
            self._finals.put_many(places[ends], {k: x[ends] for k, x in piece.next_obs.items()})
        env, time = np.divmod(np.arange(count, steps * self.n_envs), steps)
        self._columns["skipped"][time, env] = self.terminated[time, env] = True
        self._has_flags[:steps] = b"\1" * steps
        self.time = self.given = steps
        self.any_skipped = bool(self.flags("skipped").any())

    def set_aside(self, indices: np.ndarray) -> None:
        """Samplers pass these transitions over, and no return reaches them. `batch` reads them."""
        skipped, before = self._flat["skipped"], indices[indices >= self.n_envs] - self.n_envs
        self.any_skipped = skipped[indices] = True
        before = before[~np.any([self._flat[name][before] for name in _FLAGS], 0)]
        self._finals.put_many(before, self.next_obs(before))
        self._flat["truncated"][before] = True

    def flags(self, name: str) -> np.ndarray:
        """'terminated', 'truncated' or 'skipped' by index, in a ring that has not yet wrapped."""
        return self._flat[name][: self.end]

    def add_to_rewards(self, bonus: np.ndarray) -> None:
        """`bonus` is [time, env], for the latest steps."""
        self._columns["reward"][np.arange(self.time - len(bonus), self.time) % self._rows] += bonus

    def column(self, name: str, indices: np.ndarray) -> np.ndarray:
        """An observation leaf, 'action', 'reward' (unscaled) or a flag, at these indices."""
        return self._read(name, indices % self._size)

    def obs(self, indices: np.ndarray) -> Obs:
        return self._obs_at(indices % self._size)

    def next_obs(self, indices: np.ndarray) -> Obs:
        return self._obs_after(indices % self._size, (indices + self.n_envs) % self._size)

    def scaled(self, reward: np.ndarray) -> np.ndarray:
        limit = self.reward_limit
        return np.clip(reward * self.reward_scale, -limit, limit).astype(np.float32, copy=False)

    def latest(self, steps: int) -> Rollout:
        indices = np.arange(max(self.end - steps * self.n_envs, self.start), self.end)
        reward, *flags = (
            self.column(k, indices).reshape(-1, self.n_envs) for k in ("reward", *_FLAGS)
        )
        is_edge = flags[1].copy()
        is_edge[-1] = True
        edges = is_edge.ravel().nonzero()[0]
        data = self.obs(indices), self.column("action", indices), self.scaled(reward)
        return Rollout(*data, flags[0], flags[1], flags[2], edges, self.next_obs(indices[edges]))

    def batch(self, indices: np.ndarray, gamma: float, steps: int = 1, weight: Any = None) -> Batch:
        ring = self._columns["reward"], self.terminated, self.truncated
        reward, discount, ones, first, last, following = n_step_returns(
            indices, self.end, *ring, steps, gamma, self.reward_scale, self.reward_limit
        )
        obs, next_obs = self._obs_at(first), self._obs_after(last, following)
        weight = ones if weight is None else weight
        return Batch(obs, self._read("action", first), reward, discount, next_obs, weight, indices)

    @property
    def oldest_needed(self) -> int:
        """The earliest time whose row can still be read."""
        return max(self.time + 1 - self._rows, 0)

    def segments(self, since: int) -> Iterator[dict[str, Any]]:
        """The rows written or changed since a time, in pieces of bounded size."""
        row_bytes = sum(column[0].nbytes for column in self._columns.values())
        size = max(_SEGMENT_BYTES // row_bytes, 1)
        for first in range(max(since - 1, self.oldest_needed), self.time + 1, size):
            last = min(first + size - 1, self.time)
            places = self._places(first, last)
            yield {
                "first": first,
                "last": last,
                "columns": {name: flat[places] for name, flat in self._flat.items()},
                "sparse": [sparse.dump(places) for sparse in self._sparse()],
            }

    def load_segment(self, segment: dict[str, Any]) -> None:
        """Oldest first. The last one sets the time."""
        places = self._places(segment["first"], segment["last"])
        for name, values in segment["columns"].items():
            self._flat[name][places] = values
        for sparse, dumped in zip(self._sparse(), segment["sparse"], strict=True):
            sparse.load(places, dumped)
        np.frombuffer(self._has_flags, bool)[places // self.n_envs] = True
        self.any_skipped |= bool(segment["columns"]["skipped"].any())
        self.time = segment["last"]

    def _read(self, name: str, places: np.ndarray) -> np.ndarray:
        if name in self._stacks:
            return self._stacks[name].read(places)
        return self._flat[name].take(places, 0)

    def _obs_at(self, places: np.ndarray) -> Obs:
        return {name: self._read(name, places) for name in self._finals.pool}

    def _obs_after(self, places: np.ndarray, following: np.ndarray) -> Obs:
        self._finals.overlay(places, obs := self._obs_at(following))
        return obs

    def _sparse(self) -> list[SparseRows]:
        return [self._finals, *(stacks.whole for stacks in self._stacks.values())]

    def _places(self, first: int, last: int) -> np.ndarray:
        return np.arange(first * self.n_envs, (last + 1) * self.n_envs) % self._size

    def _write_obs(self, row: int, obs: Obs, continues: bool = True) -> None:
        for name in self._plain:
            self._columns[name][row] = obs[name]
        for name, stacks in self._stacks.items():
            stacks.write(row, obs[name], continues)

    def _truncate(self, envs: Sequence[int]) -> None:
        """End these environments' episodes at the current observation."""
        row = (self.time - 1) % self._rows
        envs = [
            e for e in envs if self.time and not (self.terminated[row, e] or self.truncated[row, e])
        ]
        if envs:
            self._has_flags[row] = self.truncated[row, envs] = True
            finals = self.obs(self.end + np.array(envs))
            self._finals.put([row * self.n_envs + env for env in envs], finals, range(len(envs)))
