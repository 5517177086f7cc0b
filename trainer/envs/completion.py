"""Complete a spec with what only a first observation shows: masks, and the true type of a Box."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import logging

from trainer.envs.casts import float_bounds
from trainer.envs.differences import FROM_DATA
from trainer.envs.spaces import Leaf
from trainer.envs.spec import AS_FLOATS, MASK, MASK_IN_OBSERVATION, EnvSpec
from trainer.errors import ConfigError


def completed(declared: EnvSpec, first: Callable[[Leaf], np.ndarray], gives_masks: bool) -> EnvSpec:
    """The spec of one environment, whose first observation has the leaves `first(leaf)`.

    `gives_masks` says that it has `action_masks` or a mask in its `info`, which comes first.
    """
    spec = with_observed_mask(declared.with_masks(gives_masks and bool(declared.choices)))
    bounds = {leaf.name: float_bounds(first(leaf), leaf) for leaf in declared.observations}
    return _with_floats(spec.description, {name: pair for name, pair in bounds.items() if pair})


def with_observed_mask(spec: EnvSpec) -> EnvSpec:
    """The spec, masked by `observation['action_mask']` if that fits and there is no other mask."""
    if spec.masked or not spec.has_room_for_mask:
        return spec
    return EnvSpec(spec.description | {"masked": True, MASK_IN_OBSERVATION: True})


def agreed(descriptions: Sequence[dict[str, Any]], trained: EnvSpec | None) -> EnvSpec:
    """The one spec of several environments. A policy that is `trained` keeps its view of them."""
    description, *others = (_without(one, AS_FLOATS) for one in descriptions)
    for index, other in enumerate(others, 1):
        if other != description:
            raise ConfigError(f"Environments 0 and {index} differ in their spaces or masks.")
    floats: dict[str, list[float]] = {}
    for one in descriptions:
        for name, (low, high) in one.get(AS_FLOATS, {}).items():
            least, most = floats.get(name, (low, high))
            floats[name] = [min(low, least), max(high, most)]

    if trained and not trained.description.get(FROM_DATA):
        integers = {leaf.name for leaf in trained.observations if leaf.dtype.kind != "f"}
        floats = {name: pair for name, pair in floats.items() if name not in integers}
        floats |= trained.description.get(AS_FLOATS, {})
        if description.get(MASK_IN_OBSERVATION) and not trained.masked:
            description = _without(description, MASK_IN_OBSERVATION) | {"masked": False}
    return _with_floats(description, floats)


def warn_of_surprises(spec: EnvSpec) -> None:
    """Say where the trainer reads an observation otherwise than its user may expect."""
    if spec.ignored:
        logging.warning("Text is left out of the observation: %s.", ", ".join(spec.ignored))
    declared = EnvSpec(_without(spec.description, AS_FLOATS))
    for was, leaf in zip(declared.observations, spec.observations, strict=True):
        if was.dtype != leaf.dtype:
            logging.warning(
                "%s is declared as %s, which is not what the environment gives. It is read as %s.",
                leaf.name,
                was.dtype,
                leaf.space,
            )
    if spec.mask_leaves and not spec.masked:
        if spec.has_room_for_mask:
            reason = "this run was trained without it. A new run applies it"
        else:
            reason = f"that needs one flag for each option of {spec.action_space}"
        logging.warning("observation['%s'] is not used as a mask: %s.", MASK, reason)


def _with_floats(description: dict[str, Any], floats: dict[str, list[float]]) -> EnvSpec:
    return EnvSpec(description | {AS_FLOATS: floats} if floats else description)


def _without(description: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in description.items() if name != key}
