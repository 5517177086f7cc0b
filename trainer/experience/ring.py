"""One [time, env] ring behind rollouts, replay and datasets."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trainer.envs.spec import Obs
from trainer.envs.vector.base import Step
from trainer.errors import ConfigError
from trainer.experience.batches import NO_EXTRAS, NO_INFO, Batch, Rollout, Steps, Transitions
from trainer.experience.frames import FrameStacks
from trainer.experience.returns import n_step_returns
from trainer.experience.sparse import SparseRows
from trainer.experience.storage import Layout, allocate

_SEGMENT_BYTES = 64 << 20
_FLAGS = ("terminated", "truncated", "skipped")
_FLOAT = np.dtype(np.float32)


def with_extras(step: Step, extras: Mapping[str, np.ndarray]) -> Step:
    """The step with a policy's extra values, which travel to the ring beside its `info`."""
    return step._replace(info=step.info | {extra_key(name): x for name, x in extras.items()})


def extra_key(name: str) -> str:
    """The key under which a policy's extra value travels in a step's `info`."""
    return f"extra {name}"


class ObservationCopy(Protocol):
    """A ring's observations, kept somewhere else too."""

    def read(self, first: np.ndarray, last: np.ndarray, following: np.ndarray) -> tuple[Obs, Obs]:
        """The observations at the places `first`, and those that came after `last`."""


