"""Any Gymnasium space as flat leaves, and as JSON."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from trainer.errors import ConfigError


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """One array inside a space. Discrete, MultiDiscrete and MultiBinary are all 'discrete'."""

    name: str  # 'observation', or 'observation.arm.0' inside a Dict or Tuple
    path: tuple[Any, ...]
    kind: Literal["box", "discrete", "text"]
    space: Any
    low: np.ndarray  # with the leaf's shape and dtype
    high: np.ndarray

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return self.low.dtype

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def counts(self) -> list[int]:
        """How many values each entry of a discrete leaf can take."""
        return (self.high.astype(np.int64) - self.low + 1).ravel().tolist()

    @functools.cached_property
    def is_shifted(self) -> bool:
        return bool(self.low.any())

    def pick(self, nest: Any) -> Any:
        for key in self.path:
            nest = nest[key]
        return nest


def leaves_of(space: Any, root: str) -> list[Leaf]:
    """The arrays inside a space, in its order, with names that start with `root`."""
    found: dict[str, Leaf] = {}
    for path, part in _walk(space, ()):
        name = ".".join([root, *map(str, path)])
        while name in found:  # the keys 'a.b', and 'b' inside 'a'
            name += "_"
        found[name] = Leaf(name, path, *_bounds(part))
    return list(found.values())


def nest_like(space: Any, values: Iterator[Any]) -> Any:
    """Arrange one value for each leaf as the space does."""
    if isinstance(space, spaces.Dict):
        return {key: nest_like(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest_like(part, values) for part in space)
    return next(values)


def space_like(space: Any, parts: Iterator[Any]) -> Any:
    """Arrange one space for each leaf as `space` does."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, space_like(part, parts)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([space_like(part, parts) for part in space])
    return next(parts)


def _walk(space: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _walk(part, (*path, key))
    else:
        yield path, space


def _bounds(space: Any) -> tuple[Any, Any, np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Box):
        return "box", space, space.low, space.high
    if isinstance(space, spaces.Text):
        return "text", space, np.zeros(0), np.zeros(0)
    if isinstance(space, spaces.MultiBinary):
        zeros = np.zeros(space.shape, space.dtype)
        return "discrete", space, zeros, zeros + 1
    low = np.asarray(space.start, space.dtype)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return "discrete", space, low, np.asarray(low + (counts - 1), space.dtype)


def describe(space: Any, where: str) -> Any:
    """Plain data from which `rebuild` makes the space again. Refuses what we cannot train on."""
    if isinstance(space, spaces.Dict):
        return {"Dict": [[k, describe(part, f"{where}.{k}")] for k, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [describe(part, f"{where}.{i}") for i, part in enumerate(space)]}
    if isinstance(space, spaces.Box):
        bounds = [_compact(space.low), _compact(space.high)]
        return {"Box": [*bounds, list(space.shape), str(space.dtype)]}
    if isinstance(space, spaces.Discrete):
        return {"Discrete": [int(space.n), int(space.start), str(space.dtype)]}
    if isinstance(space, spaces.MultiDiscrete):
        return {"MultiDiscrete": [space.nvec.tolist(), space.start.tolist(), str(space.dtype)]}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": list(space.shape)}
    is_text = (
        isinstance(space, spaces.Text) or getattr(getattr(space, "dtype", 0), "kind", 0) == "U"
    )
    if is_text and where.startswith("observation."):
        return {"Text": None}
    kind = type(space)
    if kind.__module__.startswith("gym."):
        raise ConfigError(f"The {where} space is from the old `gym`. Use gymnasium.spaces instead.")
    fault = "has no fixed size" if kind in (spaces.Sequence, spaces.Graph) else "is not supported"
    raise ConfigError(
        f"The {where} space is a {kind.__name__}, which {fault}. Add a wrapper that pads or "
        "encodes it as a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


def rebuild(description: Any) -> Any:
    """The space of a description from `describe`."""
    ((kind, fields),) = description.items()
    if kind == "Dict":
        pairs: Any = [(tuple(k) if isinstance(k, list) else k, rebuild(part)) for k, part in fields]
        return spaces.Dict(pairs)
    if kind == "Tuple":
        return spaces.Tuple([rebuild(part) for part in fields])
    if kind == "Box":
        *bounds, shape, dtype = fields
        low, high = (np.full(shape, np.array(bound, dtype)) for bound in bounds)
        return spaces.Box(low, high, dtype=dtype)
    if kind == "Discrete":
        return spaces.Discrete(fields[0], start=fields[1], dtype=fields[2])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(fields[0], start=fields[1], dtype=fields[2])
    return spaces.MultiBinary(fields) if kind == "MultiBinary" else spaces.Text(1)


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()
