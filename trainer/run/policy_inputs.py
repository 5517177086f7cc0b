"""From observations, masks and actions as a user has them, to the arrays that networks take."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trainer.envs.casts import CastWatch
from trainer.envs.spaces import Leaf
from trainer.envs.spec import EnvSpec, Obs, allows_an_action, as_mask, pick_leaf


def batch_of(observations: Any, spec: EnvSpec, names: Collection[str], casts: CastWatch) -> Obs:
    """The named leaves, each as [batch, ...].

    `observations` is a list of them, or a batch in the form that a vector environment gives.
    """
    batch = {}
    for leaf in spec.observations:
        if leaf.name in names:
            rows = _rows(observations, leaf)
            if not np.isfinite(rows).all():
                raise ValueError("The observation holds NaN or an infinity.")
            batch[leaf.name] = casts.checked(rows, leaf).astype(leaf.dtype)
    if len(sizes := {len(rows) for rows in batch.values()}) > 1:
        raise ValueError(f"The parts of the batch have different lengths: {sorted(sizes)}.")
    return batch


def masks_of(masks: Sequence[Any], spec: EnvSpec, count: int) -> np.ndarray:
    """The masks of `count` observations, as [batch, option]."""
    if len(masks) != count:
        raise ValueError(f"There are {len(masks)} action masks for {count} observations.")
    flags = np.stack([as_mask(mask, spec.choices) for mask in masks])
    if not allows_an_action(flags, spec.choices).all():
        raise ValueError("The action mask allows no action.")
    return flags


def packed_action(action: Any, spec: EnvSpec) -> np.ndarray:
    """One action of the environment's, as a packed batch of one."""
    entries = []
    for leaf in spec.actions:
        values = pick_leaf(action, leaf)
        values_as_stored = values.astype(leaf.dtype)
        is_inside = (leaf.low <= values_as_stored) & (values_as_stored <= leaf.high)
        if leaf.kind == "discrete":
            is_inside &= values == values_as_stored
            values = values - leaf.low
        if not is_inside.all():
            raise ValueError(f"The action {action} is not in {spec.action_space}.")
        entries.append(values.ravel())
    shape, dtype = spec.action_layout()
    return np.concatenate(entries).astype(dtype).reshape(1, *shape)


def _rows(observations: Any, leaf: Leaf) -> np.ndarray:
    if isinstance(observations, list):
        if not observations:
            raise ValueError("The batch holds no observation.")
        return np.stack([pick_leaf(observation, leaf) for observation in observations])
    try:
        rows = np.asarray(leaf.pick(observations))
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"{leaf.name} is missing from the batch.") from None
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"{leaf.name} does not hold numbers.")
    if not rows.ndim or not len(rows) or rows.shape[1:] != leaf.shape:
        raise ValueError(
            f"{leaf.name} has shape {rows.shape}, but a batch has one or more rows of shape "
            f"{leaf.shape}. For a single observation, use act."
        )
    return rows
