"""What `Slot` does for a Python environment, in the Python that the compiler takes.

`Episodes.step` and `Episodes.reset` are what is compiled: the environment and its wrappers are
inlined into them. They read the action from a port, and write every result to one. A port is this
environment's row of an array that the caller names in a table.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, spaces

from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import builtin_rules as rules
from trainer.envs.compiler.translator import containers, draws, ports
from trainer.envs.layers import Layers
from trainer.envs.spaces import Leaf, nest_like
from trainer.envs.spec import MASK, BadOutputError, EnvSpec
from trainer.envs.taps import RawEpisode, as_reward
from trainer.errors import ConfigError

_LARGEST = float(np.finfo(np.float32).max)


class Part(NamedTuple):
    """A leaf of a space. `start` is its place in a packed action, or among the observation's."""

    name: str
    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: Any
    high: Any
    is_discrete: bool
    is_scalar: bool
    start: int

    @classmethod
    def of(cls, leaf: Leaf, start: int) -> "Part":
        is_discrete, is_scalar = leaf.kind == "discrete", isinstance(leaf.space, spaces.Discrete)
        low, high = leaf.low[()], leaf.high[()]
        return cls(
            leaf.name, leaf.path, leaf.shape, leaf.dtype, low, high, is_discrete, is_scalar, start
        )


class Plan(NamedTuple):
    """What all the environments of a run have in common."""

    observation: tuple[Part, ...]
    action: Any  # parts, nested as the space is
    packed_action: tuple[tuple[int, ...], np.dtype]
    choices: np.ndarray
    n_choices: int  # or 0 without masks
    mask_parts: tuple[Part, ...]  # of the observation, if the mask is there
    is_stacked: bool
    info_keys: tuple[tuple[str, tuple[str, ...]], ...]  # each with its path in a nested info

    @classmethod
    def of(cls, spec: EnvSpec, info_keys: Sequence[str]) -> "Plan":
        observation = tuple(Part.of(leaf, i) for i, leaf in enumerate(spec.observations))
        starts = np.cumsum([0, *(leaf.size for leaf in spec.actions)]).tolist()
        in_mask = [leaf.name for leaf in spec.mask_leaves] if spec.mask_in_observation else []
        return cls(
            observation,
            nest_like(spec.action_space, map(Part.of, spec.actions, starts)),
            spec.action_layout(),
            np.array(spec.choices, np.int64),
            sum(spec.choices) if spec.masked else 0,
            tuple(part for part in observation if part.name in in_mask),
            spec.stacked,
            tuple((key, tuple(key.split("/"))) for key in info_keys),
        )


