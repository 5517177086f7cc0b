"""Steps that wait outside the ring, because an algorithm is reading it."""

from typing import Any

import numpy as np

from trainer.envs.vector.base import Step
from trainer.experience.ring import Experience


class Backlog:
    """Up to `steps` vector steps. Its arrays are made when the first one comes."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._arrays: list[np.ndarray] = []  # action, reward, the two flags, each leaf, each info
        self._names: list[str] = []  # of the leaves
        self._info_keys: list[str] = []
        self._ends: list[Any] = []  # for each step: its final observations, ended and skipped

    def __len__(self) -> int:
        return len(self._ends)

    def add(self, action: np.ndarray, step: Step) -> None:
        """Keep a copy of what `Experience.add` takes."""
        given = [action, step.reward, step.terminated, step.truncated]
        given += [*step.obs.values(), *step.info.values()]
        if not self._arrays or len(self._arrays[0]) < self._steps:
            self._arrays = [np.empty((self._steps, *x.shape), x.dtype) for x in given]
            self._names = list(step.obs)
            self._info_keys = list(step.info)
        for array, row in zip(self._arrays, given, strict=True):
            array[len(self._ends)] = row
        finals = {name: x.copy() for name, x in step.final_obs.items()} if step.ended else {}
        self._ends.append((finals, list(step.ended), list(step.skipped)))

    def move_to(self, experience: Experience) -> int:
        """Add its steps to the ring, and return how many there were."""
        ends, self._ends = self._ends, []
        for time, (finals, ended, skipped) in enumerate(ends):
            action, reward, terminated, truncated, *rest = (x[time] for x in self._arrays)
            obs = dict(zip(self._names, rest[: len(self._names)], strict=True))
            info = dict(zip(self._info_keys, rest[len(self._names) :], strict=True))
            step = Step(obs, reward, terminated, truncated, finals, ended, (), skipped, info)
            experience.add(action, step)
        return len(ends)

    def state_dict(self) -> dict[str, Any]:
        return {
            "arrays": [array[: len(self)] for array in self._arrays],
            "names": self._names,
            "info_keys": self._info_keys,
            "ends": self._ends,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._arrays = state["arrays"]
        self._names = state["names"]
        self._info_keys = state.get("info_keys", [])
        self._ends = state["ends"]
