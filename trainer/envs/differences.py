"""Say, in words for an error, why what was made for one spec does not fit another."""

import numpy as np
from gymnasium import spaces

from trainer.envs.spaces import Leaf
from trainer.envs.spec import EnvSpec

FROM_DATA = "from_data"  # marks the description of a spec that no environment gave


def spec_differences(found: EnvSpec, expected: EnvSpec) -> list[str]:
    """How two specs differ in shapes and kinds. The bounds of observations do not count."""
    differences = []
    if _observation_shapes(found) != _observation_shapes(expected):
        differences.append(
            f"observations are {found.observation_space}, not {expected.observation_space}"
        )
    if found.description["action"] != expected.description["action"] and not _same_box(
        found, expected
    ):
        differences.append(f"actions are {found.action_space}, not {expected.action_space}")
    # A mask in the observation changes no weight, so it may be new.
    if found.masked != expected.masked and not found.mask_in_observation:
        differences.append(f"there are {'' if found.masked else 'no '}action masks")
    return differences


def data_differences(found: EnvSpec, from_data: EnvSpec) -> list[str]:
    """How an environment's spec fails to fit one that was inferred from data.

    Data shows neither the limits of a space, nor whether a single number has an axis.
    """
    differences = []
    sizes = [
        {leaf.name: leaf.shape if leaf.size > 1 else () for leaf in spec.observations}
        for spec in (found, from_data)
    ]
    spaces = {leaf.name: leaf for leaf in found.observations}
    if sizes[0] != sizes[1] or not all(
        (seen.high <= spaces[seen.name].high).all()
        for seen in from_data.observations
        if seen.kind == spaces[seen.name].kind == "discrete"
    ):
        differences.append(
            f"observations are {found.observation_space}, not {from_data.observation_space}"
        )
    if found.action_layout() != from_data.action_layout() or not all(
        map(_lies_within, from_data.actions, found.actions)
    ):
        differences.append(f"actions are {found.action_space}, not {from_data.action_space}")
    elif found.masked and found.choices != from_data.choices:
        differences.append(f"masks are for {found.action_space}, not {from_data.action_space}")
    if from_data.masked and not found.masked:
        differences.append("there are no action masks")
    return differences


def _same_box(one: EnvSpec, other: EnvSpec) -> bool:
    """Whether both act in one Box of floats, in the float32 in which actions are packed."""
    limits = [
        np.array([box.low, box.high], np.float32)
        for box in (one.action_space, other.action_space)
        if isinstance(box, spaces.Box) and box.dtype in ("float32", "float64")
    ]
    return len(limits) == 2 and np.array_equal(limits[0], limits[1])


def _observation_shapes(spec: EnvSpec) -> list[tuple[str, tuple[int, ...], list[int] | None]]:
    """Each leaf's name and shape, and for a discrete one the number of values of each entry."""
    return [
        (leaf.name, leaf.shape, leaf.counts if leaf.kind == "discrete" else None)
        for leaf in spec.observations
    ]


def _lies_within(inner: Leaf, outer: Leaf) -> bool:
    if (inner.name, inner.kind, inner.size) != (outer.name, outer.kind, outer.size):
        return False
    bounds = inner.low, inner.high, outer.low, outer.high
    low, high, least, most = (bound.ravel().astype(np.float32) for bound in bounds)
    # A packed discrete action counts from its space's start.
    starts_inside = low == least if inner.kind == "discrete" else low >= least
    return bool((starts_inside & (high <= most)).all())