class Episodes:
    """One environment's episodes: their seeds, their totals, and their results."""

    COUNTS = ("seed", "index", "episode", "length", "reward", "info_totals")

    def __init__(self, layers: Layers, raw: RawEpisode | None, plan: Plan, index: int) -> None:
        if isinstance(layers[-1], Env):
            _ = layers[-1].np_random  # which makes one, if reset has not
        self.env = layers[0]
        self.mask_owner = layers.owner("action_masks")
        self.raw = raw
        self.plan = plan
        self.seed = 0
        self.index = index
        self.episode = 0
        self.length = 0
        self.reward = 0.0
        self.info_totals = (0.0,) * len(plan.info_keys)

    def step(self) -> bool:
        """Take one action, and return whether the episode has ended."""
        plan = self.plan
        action = _unpacked(plan.action, ports.port("action", *plan.packed_action))
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.length += 1
        reward = _as_reward(reward)
        if not math.isfinite(reward):
            raise BadOutputError("the reward is not finite")
        ports.port("reward", (), np.float64)[()] = reward
        self.reward += reward
        if plan.info_keys:
            self._track(info)
        is_terminated = bool(terminated)
        is_truncated = not is_terminated and bool(truncated)
        ports.port("terminated", (), bool)[()] = is_terminated
        ports.port("truncated", (), bool)[()] = is_truncated
        has_ended = is_terminated or is_truncated
        self._write(obs, info, has_ended)
        if has_ended:
            self._publish_end(info)
        return has_ended

    def reset(self) -> bool:
        """Start the next episode."""
        raw = self.raw
        resets_before = 0 if raw is None else raw.resets
        self.episode += 1
        self.reward = 0.0
        self.length = 0
        obs, info = self.env.reset(seed=draws.episode_seed(self.seed, self.index, self.episode))
        if raw is not None and 0 < resets_before == raw.resets:  # Only a wrapper had ended it.
            ports.port("episode_length", (), np.int64)[()] = 0
        else:
            self.info_totals = (0.0,) * len(self.plan.info_keys)
        ports.port("episode_number", (), np.int64)[()] = self.episode
        self._write(obs, info, False)
        return False

    def _track(self, info: Any) -> None:
        values = tuple(_tracked(info, key, path) for key, path in self.plan.info_keys)
        self.info_totals = tuple(a + b for a, b in zip(self.info_totals, values, strict=True))

    def _publish_end(self, info: Any) -> None:
        raw = self.raw
        counted = raw if raw is not None and raw.is_counted else self
        ports.port("episode_reward", (), np.float64)[()] = counted.reward
        ports.port("episode_length", (), np.int64)[()] = counted.length
        for (key, _), total in zip(self.plan.info_keys, self.info_totals, strict=True):
            ports.port("episode_info/" + key, (), np.float64)[()] = total
        _publish_numbers(info, "")

    def _write(self, obs: Any, info: Any, is_last: bool) -> None:
        plan = self.plan
        ports.for_each(
            plan.observation, lambda part: _write_part(_picked(obs, part), part, is_last)
        )
        if plan.n_choices:
            mask = _row(MASK, (plan.n_choices,), bool, is_last)
            is_given = _write_mask(mask, self._given_mask(info, is_last))
            if not (is_given and _allows_an_action(mask, plan.choices)):
                if not is_last:
                    raise BadOutputError(
                        "the action mask is missing or allows no action, and the episode has not "
                        "ended. End it there, or always allow one action, such as a pass"
                    )
                mask[:] = True
        elif len(plan.choices) and isinstance(info, dict) and MASK in info:
            raise BadOutputError("step gives info['action_mask'], so reset must give it too")

    def _given_mask(self, info: Any, is_last: bool) -> Any:
        plan = self.plan
        if plan.mask_parts:
            rows = [_row(part.name, part.shape, part.dtype, is_last) for part in plan.mask_parts]
            return tuple((row[-1] if plan.is_stacked else row).reshape(-1) for row in rows)
        if self.mask_owner is None:
            return None if info is None else info.get(MASK)
        given = self.mask_owner.action_masks
        return given() if callable(given) else given


def _unpacked(part: Any, packed: Any) -> Any:
    """The action for the environment, as `EnvSpec.unpack` makes it."""
    if isinstance(part, dict):
        return {key: _unpacked(inner, packed) for key, inner in part.items()}
    if not isinstance(part, Part):
        return tuple(_unpacked(inner, packed) for inner in part)
    if packed.ndim:
        packed = packed[part.start : part.start + math.prod(part.shape)].reshape(part.shape)
    if part.is_scalar:
        return (packed[()].astype(np.int64) + part.low).astype(part.dtype)
    if part.is_discrete:
        return (packed.astype(np.int64) + part.low).astype(part.dtype)
    if part.dtype == packed.dtype:
        return packed.copy()
    wide = np.asarray(packed if part.dtype.kind == "f" else np.rint(packed), float)
    return np.array(np.clip(wide, part.low, part.high)).astype(part.dtype)


@replaces()
def _as_reward(reward: Any) -> float:
    if isinstance(reward, (int, float, np.generic)):
        return float(reward)
    if not isinstance(reward, np.ndarray) or reward.size != 1:
        raise BadOutputError("the reward is not one number")
    return as_reward(reward)


