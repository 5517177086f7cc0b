"""Steps that wait outside the ring, because an algorithm is reading it."""

from typing import Any

import numpy as np

from trainer.envs.vector.base import Step
from trainer.experience.ring import Experience


class Backlog:
    """Holds up to `steps` vector steps. Its arrays are made when the first one comes."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._arrays: list[np.ndarray] = []  # action, reward, the two flags, then each leaf
        self._names: list[str] = []
        self._ends: list[Any] = []  # for each step: its final observations, ended and skipped

    def __len__(self) -> int:
        return len(self._ends)

    def add(self, action: np.ndarray, step: Step) -> None:
        given = [action, step.reward, step.terminated, step.truncated, *step.obs.values()]
        if not self._arrays or len(self._arrays[0]) < self._steps:
            self._arrays = [np.empty((self._steps, *x.shape), x.dtype) for x in given]
            self._names = list(step.obs)
        for array, row in zip(self._arrays, given, strict=True):
            array[len(self._ends)] = row
        finals = {name: x.copy() for name, x in step.final_obs.items()} if step.ended else {}
        self._ends.append((finals, list(step.ended), list(step.skipped)))

    def move_to(self, experience: Experience) -> int:
        """Returns how many steps it held."""
        ends, self._ends = self._ends, []
        for time, (finals, ended, skipped) in enumerate(ends):
            action, reward, terminated, truncated, *leaves = (x[time] for x in self._arrays)
            obs = dict(zip(self._names, leaves, strict=True))
            experience.add(
                action, Step(obs, reward, terminated, truncated, finals, ended, (), skipped)
            )
        return len(ends)

    def state_dict(self) -> dict[str, Any]:
        arrays = [array[: len(self)] for array in self._arrays]
        return {"arrays": arrays, "names": self._names, "ends": self._ends}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._arrays, self._names, self._ends = state["arrays"], state["names"], state["ends"]
