"""What an environment gives and takes, in the form that the rest of the trainer uses."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from trainer.envs.spaces import Leaf, describe, leaves_of, nest_like, rebuild, space_like
from trainer.errors import ConfigError

Obs = dict[str, Any]  # arrays or tensors by leaf name, each in its own dtype
MASK = "action_mask"  # Legal actions travel as one more leaf of the observation.
AGENT = "agent"  # So does the number of an agent within its team.
# Keys that a description has only where they apply.
TEAM = "team"  # for a team's policy: its 'size', 'is_turn_based', and the 'state' that it stores
MASK_IN_OBSERVATION = "mask_in_observation"  # the mask is read from observation['action_mask']
AS_FLOATS = "as_floats"  # the bounds of each integer Box that turned out to need floats, by name


def take(obs: Obs, rows: np.ndarray) -> Obs:
    """These rows of every leaf."""
    return {name: leaf.take(rows, 0) for name, leaf in obs.items()}


class EnvSpec:
    """An environment's spaces, as leaves. `description` is the plain data that rebuilds it.

    An action crosses the trainer *packed*: a Discrete one as an index from 0, any other as one
    float32 vector of its leaves' entries, the discrete ones again counted from 0.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description
        self.observation_space = rebuild(description["observation"])
        if floats := description.get(AS_FLOATS):
            self.observation_space = _with_floats(self.observation_space, floats)
        self.action_space = rebuild(description["action"])
        self.masked: bool = description["masked"]
        self.mask_in_observation: bool = description.get(MASK_IN_OBSERVATION, False)
        self.stacked: bool = description["stacked"]  # the leaves' first axis counts recent frames
        found = leaves_of(self.observation_space, "observation")
        self.observations = [leaf for leaf in found if leaf.kind != "text"]
        self.ignored = [leaf.name for leaf in found if leaf.kind == "text"]
        self.actions = leaves_of(self.action_space, "action")
        if not any(leaf.size for leaf in self.observations) or not self.actions:
            raise ConfigError("The observation or the action space holds no numbers.")
        self.is_discrete = isinstance(self.action_space, spaces.Discrete)
        self.action_size = sum(leaf.size for leaf in self.actions)
        # The options of each discrete entry of an action; a mask has one flag for each option.
        self.choices = [n for leaf in self.actions if leaf.kind == "discrete" for n in leaf.counts]
        self.mask_leaves = [leaf for leaf in self.observations if leaf.path[:1] == (MASK,)]

        team = description.get(TEAM, {})
        self.is_of_a_team = bool(team)
        self.team_size: int = team.get("size", 1)
        self.is_turn_based: bool = team.get("is_turn_based", False)
        self.states: list[Leaf] = []  # of the whole game, which only a critic may read
        if state := team.get("state"):
            self.states = [x for x in leaves_of(rebuild(state), "state") if x.kind != "text"]

    @classmethod
    def of(cls, observation_space: Any, action_space: Any, stacked: bool = False) -> "EnvSpec":
        """The spec of these spaces, without masks."""
        observation = describe(observation_space, "observation")
        action = describe(action_space, "action")
        return cls(
            {"observation": observation, "action": action, "masked": False, "stacked": stacked}
        )

    def part(self, key: str, observation: Any, action: Any) -> "EnvSpec":
        """The spec of `observation[key]` and of a part of the action, given their descriptions."""
        own = {"observation": observation, "action": action, "masked": False, "stacked": False}
        spec = EnvSpec(own)
        names = [leaf.name for leaf in self.observations if leaf.path[0] == key]
        bounds = self.description.get(AS_FLOATS, {})
        pairs = zip(spec.observations, names, strict=True)
        if floats := {leaf.name: bounds[name] for leaf, name in pairs if name in bounds}:
            own[AS_FLOATS] = floats
        if spec.has_room_for_mask:
            own[MASK_IN_OBSERVATION] = True
        return EnvSpec(own | {"masked": self.masked and bool(spec.choices)})

    def with_masks(self, masked: bool) -> "EnvSpec":
        return EnvSpec(self.description | {"masked": masked})

    @property
    def has_room_for_mask(self) -> bool:
        """Whether `observation['action_mask']` has one entry for each option."""
        size = sum(math.prod(leaf.shape[self.stacked :]) for leaf in self.mask_leaves)
        return 0 < size == sum(self.choices)

    def mask_parts(self, obs: Obs) -> list[Any]:
        """The [batch, option] parts of `observation['action_mask']`, as arrays or as tensors."""
        parts = []
        for leaf in self.mask_leaves:
            latest = obs[leaf.name][:, -1] if self.stacked else obs[leaf.name]
            parts.append(latest.reshape(-1, math.prod(leaf.shape[self.stacked :])))
        return parts

    def masks_in(self, obs: Obs) -> np.ndarray:
        """The masks in a batch. One that allows nothing, as at an episode's end, allows all."""
        masks = np.concatenate(self.mask_parts(obs), 1) != 0
        return masks | ~allows_an_action(masks, self.choices)[:, None]

    def observation_layout(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each leaf of one observation, with the mask if there is one."""
        layout = {leaf.name: (leaf.shape, leaf.dtype) for leaf in self.observations + self.states}
        if self.team_size > 1:
            layout[AGENT] = (), np.dtype(np.int64)
        if self.masked:
            layout[MASK] = (sum(self.choices),), np.dtype(bool)
        return layout

    def action_layout(self) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and dtype of one packed action."""
        if self.is_discrete:
            return (), np.dtype(np.int64)
        return (self.action_size,), np.dtype(np.float32)

    def unpack_leaves(self, packed: np.ndarray) -> list[np.ndarray]:
        """A new [env, ...] array for each action leaf, inside its space and in its dtype."""
        unpacked = []
        start = 0
        for leaf in self.actions:
            part = packed if len(self.actions) == 1 else packed[:, start : start + leaf.size]
            unpacked.append(_into_space(part.reshape(len(packed), *leaf.shape), leaf))
            start += leaf.size
        return unpacked

    def unpack(self, packed: np.ndarray) -> Any:
        """A sequence with each environment's action, ready for its `step`."""
        first = self.actions[0]
        if not first.path and (self.is_discrete or first.shape):
            return _into_space(packed.reshape(len(packed), *first.shape), first)
        unpacked = self.unpack_leaves(packed)
        kinds = [isinstance(leaf.space, spaces.Discrete) for leaf in self.actions]
        space = self.action_space
        if isinstance(space, spaces.Tuple) and all(isinstance(x, spaces.Discrete) for x in space):
            return list(zip(*unpacked, strict=True))  # the usual joint action of a game
        return [
            nest_like(
                self.action_space,
                (x[i] if scalar else x[i, ...] for x, scalar in zip(unpacked, kinds, strict=True)),
            )
            for i in range(len(packed))
        ]


def _with_floats(space: Any, bounds: dict[str, list[float]]) -> Any:
    """The space, with a Box of floats for each integer Box that `bounds` names."""
    parts = []
    for leaf in leaves_of(space, "observation"):
        if leaf.name in bounds and leaf.kind == "box":
            dtype: Any = np.promote_types(leaf.dtype, np.float32)
            low, high = bounds[leaf.name]
            parts.append(spaces.Box(low, high, leaf.shape, dtype))
        else:
            parts.append(leaf.space)
    return space_like(space, iter(parts))


def _into_space(part: np.ndarray, leaf: Leaf) -> np.ndarray:
    if leaf.kind == "discrete":
        shifted = part.astype(np.int64) + leaf.low if leaf.is_shifted else part
        return shifted.astype(leaf.dtype)
    if part.dtype == leaf.dtype:
        return part.copy()  # the policy has clipped it, in this very type
    part = part if leaf.dtype.kind == "f" else np.rint(part)
    return np.clip(part.astype(np.float64), leaf.low, leaf.high).astype(leaf.dtype)


class BadOutputError(ValueError):
    """An environment returned something that does not fit what it declared."""


def as_leaf(value: Any, leaf: Leaf) -> np.ndarray:
    """`value` with the leaf's shape. It is never broadcast."""
    if type(value) is np.ndarray and value.dtype == leaf.dtype and value.shape == leaf.shape:
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise BadOutputError(f"{leaf.name} is {value!r}, not numbers")
    if array.shape != leaf.shape and not array.size == leaf.size == 1:
        raise BadOutputError(f"{leaf.name} has shape {array.shape}, but its space has {leaf.shape}")
    return array.reshape(leaf.shape)


def pick_leaf(observation: Any, leaf: Leaf) -> np.ndarray:
    """One leaf of an observation as the environment gave it."""
    try:
        return as_leaf(leaf.pick(observation), leaf)
    except (KeyError, IndexError, TypeError):
        raise BadOutputError(f"{leaf.name} is missing") from None


def as_mask(mask: Any, choices: list[int]) -> np.ndarray:
    """One flag for each option of each discrete entry, from a flat array or a part for each."""
    if isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0]):
        mask = np.concatenate([np.ravel(part) for part in mask])
    given = np.asarray(mask)
    if given.dtype.kind == "f" and given.size and given.min() < 0:  # as one to add to logits is
        raise BadOutputError(f"the action mask holds {given.min()}, but 1 is legal and 0 is not")
    flags = given.astype(bool, copy=False).ravel()
    if len(flags) != sum(choices):
        raise BadOutputError(f"the action mask has {len(flags)} entries, not {sum(choices)}")
    return flags


def allows_an_action(mask: np.ndarray, choices: list[int]) -> Any:
    """Whether every discrete entry has a legal option, along the mask's last axis."""
    if len(choices) == 1:
        return mask.any(-1)
    return np.logical_or.reduceat(mask, np.cumsum([0, *choices[:-1]]), axis=-1).all(-1)
