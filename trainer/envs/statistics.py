"""The running statistics that wrappers keep, as Gymnasium's `NormalizeObservation` does.

A policy is of no use without the statistics that it was trained with. So they are saved with it,
and wherever it is tried out, the wrappers are given them and frozen.
"""

import copy
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from trainer.errors import ConfigError

# By the attribute's name, such as 'obs_rms': its 'mean', 'var' and 'count'. A wrapper that keeps
# them in another form has an entry under its class's name, which holds its 'state'.
Statistics = dict[str, dict[str, Any]]

_MOMENTS = ("mean", "var", "count")
_SWITCH = "update_running_mean"
# What Gymnasium's reward normalisers carry from step to step. Only resuming needs it.
_CARRIED = ("discounted_reward", "accumulated_reward", "_prev_dones")
_NORMALIZING_OBSERVATIONS = (
    gym.wrappers.NormalizeObservation,
    gym.wrappers.vector.NormalizeObservation,
)
_KEEPING_OBSERVATIONS = (
    gym.RewardWrapper,
    gym.ActionWrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.TimeLimit,
    gym.wrappers.RecordEpisodeStatistics,
    gym.vector.VectorRewardWrapper,
    gym.vector.VectorActionWrapper,
    gym.wrappers.vector.NormalizeReward,
    gym.wrappers.vector.RecordEpisodeStatistics,
)


class Normalizers:
    """The layers of one environment that keep running statistics. It is false if there are none.

    Such a layer holds an object with `mean`, `var`, `count` and `update`, or a dict of those. Or
    else it has a `state_dict`, and the switch `update_running_mean`.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._found: dict[str, tuple[Any, tuple[Any, ...]]] = {}  # a layer, and a path inside it
        for layer in reversed(layers):
            paths: list[tuple[Any, ...]] = list(_paths_to_moments(layer))
            if not paths and _has_switch(layer) and hasattr(type(layer), "state_dict"):
                paths = [()]
            for path in paths:
                name = ".".join(map(str, path)) or type(layer).__name__
                while name in self._found:
                    name += "'"
                self._found[name] = layer, path

    def __bool__(self) -> bool:
        return bool(self._found)

    def state_dict(self) -> Statistics:
        return copy.deepcopy({name: self._entry(*found) for name, found in self._found.items()})

    def load_state_dict(self, statistics: Statistics, frozen: bool = False) -> None:
        """Take the statistics that it has a place for. A layer without any goes on by itself."""
        for name in self._found.keys() & statistics.keys():
            layer, path = self._found[name]
            entry = copy.deepcopy(statistics[name])
            if "state" in entry:
                layer.load_state_dict(entry["state"])
            else:
                _load_moments(name, _holder(layer, path), path[-1], entry, frozen)
                vars(layer).update(entry.get("carried", {}))
            if frozen and _has_switch(layer):
                setattr(layer, _SWITCH, False)

    def _entry(self, layer: Any, path: tuple[Any, ...]) -> dict[str, Any]:
        if not path:
            return {"state": layer.state_dict()}
        moments = _holder(layer, path)[path[-1]]
        entry = {name: getattr(moments, name) for name in _MOMENTS}
        entry["carried"] = {name: vars(layer)[name] for name in _CARRIED if name in vars(layer)}
        if type(layer) in _NORMALIZING_OBSERVATIONS:
            entry["epsilon"] = layer.epsilon
            outside = self._layers[: self._layers.index(layer)]
            entry["is_last"] = all(isinstance(other, _KEEPING_OBSERVATIONS) for other in outside)
        return entry


def pooled(of_each: Sequence[Statistics]) -> Statistics:
    """The statistics of all that several environments have seen. A 'state' is the first one's."""
    result = {}
    for name, first in of_each[0].items():
        result[name] = entry = {key: value for key, value in first.items() if key != "carried"}
        if "state" in entry:
            continue
        entries = [statistics[name] for statistics in of_each if name in statistics]
        count = sum(one["count"] for one in entries)
        if not np.all(count):
            continue
        weights = [np.float64(one["count"]) / count for one in entries]
        pairs = list(zip(weights, entries, strict=True))
        mean = sum(weight * one["mean"] for weight, one in pairs)
        var = sum(weight * (one["var"] + (one["mean"] - mean) ** 2) for weight, one in pairs)
        dtype = np.result_type(first["mean"], np.float32)
        entry |= {"mean": np.asarray(mean, dtype), "var": np.asarray(var, dtype), "count": count}
    return result


def of_observations(statistics: Statistics) -> set[str]:
    """The names of those that acting may depend on: all but the known ones of rewards."""
    return {name for name in statistics if not name.startswith(("return_rms", "ret_rms"))}


def last_normalizer(statistics: Statistics) -> dict[str, Any] | None:
    """The entry of a `NormalizeObservation` whose output no other wrapper changes, if any."""
    return next((entry for entry in statistics.values() if entry.get("is_last")), None)


def _load_moments(name: str, holder: Any, key: Any, entry: dict[str, Any], frozen: bool) -> None:
    own, saved = np.shape(holder[key].mean), np.shape(entry["mean"])
    if own and own != saved:
        raise ConfigError(
            f"A wrapper's {name} has shape {own}, but the policy was trained with one of {saved}."
        )
    if frozen:
        holder[key] = copy.copy(holder[key])  # Training environments may share the original.
        holder[key].update = _no_update
    vars(holder[key]).update({moment: entry[moment] for moment in _MOMENTS})


def _no_update(*args: Any, **kwargs: Any) -> None:
    """The `update` of frozen statistics."""


def _holder(layer: Any, path: tuple[Any, ...]) -> dict[Any, Any]:
    """The dict that holds the moments at a path."""
    return vars(layer) if len(path) == 1 else vars(layer)[path[0]]


def _paths_to_moments(layer: Any) -> Iterator[tuple[Any, ...]]:
    for name, value in getattr(layer, "__dict__", {}).items():
        if is_moments(value):
            yield (name,)
        elif isinstance(value, dict) and all(map(is_moments, value.values())):
            yield from ((name, key) for key in value)


def is_moments(value: Any) -> bool:
    """Whether an object keeps a running mean and variance, as a `RunningMeanStd` does."""
    if not hasattr(type(value), "update"):
        return False
    held = getattr(value, "__dict__", {})
    return all(isinstance(held.get(name), np.ndarray | numbers.Real) for name in _MOMENTS)


def _has_switch(layer: Any) -> bool:
    """Asked of the layer itself, because a wrapper may forward attributes to what it wraps."""
    return hasattr(type(layer), _SWITCH) or _SWITCH in getattr(layer, "__dict__", {})