class Experience:
    """The ring of a run's latest steps, which `learn` reads through `latest` or a sampler.

    Observations are stored once, raw, in their own dtype. Row t holds observation t and what
    followed it, so the next observation is in row t + 1, or among the sparse final observations
    where an episode ended.

    Args:
        observations: The shape and dtype of each leaf.
        action: The shape and dtype of an action.
        n_envs: The environments in a vector step.
        steps: The vector steps that it holds.
        stacked: The leaves that are stacks of frames, of which it stores one a step.
        folder: A folder on the disk that it is mapped to. None keeps it in memory.
        info_keys: The numbers that it takes from each step's `info`.
        extras: The shape of each value that the policy stores, by name.
    """

    def __init__(
        self,
        observations: Layout,
        action: tuple[tuple[int, ...], np.dtype],
        n_envs: int,
        steps: int,
        stacked: Sequence[str] = (),
        folder: Path | None = None,
        info_keys: Sequence[str] = (),
        extras: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.n_envs = n_envs
        self.steps = steps
        self.time = 0  # vector steps added so far
        self.given = 0  # the first of them, which came from a dataset
        self.on_disk = folder is not None
        self.reward_scale = 1.0  # applied when rewards are read, as is the limit
        self.reward_limit = math.inf
        self.any_skipped = False
        self.on_device: ObservationCopy | None = None  # from which batches then take theirs
        depth = max((observations[name][0][0] for name in stacked), default=1)
        self._rows = steps + depth  # with the current observation, and an old stack's frames
        self._size = self._rows * n_envs  # a place in the ring is an index modulo this

        layout: Layout = {}
        for name, (shape, dtype) in observations.items():
            layout[name] = (shape[1:] if name in stacked else shape), dtype
        layout["action"] = action
        layout["reward"] = (), _FLOAT
        layout |= dict.fromkeys(_FLAGS, ((), np.dtype(bool)))
        # Each key of a step's `info` has a column, and the extras come in it too.
        extras = extras or {}
        shapes = dict.fromkeys(info_keys, ()) | {extra_key(k): shape for k, shape in extras.items()}
        self._from_info = {key: f"info/{key}" for key in shapes}
        self._info_columns = {key: self._from_info[key] for key in info_keys}
        self._extra_columns = {name: self._from_info[extra_key(name)] for name in extras}
        for key, shape in shapes.items():
            layout[self._from_info[key]] = tuple(shape), _FLOAT

        sized = {k: ((self._rows, n_envs, *shape), dtype) for k, (shape, dtype) in layout.items()}
        self._columns = allocate(sized, folder)
        self._flat = {k: x.reshape(self._size, *x.shape[2:]) for k, x in self._columns.items()}
        self._terminated = self._columns["terminated"]
        self._truncated = self._columns["truncated"]
        self._stacks = {
            k: FrameStacks(self._columns[k], observations[k][0][0], folder) for k in stacked
        }
        self._plain = [name for name in observations if name not in stacked]
        self._finals = SparseRows(observations, self._rows, n_envs, folder)
        self._has_flags = bytearray(self._rows)
        self._add_expected: Callable[[], object] | None = None

    @property
    def start(self) -> int:
        """The index of the oldest transition. An index is `time * n_envs + env`."""
        return max(self.time - self.steps, 0) * self.n_envs

    @property
    def end(self) -> int:
        """The index after that of the newest transition."""
        return self.time * self.n_envs

    @property
    def collected(self) -> int:
        """Environment steps so far, which a dataset's rows are not."""
        return (self.time - self.given) * self.n_envs

    @property
    def terminated(self) -> np.ndarray:
        """The flag of each step, as [row, env]."""
        self.settle()
        return self._terminated

    @property
    def truncated(self) -> np.ndarray:
        """The flag of each step, as [row, env]."""
        self.settle()
        return self._truncated

    def __len__(self) -> int:
        return self.end - self.start

    def begin(self, obs: Obs, envs: Sequence[int] = ()) -> None:
        """Set the current observation. `envs` leave the episodes they were in, as if truncated."""
        self.settle()
        self._truncate(envs)
        self._write_obs(self.time % self._rows, obs, continues=False)

    def add(self, action: np.ndarray, step: Step) -> None:
        """Store one vector step: the actions, and what followed them."""
        self.settle()
        row = self.time % self._rows
        columns = self._columns
        columns["action"][row] = action
        columns["reward"][row] = step.reward
        for key, name in self._from_info.items():
            columns[name][row] = step.info[key]
        if self._has_flags[row]:
            self._has_flags[row] = False
            self._finals.clear_row(row)
            for name in _FLAGS:
                columns[name][row] = False
        if step.ended or step.skipped:
            self._write_ends(row, step)
        self.time += 1
        self._write_obs(self.time % self._rows, step.obs)

    def expect(self, add: Callable[[], object]) -> None:
        """Count a vector step that is still being taken, and skips no environment.

        `add()` waits for it and stores it. That is done as soon as anything reads the step.
        """
        self._add_expected = add
        self.time += 1

    def settle(self) -> None:
        """Store the step that is expected, if there is one."""
        if add := self._add_expected:
            self._add_expected = None
            self.time -= 1
            add()

    def add_steps(self, steps: Steps) -> None:
        """Store several vector steps, as `add` would one by one."""
        count = len(steps.reward)
        is_subclass = type(self) is not Experience  # whose own `add` must see every step
        if is_subclass or self._stacks or count > self.steps or steps.skipped.any():
            for time in range(count):
                self.add(steps.action[time], steps.at(time))
            return
        given = steps._asdict() | {name: steps.info[key] for key, name in self._from_info.items()}
        for rows, part in self._spans(self.time, count):
            for name in ("action", "reward", *_FLAGS, *self._from_info.values()):
                self._columns[name][rows] = given[name][part]
            self._finals.clear_rows(rows)
            np.frombuffer(self._has_flags, bool)[rows] = True
        for rows, part in self._spans(self.time + 1, count):
            for name in self._plain:
                self._columns[name][rows] = steps.obs[name][part]
        self._finals.put_many((self.end + steps.ends) % self._size, steps.final_obs)
        self.time += count

    def fill(self, pieces: Iterable[Transitions], count: int) -> None:
        """Begin an empty ring with a dataset's `count` rows.

        Each environment's column takes an equal stretch, whose last episode ends as truncated.
        """
        steps = math.ceil(count / self.n_envs)
        first = 0
        for piece in pieces:
            env, time = np.divmod(np.arange(first, first + len(piece.reward)), steps)
            first += len(piece.reward)
            places = time * self.n_envs + env
            truncated = piece.truncated | ((time == steps - 1) & ~piece.terminated)
            columns = piece._asdict() | piece.obs | {"truncated": truncated}
            for name in self._flat.keys() - self._stacks.keys():
                self._flat[name][places] = columns[name]
            for name, stacks in self._stacks.items():
                stacks.fill(places, piece.obs[name])
            ends = (piece.terminated | truncated) & ~piece.skipped
            self._finals.put_many(places[ends], {k: x[ends] for k, x in piece.next_obs.items()})
        env, time = np.divmod(np.arange(count, steps * self.n_envs), steps)  # the places left over
        self._columns["skipped"][time, env] = True
        self._terminated[time, env] = True
        self._has_flags[:steps] = b"\1" * steps
        self.time = self.given = steps
        self.any_skipped = bool(self.flags("skipped").any())

    def set_aside(self, indices: np.ndarray) -> None:
        """Keep these transitions from samplers and from returns. `batch` can still read them."""
        self.settle()
        self._flat["skipped"][indices] = True
        self.any_skipped = True
        before = indices[indices >= self.n_envs] - self.n_envs
        before = before[~np.any([self._flat[name][before] for name in _FLAGS], 0)]
        self._finals.put_many(before, self.next_obs(before))
        self._flat["truncated"][before] = True

    def flags(self, name: str) -> np.ndarray:
        """'terminated', 'truncated' or 'skipped' by index, in a ring that has not yet wrapped."""
        self.settle()
        return self._flat[name][: self.end]

    def add_to_rewards(self, bonus: np.ndarray) -> None:
        """Add a [time, env] bonus to the rewards of the latest steps."""
        self.settle()
        self._columns["reward"][np.arange(self.time - len(bonus), self.time) % self._rows] += bonus

    def column(self, name: str, indices: np.ndarray) -> np.ndarray:
        """An observation leaf, 'action', 'reward' (unscaled) or a flag, at these indices."""
        self.settle()
        return self._read(name, indices % self._size)

    def obs(self, indices: np.ndarray) -> Obs:
        """The observations that these transitions began with."""
        self.settle()
        return self._obs_at(indices % self._size)

    def next_obs(self, indices: np.ndarray) -> Obs:
        """The observations that they led to, which at an episode's end is its final one."""
        self.settle()
        return self._obs_after(indices % self._size, (indices + self.n_envs) % self._size)

    def scaled(self, reward: np.ndarray) -> np.ndarray:
        """Raw rewards as a loss gets them: normalised and clipped, if the run does that."""
        limit = self.reward_limit
        return np.clip(reward * self.reward_scale, -limit, limit).astype(np.float32, copy=False)

    def latest(self, steps: int) -> Rollout:
        """The last `steps` vector steps, or as many as it holds."""
        self.settle()
        count = min(steps, self.time, self.steps)
        first = (self.time - count) * self.n_envs
        spans = self._spans(self.time - count, count)

        def by_time(name: str) -> np.ndarray:
            return np.concatenate([self._columns[name][rows] for rows, _ in spans])

        def flat(name: str) -> np.ndarray:
            if name in self._stacks:
                return self.column(name, np.arange(first, self.end))
            return by_time(name).reshape(count * self.n_envs, *self._flat[name].shape[1:])

        truncated = by_time("truncated")
        is_edge = truncated.copy()
        is_edge[-1] = True
        edges = is_edge.ravel().nonzero()[0]
        return Rollout(
            obs={name: flat(name) for name in self._finals.pool},
            action=flat("action"),
            reward=self.scaled(by_time("reward")),
            terminated=by_time("terminated"),
            truncated=truncated,
            skipped=by_time("skipped"),
            edges=edges,
            edge_obs=self.next_obs(first + edges),
            info={key: flat(name) for key, name in self._info_columns.items()} or NO_INFO,
            extras={key: flat(name) for key, name in self._extra_columns.items()} or NO_EXTRAS,
        )

    def batch(
        self, indices: np.ndarray, gamma: float, steps: int = 1, weight: np.ndarray | None = None
    ) -> Batch[np.ndarray]:
        """The transitions at these indices, each followed for up to `steps` steps."""
        if self._add_expected and indices.max(initial=0) >= self.end - steps * self.n_envs:
            self.settle()
        reward, discount, ones, first, last, following = self._follow(
            "reward", indices, steps, gamma, self.reward_scale, self.reward_limit
        )
        if self.on_device:
            obs, next_obs = self.on_device.read(first, last, following)
        else:
            obs, next_obs = self._obs_at(first), self._obs_after(last, following)
        batch = Batch(
            obs,
            self._read("action", first),
            reward,
            discount,
            next_obs,
            ones if weight is None else weight,
            indices,
        )
        if not self._from_info:
            return batch
        info = {
            key: self._follow(name, indices, steps, gamma, 1.0, math.inf)[0]
            for key, name in self._info_columns.items()
        }
        extras = self._read_each(self._extra_columns, first)
        return batch._replace(info=info or NO_INFO, extras=extras or NO_EXTRAS)

    def observation_columns(self) -> dict[str, np.ndarray]:
        """Each leaf by place. That of a stack holds single frames."""
        return {name: self._flat[name] for name in self._finals.pool}

    def sources(self, name: str, places: np.ndarray) -> np.ndarray:
        """Where these observations lie in a leaf's column, unless they are kept apart."""
        return self._stacks[name].sources(places) if name in self._stacks else places

    def is_kept_apart(self, places: np.ndarray) -> np.ndarray:
        """Whether the observation at each place has frames that are not in the column."""
        is_apart = np.zeros(len(places), bool)
        for stacks in self._stacks.values():
            is_apart |= stacks.whole.entries[stacks.sources(places)].any(1)
        return is_apart

    def has_final(self, places: np.ndarray) -> np.ndarray:
        """Whether the step at each place led to a final observation."""
        return self._finals.entries[places] != 0

    @property
    def oldest_needed(self) -> int:
        """The earliest time whose row can still be read."""
        return max(self.time + 1 - self._rows, 0)

    def segments(self, since: int) -> Iterator[dict[str, Any]]:
        """The rows written or changed since a time, in pieces of bounded size."""
        self.settle()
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
        """Put back one of `segments`. Load the oldest first, since the last sets the time."""
        for name in sorted(segment["columns"].keys() ^ self._flat.keys()):
            raise ConfigError(
                f"The run cannot resume: either its stored steps or this config's lack "
                f"'{name.removeprefix('info/')}'. Start a new run with --init_from."
            )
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

    def _read_each(self, columns: dict[str, str], places: np.ndarray) -> dict[str, np.ndarray]:
        return {key: self._read(name, places) for key, name in columns.items()}

    def _follow(
        self, name: str, indices: np.ndarray, steps: int, gamma: float, scale: float, limit: float
    ) -> tuple[np.ndarray, ...]:
        """`n_step_returns` of a column."""
        column, terminated, truncated = self._columns[name], self._terminated, self._truncated
        return n_step_returns(
            indices, self.end, column, terminated, truncated, steps, gamma, scale, limit
        )

    def _obs_at(self, places: np.ndarray) -> Obs:
        return {name: self._read(name, places) for name in self._finals.pool}

    def _obs_after(self, places: np.ndarray, following: np.ndarray) -> Obs:
        obs = self._obs_at(following)
        self._finals.overlay(places, obs)
        return obs

    def _sparse(self) -> list[SparseRows]:
        return [self._finals, *(stacks.whole for stacks in self._stacks.values())]

    def _spans(self, time: int, count: int) -> list[tuple[slice, slice]]:
        """The rows of so many steps from `time` on, with the steps that each run of rows holds."""
        row = time % self._rows
        fitting = min(count, self._rows - row)
        spans = [(slice(row, row + fitting), slice(fitting))]
        if fitting < count:
            spans.append((slice(count - fitting), slice(fitting, count)))
        return spans

    def _places(self, first: int, last: int) -> np.ndarray:
        return np.arange(first * self.n_envs, (last + 1) * self.n_envs) % self._size

    def _write_obs(self, row: int, obs: Obs, continues: bool = True) -> None:
        for name in self._plain:
            self._columns[name][row] = obs[name]
        for name, stacks in self._stacks.items():
            stacks.write(row, obs[name], continues)

    def _write_ends(self, row: int, step: Step) -> None:
        """Store the flags and final observations of a step that has any."""
        self._has_flags[row] = True
        self._terminated[row] = step.terminated
        self._truncated[row] = step.truncated
        places = [row * self.n_envs + env for env in step.ended]
        self._finals.put(places, step.final_obs, step.ended)
        if skipped := list(step.skipped):
            self._truncate(skipped)
            self.any_skipped = True
            self._columns["skipped"][row, skipped] = True
            self._columns["reward"][row, skipped] = 0
            self._terminated[row, skipped] = True

    def _truncate(self, envs: Sequence[int]) -> None:
        """End these environments' episodes at the current observation."""
        row = (self.time - 1) % self._rows
        running = [e for e in envs if not (self._terminated[row, e] or self._truncated[row, e])]
        if self.time and running:
            self._has_flags[row] = True
            self._truncated[row, running] = True
            finals = self.obs(self.end + np.array(running))
            places = [row * self.n_envs + env for env in running]
            self._finals.put(places, finals, range(len(running)))
