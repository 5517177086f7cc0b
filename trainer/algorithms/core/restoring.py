"""Bring a newly built learner to a saved state, in place. `state.py` describes the format."""

import collections
import random
from typing import Any

import numpy as np
import torch
from absl import logging
from torch import Tensor, optim

from trainer.accelerate.python_state.values import same
from trainer.algorithms.core.inventory import GENERATORS, SEQUENCES, Kind, items
from trainer.algorithms.core.learner import Learner
from trainer.algorithms.core.saving import MAKEABLE, AsBuilt, entries_of


def restore(learner: Learner, built: AsBuilt, state: dict[str, Any]) -> None:
    """Raises RuntimeError if the state is of a learner that is built differently."""
    _require_same_optimizers(learner, built, state)
    restoring = _Restoring(built, state, learner.setup.accelerator.device)
    for name, change in state.get("changes", {}).items():
        restoring.apply(name, change)
    learner.load_state_dict(state["modules"])
    for name, saved in state["attributes"].items():
        if not restoring.load(name, saved):
            if "changes" in state and not name.isidentifier():
                restoring.missing.add(name)
            else:  # which is also how release 0.1 stored numbers
                setattr(learner, name, saved)
    if restoring.missing:
        logging.warning(
            "The checkpoint has state for %s, which %s no longer builds in that form.",
            ", ".join(sorted(restoring.missing)),
            type(learner).__name__,
        )


class _Restoring:
    """Finds or makes the object behind each name, and puts saved values into it."""

    def __init__(self, built: AsBuilt, state: dict[str, Any], device: str) -> None:
        self.missing: set[str] = set()
        self._objects = dict(built.objects)
        self._kinds = built.kinds
        self._device = device
        self._loaded: set[str] = set()
        for name, change in state.get("changes", {}).items():
            if change.get("is_new"):
                self._objects[name] = self._placed(state["attributes"][name], change["on_cpu"])
                self._loaded.add(name)
            elif name not in built.objects and name.endswith(" (new)"):
                self._objects[name] = _make(change)

    def apply(self, name: str, change: dict[str, Any]) -> None:
        holder = self._objects.get(name)
        if holder is None or (name and type(holder).__name__ != change["type"]):
            self.missing.add(name)
            return
        removed = self._decode_each(change.get("removed", ()))
        assigned = dict(self._decode_each(change.get("assigned", ())))
        # An equal number stays the object that it is, by which optimisers follow a new rate.
        present = entries_of(holder, self._kinds.get(name, Kind.UNKNOWN))
        for key, value in assigned.items():
            if type(value) is float and same(present.get(key), value):
                assigned[key] = present[key]
        if isinstance(holder, (*SEQUENCES, dict, set)) and self._kinds.get(name) is not Kind.OBJECT:
            kept = {} if change.get("cleared") else items(holder)
            for key in removed:
                kept.pop(key, None)
            _refill(holder, kept | assigned)
            return
        for key in removed:
            if hasattr(holder, key):
                delattr(holder, key)
        for key, value in assigned.items():
            _assign(holder, key, value)

    def load(self, name: str, saved: Any) -> bool:
        """Whether there was an object of that name to load it into."""
        target = self._objects.get(name)
        if name in self._loaded:
            return True
        if isinstance(target, GENERATORS):
            _set_generator_state(target, saved)
        elif isinstance(target, Tensor | np.ndarray):
            return _copy(saved, target)
        elif hasattr(type(target), "load_state_dict"):
            target.load_state_dict(saved)  # type: ignore[union-attr]
        else:
            return False
        return True

    def _decode_each(self, values: list[Any]) -> list[Any]:
        """Leaves out those that refer to an object which is not built any more."""
        decoded = []
        for value in values:
            try:
                decoded.append(self._decode(value))
            except KeyError as error:
                self.missing.add(error.args[0])
        return decoded

    def _decode(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._decode(item) for item in value)
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return value["tensor"].to(self._device, copy=True)
        return self._objects[value["object"]]

    def _placed(self, array: Tensor | np.ndarray, was_on_cpu: bool) -> Tensor | np.ndarray:
        if isinstance(array, np.ndarray):
            return array.copy()
        return array.detach().to("cpu" if was_on_cpu else self._device, copy=True)


def _require_same_optimizers(learner: Learner, built: AsBuilt, state: dict[str, Any]) -> None:
    """The state of one kind of optimiser means nothing to another."""
    changes = state.get("changes", {})
    for name, optimizer in built.objects.items():
        if not isinstance(optimizer, optim.Optimizer):
            continue
        ours = type(optimizer).__name__
        was_flat = f"{name.rpartition('.optimizers[')[0]}.first_moment" in state["modules"]
        theirs = "trainer.Optimizer" if was_flat else changes.get(name, {}).get("type", ours)
        if theirs != ours:
            raise RuntimeError(
                f"{type(learner).__name__}.{name.partition('.optimizers[')[0]} is {ours} here, "
                f"and was {theirs}. To change the optimiser, start a new run with --init_from."
            )


def _make(change: dict[str, Any]) -> Any:
    made = MAKEABLE[change["type"]]
    if made is collections.deque:
        return made(maxlen=change["maxlen"])
    if "factory" in change:
        return made(MAKEABLE[change["factory"]])
    return made()


def _refill(container: Any, contents: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents[index] for index in sorted(contents))


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, Tensor | torch.nn.Module):
        setattr(holder, name, value)
    else:  # also in a frozen dataclass
        object.__setattr__(holder, name, value)


def _copy(saved: Any, target: Tensor | np.ndarray) -> bool:
    """Whether it fits. Equal values are not written, since the target may be read-only."""
    if isinstance(target, Tensor):
        if not isinstance(saved, Tensor) or saved.shape != target.shape:
            return False
        if not torch.equal(saved.cpu(), target.cpu()):
            target.detach().copy_(saved)
        return True
    if not isinstance(saved, np.ndarray) or (saved.shape, saved.dtype) != (
        target.shape,
        target.dtype,
    ):
        return False
    if not np.array_equal(saved, target):
        target[...] = saved
    return True


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
