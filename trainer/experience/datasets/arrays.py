"""D4RL's layout: one array for each quantity, with a row for each step of all the episodes."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from trainer.envs.spaces import Leaf
from trainer.envs.spec import MASK, EnvSpec, Obs
from trainer.errors import nearest
from trainer.experience.batches import Transitions
from trainer.experience.datasets import values
from trainer.experience.datasets.base import BadDataError, Dataset
from trainer.experience.datasets.values import Piece

_PIECE_BYTES, _MAX_PIECE_BYTES = 4 << 20, 256 << 20
_MAX_OPTIONS = 100_000  # of a discrete entry whose space is read from the data
_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations", "action_masks", "next_action_masks")
# What other tools call them. An optional array that is passed over changes where episodes end.
_OTHER_NAMES = {
    "observations": r"obs|obses|states?",
    "actions": r"acts?",
    "rewards": r"rews?",
    "terminals": r"(is_)?(dones?|terminat\w*)",
    "timeouts": r"(is_)?(trunc|time_?out|time_?limit)\w*",
    "next_observations": r"(next|new)_?(obs|state)\w*|(obs\w*|states?)_?(2|next|tp1)",
}


class Arrays(Dataset):
    """A dataset in named arrays, each of which has a `shape` and a `dtype`, and gives slices.

    The parts of a Dict or Tuple are named as 'observations/arm/0' or 'observations.arm.0'.
    """

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        roots = {name: re.split(r"[/.]", name)[0] for name in arrays}
        _check_names(set(roots.values()))
        known = {k: x for k, x in arrays.items() if roots[k] in _REQUIRED + _OPTIONAL}
        for name, array in known.items():
            if array.dtype.kind not in "biuf":
                kind = "Python objects, which are never unpickled" if array.dtype.hasobject else ""
                raise BadDataError(f"'{name}' holds {kind or array.dtype}. It must hold numbers")
            if not array.shape or not math.prod(array.shape):
                raise BadDataError(f"'{name}' has shape {array.shape}, so it holds no rows")
        self._arrays = {name.replace("/", "."): (name, array) for name, array in known.items()}
        self.rows = self._find("rewards")[1].shape[0]
        for name, array in known.items():
            if array.shape[0] != self.rows:
                raise BadDataError(
                    f"'{name}' has {array.shape[0]} rows, but 'rewards' has {self.rows}"
                )
        self.has_masks = "action_masks" in self._arrays
        self._has_next = "next_observations" in roots.values()
        if "terminals" in known and not (self._has_next or "timeouts" in known):
            _check_other_ends(arrays)
        row_bytes = sum(x.dtype.itemsize * math.prod(x.shape[1:]) for x in known.values())
        # HDF5 decompresses whole chunks, which span more rows the longer the array is.
        chunk_rows = max((getattr(x, "chunks", None) or [1])[0] for x in known.values())
        size = min(max(_PIECE_BYTES, chunk_rows * row_bytes), _MAX_PIECE_BYTES)
        self._piece_rows = max(size // row_bytes, 1)

    def spec(self, floats_are_choices: bool | None = None) -> EnvSpec:
        spec = EnvSpec.of(
            self._nested("observations", self._observation_space),
            self._nested("actions", lambda key: self._action_space(key, floats_are_choices)),
        )
        return spec.with_masks(self.has_masks and bool(spec.choices))

    def transitions(self, spec: EnvSpec) -> Iterator[Transitions]:
        for root, leaves in (("observations", spec.observations), ("actions", spec.actions)):
            found, needed = self._parts(root), [_key(root, leaf) for leaf in leaves]
            if set(found) != set(needed):
                raise BadDataError(f"it holds {found}, but the environment's space needs {needed}")
        for first in range(0, self.rows, self._piece_rows):
            yield self._read(spec, first, min(self._piece_rows, self.rows - first))

    def _read(self, spec: EnvSpec, first: int, count: int) -> Transitions:
        own, ahead = slice(first, first + count), slice(first, first + count + 1)
        terminated = values.flags(self._piece("terminals", ahead))
        cut = np.arange(first, first + len(terminated)) == self.rows - 1
        if "timeouts" in self._arrays:
            cut |= values.flags(self._piece("timeouts", ahead))
        cut &= ~terminated
        after = np.arange(1, count + 1).clip(max=len(terminated) - 1)

        seen = self._observations(spec, "", ahead)
        obs, next_obs = ({k: x[rows] for k, x in seen.items()} for rows in (slice(count), after))
        if self._has_next:
            # Whatever the flags say, an episode ends where the next row does not continue it.
            following, next_obs = next_obs, self._observations(spec, "next_", own)
            truncated, skipped = cut[:count], np.zeros(count, bool)
            for leaf in spec.observations:
                truncated |= (next_obs[leaf.name] != following[leaf.name]).reshape(count, -1).any(1)
            if spec.masked:
                goes_on = ~(truncated | terminated[:count])
                next_obs[MASK][goes_on] = following[MASK][goes_on]
        else:
            # A row that timed out has no successor. It serves as that of the row before.
            truncated, skipped = cut[after], cut[:count]
            for name, leaves in next_obs.items():
                leaves[terminated[:count]] = obs[name][terminated[:count]]

        pieces = [self._piece(_key("actions", leaf), own) for leaf in spec.actions]
        action = values.packed_actions(pieces, spec, obs.get(MASK))
        reward, ended = values.rewards(self._piece("rewards", own)), terminated[:count] | skipped
        return Transitions(obs, action, reward, ended, truncated & ~ended, skipped, next_obs)

    def _observations(self, spec: EnvSpec, prefix: str, rows: slice) -> Obs:
        obs = {
            leaf.name: values.observations(
                self._piece(_key(f"{prefix}observations", leaf), rows), leaf
            )
            for leaf in spec.observations
        }
        if spec.masked and f"{prefix}action_masks" in self._arrays:
            obs[MASK] = values.masks(self._piece(f"{prefix}action_masks", rows), spec)
        elif spec.mask_in_observation:
            obs[MASK] = spec.masks_in(obs)
        elif spec.masked:
            obs[MASK] = np.ones((len(obs[spec.observations[0].name]), sum(spec.choices)), bool)
        return obs

    def _find(self, key: str) -> tuple[str, Any]:
        if key not in self._arrays:
            raise BadDataError(f"it has no array '{key}'")
        return self._arrays[key]

    def _piece(self, key: str, rows: slice) -> Piece:
        name, array = self._find(key)
        return Piece(name, array[rows], rows.start)

    def _parts(self, key: str) -> list[str]:
        return sorted(name for name in self._arrays if f"{name}.".startswith(f"{key}."))

    def _nested(self, key: str, space_of: Any) -> spaces.Space:
        if key in self._arrays:
            return space_of(key)
        names = sorted({name[len(key) + 1 :].partition(".")[0] for name in self._parts(key)})
        return spaces.Dict({name: self._nested(f"{key}.{name}", space_of) for name in names})

    def _observation_space(self, key: str) -> spaces.Space:
        array = self._arrays[key][1]
        shape = array.shape[1:]
        if array.dtype.kind != "f" and not shape:
            later = [f"next_{key}"] if self._has_next else []
            return _discrete(key, *self._range(key, *later)[:2])
        if array.dtype == np.uint8:
            return spaces.Box(0, 255, shape, np.uint8)
        return spaces.Box(-np.inf, np.inf, shape or (1,), np.float32)

    def _action_space(self, key: str, floats_are_choices: bool | None) -> spaces.Space:
        low, high, is_whole = self._range(key)
        if self._arrays[key][1].dtype.kind != "f":
            return _discrete(key, low, high)
        if is_whole and low.size == 1 and low >= 0:
            if floats_are_choices is None:  # Choices are numbered from near 0, with few gaps.
                floats_are_choices = low.item() < 10 and high.item() < 4 * self._count_distinct(key)
            if floats_are_choices:
                return _discrete(key, low, high)
        return spaces.Box(np.array(low, np.float32, ndmin=1), np.array(high, np.float32, ndmin=1))

    def _count_distinct(self, key: str) -> int:
        seen = np.zeros(0)
        for first in range(0, self.rows, self._piece_rows):
            seen = np.union1d(seen, self._piece(key, slice(first, first + self._piece_rows)).values)
        return len(seen)

    def _range(self, *keys: str) -> tuple[np.ndarray, np.ndarray, bool]:
        """The least and greatest value of each entry, and whether all are whole numbers."""
        low, high, is_whole = np.array(np.inf), np.array(-np.inf), True
        shape = self._arrays[keys[0]][1].shape[1:]
        for key in keys:
            for first in range(0, self.rows, self._piece_rows):
                piece = self._piece(key, slice(first, first + self._piece_rows))
                rows = piece.floats(piece.shaped(shape, f"'{keys[0]}' has {shape}"), np.float32)
                low, high = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
                is_whole = is_whole and not (rows % 1).any()
        return low, high, is_whole


def _key(root: str, leaf: Leaf) -> str:
    return ".".join([root, *map(str, leaf.path)])


def _discrete(key: str, low: np.ndarray, high: np.ndarray) -> spaces.Space:
    low = np.minimum(low, 0)
    if (high - low).max() >= _MAX_OPTIONS:
        raise BadDataError(
            f"'{key}' holds whole numbers from {low.min():.0f} to {high.max():.0f}, which are too "
            f"many for a discrete space (up to {_MAX_OPTIONS:,}). Name an environment"
        )
    start, counts = low.astype(np.int64), (high - low + 1).astype(np.int64)
    if low.size == 1:
        return spaces.Discrete(counts.item(), start=start.item())
    return spaces.MultiDiscrete(counts, start=start)


def _check_names(found: set[str]) -> None:
    unknown = sorted(found - {*_REQUIRED, *_OPTIONAL})
    for name in (name for name in _REQUIRED + _OPTIONAL if name not in found):
        pattern = _OTHER_NAMES.get(name, name)
        meant = next((other for other in unknown if re.fullmatch(pattern, other.lower())), None)
        if meant := meant or nearest(name, unknown, 0.6 if name in _REQUIRED else 0.85):
            raise BadDataError(f"it has no array '{name}'. If '{meant}' is that array, rename it")
        if name in _REQUIRED:
            listed = ", ".join(f"'{other}'" for other in sorted(found)[:12]) or "nothing"
            raise BadDataError(f"it has no array '{name}'. It holds {listed}")


def _check_other_ends(arrays: Mapping[str, Any]) -> None:
    """An array that ends more episodes than 'terminals' does cannot be passed over."""
    for name, array in arrays.items():
        if re.fullmatch(_OTHER_NAMES["terminals"], name.lower()) and array.dtype.kind in "biuf":
            ends = [np.ravel(x[:]) != 0 for x in (array, arrays["terminals"]) if x.shape]
            if len(ends) == 2 and len(ends[0]) == len(ends[1]) and (ends[0] > ends[1]).any():
                raise BadDataError(
                    f"'{name}' ends an episode in row {(ends[0] > ends[1]).argmax()}, and "
                    "'terminals' does not. If it marks every end, rename it 'timeouts'"
                )
