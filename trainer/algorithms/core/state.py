"""A learner's state, found by attribute, so that no algorithm has code for checkpoints.

A resumed run builds the learner anew, so a checkpoint says how it differs from a new one:

- "modules" is torch's `state_dict`: the registered parameters and buffers.
- "attributes" has every other tensor, array, generator and object with a `state_dict`, by name.
- "changes" has, for each container, module and helper, the entries that are not as they were built.
  So a number that was copied from a setting follows that setting, if it is changed on resuming.

An object's name is its path when the learner was built, such as "heads[1].weight". An entry that
holds an object holds `{"object": name}`, so that aliases come back as aliases.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from absl import logging
from torch import Tensor, nn

from trainer.algorithms.core.inventory import Inventory
from trainer.algorithms.core.learner import Learner
from trainer.algorithms.core.restoring import restore
from trainer.algorithms.core.saving import LONGEST_CONTAINER, AsBuilt, Saving, is_weight
from trainer.networks.base_optimizer import BaseOptimizer


class AlgorithmState:
    """Saves and restores a learner. Make it as soon as the learner is built."""

    def __init__(self, algorithm: Learner) -> None:
        self._algorithm = algorithm
        self._as_built = AsBuilt(Inventory(algorithm, LONGEST_CONTAINER))
        self._named: set[str] = set()  # in a warning

    def state_dict(self) -> dict[str, Any]:
        algorithm = self._algorithm
        modules = algorithm.state_dict()
        settings = [getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)]
        saving = Saving(algorithm, self._as_built, list(modules.values()), settings)
        self._warn_of(saving.lost)
        return {"modules": modules, "attributes": saving.attributes, "changes": saving.changes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Raises RuntimeError if the state is of a learner that is built differently."""
        restore(self._algorithm, self._as_built, state)

    def load_weights(self, state: dict[str, Any]) -> None:
        """Load the networks that have the same names and shapes there, but no optimiser's state."""
        saved = state["attributes"] | state["modules"]
        for weights in self._networks():
            if all(_fits(saved.get(name), tensor) for name, tensor in weights.items()):
                with torch.no_grad():
                    for name, tensor in weights.items():
                        tensor.copy_(saved[name])

    def _networks(self) -> Iterator[dict[str, Tensor]]:
        """The weights of each child module and each other module, and those of no module."""
        seen = set(self._algorithm.modules())
        for name, child in self._algorithm.named_children():
            yield weights_of(child, f"{name}.")
        for name, module in self._as_built.objects.items():
            if isinstance(module, nn.Module) and module not in seen:
                seen.update(module.modules())
                yield weights_of(module, f"{name}.")
        in_modules = {
            weight
            for module in seen - {self._algorithm}
            for weight in module.parameters(recurse=False)
        }
        for name, weight in self._as_built.objects.items():
            if is_weight(weight) and weight not in in_modules:
                yield {name: weight}

    def _warn_of(self, lost: dict[str, str]) -> None:
        new = [f"{name} ({kind})" for name, kind in lost.items() if name not in self._named]
        self._named.update(lost)
        if new:
            logging.warning(
                "Checkpoints of %s leave out %s, so a resumed run may differ. Make such an object "
                "in `build`, or keep it in one with `state_dict` and `load_state_dict`. If it "
                "need not be saved, list the attribute in its class's `not_saved`.",
                type(self._algorithm).__name__,
                ", ".join(new[:10]) + (f" and {len(new) - 10} more" if len(new) > 10 else ""),
            )


def weights_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """A module's `state_dict` without that of its optimisers."""
    return without_optimizers(module.state_dict(prefix=prefix), module, prefix)


def without_optimizers(
    state: Mapping[str, Any], module: nn.Module, prefix: str = ""
) -> dict[str, Tensor]:
    """The tensors of a `state_dict`, without those that lie where `module` has an optimiser."""
    optimizers = tuple(
        f"{prefix}{name}." if name else prefix
        for name, part in module.named_modules()
        if isinstance(part, BaseOptimizer)
    )
    return {
        name: tensor
        for name, tensor in state.items()
        if isinstance(tensor, Tensor) and not name.startswith(optimizers)
    }


def _fits(saved: Any, tensor: Tensor) -> bool:
    return isinstance(saved, Tensor) and saved.shape == tensor.shape
