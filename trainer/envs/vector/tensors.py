"""A vector environment that gives torch tensors, and so takes its actions as tensors."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import logging


def as_arrays(nest: Any) -> Any:
    """The nest with an array on the host in place of each tensor."""
    return _converted(nest, lambda x: x.detach().cpu().numpy() if _is_tensor(x) else x)


class TensorExchange:
    """Calls a vector environment with arrays and gets arrays back, whichever kind it works in."""

    def __init__(self, env: Any, name: str) -> None:
        self._env = env
        self._name = name
        self._device: Any = None  # of its tensors, if it gives any
        self._takes_tensors: bool | None = None  # until a step has shown it
        self.go_back: Callable[[], object] = lambda: None  # to before the first step

    def reset(self, seed: int) -> Any:
        self.go_back = lambda: self._env.reset(seed=seed)
        result = self._env.reset(seed=seed)
        leaves: list[Any] = []
        _converted(result[0], leaves.append)
        self._device = next((leaf.device for leaf in leaves if _is_tensor(leaf)), None)
        return result if self._device is None else as_arrays(result)

    def reset_some(self, flags: np.ndarray) -> Any:
        """Reset the environments whose flag is set."""
        mask = self._as_tensors(flags) if self._takes_tensors else flags
        return as_arrays(self._env.reset(options={"reset_mask": mask}))

    def step(self, actions: Any) -> Any:
        if self._device is None:
            return self._env.step(actions)
        if self._takes_tensors is None:
            return as_arrays(self._first_step(actions))
        return as_arrays(
            self._env.step(self._as_tensors(actions) if self._takes_tensors else actions)
        )

    def _first_step(self, actions: Any) -> Any:
        """One on the CPU may have been written for arrays, which the first release gave it."""
        self._takes_tensors = True
        try:
            return self._env.step(self._as_tensors(actions))
        except Exception as error:
            if self._device.type != "cpu":
                raise
            logging.warning("%s fails on tensors (%r), so it gets arrays.", self._name, error)
        self._takes_tensors = False
        self.go_back()
        return self._env.step(actions)

    def _as_tensors(self, nest: Any) -> Any:
        return _converted(nest, lambda x: sys.modules["torch"].tensor(x, device=self._device))


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _converted(nest: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(nest, dict):
        return {key: _converted(value, convert) for key, value in nest.items()}
    if type(nest) in (tuple, list):
        return type(nest)(_converted(value, convert) for value in nest)
    if isinstance(nest, np.ndarray) and nest.dtype == object:  # as Gymnasium's `final_obs` is
        converted = np.empty(nest.shape, object)
        for index, value in np.ndenumerate(nest):
            converted[index] = _converted(value, convert)
        return converted
    return convert(nest)