def _row(name: str, shape: Any, dtype: Any, is_last: bool) -> Any:
    if is_last:
        return ports.port("final/" + name, shape, dtype)
    return ports.port("obs/" + name, shape, dtype)


def _picked(obs: Any, part: Part) -> Any:
    try:
        for key in part.path:
            obs = obs[key]
    except (KeyError, IndexError, TypeError):
        raise BadOutputError(part.name + " is missing") from None
    return obs if isinstance(obs, (int, float, np.generic)) else np.asarray(obs)


@replaces()
def _write_part(values: Any, part: Part, is_last: bool) -> None:
    if np.shape(values) != part.shape:
        if not np.size(values) == math.prod(part.shape) == 1:
            raise BadOutputError(part.name + " does not have the shape of its space")
        values = np.reshape(values, part.shape)
    row = _row(part.name, part.shape, part.dtype, is_last)
    row[...] = values if isinstance(values, np.ndarray) else rules.cast(values, part.dtype)
    if part.dtype.kind == "f":
        for i, value in enumerate(row.reshape(-1)):
            if not np.isfinite(value):
                raise BadOutputError("entry {} of " + part.name + " is not finite", i)
        return
    given = np.asarray(values)
    if not np.can_cast(given.dtype, part.dtype):
        for value, kept in zip(given.reshape(-1), row.reshape(-1), strict=True):
            if value != kept:
                ports.port("lost/" + part.name, (), np.float64)[()] = value
    if part.is_discrete:
        low, high = np.reshape(part.low, -1), np.reshape(part.high, -1)
        for i, value in enumerate(row.reshape(-1)):
            if not low[i] <= value <= high[i]:
                raise BadOutputError(part.name + " holds {}, which is outside its space", value)


@replaces()
def _write_mask(mask: Any, given: Any) -> bool:
    """As `as_mask`. Returns whether there is one."""
    if given is None:
        return False
    if isinstance(given, (tuple, list)) and len(given) and np.ndim(given[0]):
        given = np.concatenate([np.ravel(part) for part in given])
    flags = np.ravel(given)
    if len(flags) != len(mask):
        raise BadOutputError("the action mask has {} entries, not {}", len(flags), len(mask))
    if flags.dtype.kind == "f" and np.any(flags < 0):
        raise BadOutputError("the action mask is negative, but 1 is legal and 0 is not")
    mask[:] = flags
    return True


def _allows_an_action(mask: Any, choices: Any) -> bool:
    start = 0
    for count in choices:
        if not any(mask[start : start + count]):
            return False
        start += int(count)
    return True


def _tracked(info: Any, key: str, path: tuple[str, ...]) -> float:
    value = _one_number(_looked_up(info, path))
    if value is None:
        raise ConfigError(f"gave no number under '{key}' in the info of a step")
    if not abs(value) <= _LARGEST:
        raise BadOutputError(f"info['{key}'] is not a finite float32")
    ports.port("info/" + key, (), np.float32)[()] = value
    return value


@replaces()
def _looked_up(info: Any, path: tuple[str, ...]) -> Any:
    if not isinstance(info, dict) or not path:
        return None
    key = "/".join(path)
    return info[key] if key in info else _looked_up(info.get(path[0]), path[1:])


@replaces()
def _one_number(value: Any) -> float | None:
    if isinstance(value, np.ndarray):
        return float(value.item()) if value.size == 1 else None
    return float(value) if isinstance(value, (int, float, np.number, np.bool_)) else None


@replaces()
def _publish_numbers(info: Any, prefix: str) -> None:
    """As `numbers_in`, but for entries whose keys only the run can tell."""
    if isinstance(info, dict):
        containers.each_entry(info, lambda key, value: _publish_entry(prefix, key, value))


@replaces()
def _publish_entry(prefix: str, key: Any, value: Any) -> None:
    if rules.is_known(key):
        name = prefix + str(key)
        _publish_numbers(value, name + "/")
        number = _one_number(value)
        if number is not None and math.isfinite(number):
            ports.port("last_info/" + name, (), np.float64)[()] = number
