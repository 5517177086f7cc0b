"""An algorithm's state, found by attribute, so that no algorithm has code for checkpoints."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.algorithms.core.learner import Learner
from trainer.networks.optimizer import Optimizer


class AlgorithmState:
    """Saves parameters and buffers; and among the algorithm's own attributes, tensors, arrays,
    generators, whatever has a `state_dict`, and the numbers that have changed since it was built.
    """

    def __init__(self, algorithm: Learner) -> None:
        self._algorithm = algorithm
        self._as_built = dict(vars(algorithm))
        self._settings = {field.name for field in dataclasses.fields(algorithm)}

    def state_dict(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for name, value in vars(self._algorithm).items():
            if isinstance(value, bool | int | float | np.number):
                if value != self._as_built.get(name):
                    attributes[name] = value
            elif name in self._settings:
                continue
            elif isinstance(value, np.random.Generator):
                attributes[name] = value.bit_generator.state
            elif isinstance(value, torch.Tensor | np.ndarray):
                attributes[name] = value
            elif hasattr(type(value), "state_dict"):
                attributes[name] = value.state_dict()
        return {"modules": self._algorithm.state_dict(), "attributes": attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._algorithm.load_state_dict(state["modules"])
        for name, saved in state["attributes"].items():
            value: Any = getattr(self._algorithm, name, None)
            if isinstance(value, np.random.Generator):
                value.bit_generator.state = saved
            elif isinstance(value, torch.Tensor) and value.shape == saved.shape:
                value.detach().copy_(saved)
            elif hasattr(type(value), "load_state_dict"):
                value.load_state_dict(saved)
            else:
                setattr(self._algorithm, name, copy.copy(saved))

    def load_weights(self, state: dict[str, Any]) -> None:
        """Load the networks that have the same names and shapes there, but no optimiser's state."""
        saved = state["modules"]
        for child, module in self._algorithm.named_children():
            wanted = _weights(module)
            found = {name: saved.get(f"{child}.{name}") for name in wanted}
            if all(x is not None and x.shape == wanted[name].shape for name, x in found.items()):
                module.load_state_dict(found, strict=False)


def _weights(module: nn.Module) -> dict[str, torch.Tensor]:
    optimizers = tuple(
        f"{name}." if name else ""
        for name, part in module.named_modules()
        if isinstance(part, Optimizer)
    )
    return {name: x for name, x in module.state_dict().items() if not name.startswith(optimizers)}
