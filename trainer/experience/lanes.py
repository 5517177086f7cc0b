"""Agents' transitions, which end at different times, lined up as rows of a ring."""

from typing import Any

import numpy as np

from trainer.envs.spec import MASK, Obs
from trainer.envs.vector.base import Step
from trainer.experience.ring import Experience
from trainer.experience.storage import Layout

LONGEST_WAIT = 16  # rows by which an agent may fall behind before the ring goes on without it


class Lanes:
    """A waiting room in front of a ring, each of whose columns is one agent of one environment.

    A transition is opened when its agent acts, and closed when that agent is next told anything.
    An agent's episode begins at the first row that no lane has closed. A row goes to the ring once
    every agent in play has closed it, and there the lanes without a transition are skipped. So
    agents that act at once share a row, and none waits for long.

    Args:
        experience: The ring.
        observations: The shape and dtype of each leaf.
        others: The same for 'action', and for each key of a step's `info` that the ring stores.
        depth: The most rows that can wait, which is 1 where agents act at once.
    """

    def __init__(
        self, experience: Experience, observations: Layout, others: Layout, depth: int
    ) -> None:
        self._experience = experience
        self._depth = depth
        count = experience.n_envs
        layout = {f"{side}/{k}": x for side in ("obs", "next") for k, x in observations.items()}
        layout |= others | {"reward": ((), np.dtype(np.float32))}
        layout |= dict.fromkeys(("terminated", "truncated", "real", "first"), ((), np.dtype(bool)))
        self._waiting = {
            name: np.zeros((depth + 1, count, *shape), dtype)
            for name, (shape, dtype) in layout.items()
        }
        self._info_keys = [name for name in others if name != "action"]
        self._row = np.zeros(count, np.int64)  # of each lane's open or next transition
        self.is_open = np.zeros(count, bool)
        self._is_in_play = np.zeros(count, bool)
        self._front = 0  # the first row that no lane has closed
        # The ring's current observation, which a skipped lane keeps.
        self._current = {k: np.zeros((count, *shape), t) for k, (shape, t) in observations.items()}
        if MASK in self._current:
            self._current[MASK].fill(True)
        experience.begin(self._current)

    def open(self, lanes: np.ndarray, obs: Obs, values: dict[str, np.ndarray]) -> None:
        """These lanes' agents have acted. Each array has a row for each of them.

        `values` holds the action, and whatever else of the transition is known already.
        """
        is_first = ~self._is_in_play[lanes]
        self._row[lanes[is_first]] = self._front
        self._is_in_play[lanes] = self.is_open[lanes] = True
        self._write(lanes, {f"obs/{name}": x for name, x in obs.items()} | values)
        self._waiting["first"][self._places(lanes)] = is_first

    def close(self, lanes: np.ndarray, next_obs: Obs, values: dict[str, np.ndarray]) -> None:
        """These lanes' transitions are complete. `values` holds the reward, flags and info."""
        self._write(lanes, {f"next/{name}": x for name, x in next_obs.items()} | values)
        self._waiting["real"][self._places(lanes)] = True
        self._row[lanes] += 1
        self._front = max(self._front, int(self._row[lanes].max(initial=0)))
        self.is_open[lanes] = False
        self._is_in_play[lanes] = ~(values["terminated"] | values["truncated"])

    def abandon(self, lanes: np.ndarray) -> None:
        """These lanes' episodes were lost. The ring will hold them as truncated."""
        self._is_in_play[lanes] = self.is_open[lanes] = False

    def release(self) -> bool:
        """Move the oldest row to the ring, if it is ready, and say whether it was."""
        time = self._experience.time
        if time == self._front:
            return False
        late = (self._is_in_play & (self._row == time)).nonzero()[0]
        if len(late):
            if self._front - time < self._depth:
                return False
            self._move_to_front(late)
        self._add_row(time % (self._depth + 1))
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "waiting": self._waiting,
            "row": self._row,
            "is_open": self.is_open,
            "is_in_play": self._is_in_play,
            "front": self._front,
            "current": self._current,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = state["waiting"]
        self._row = state["row"]
        self.is_open = state["is_open"]
        self._is_in_play = state["is_in_play"]
        self._front = state["front"]
        self._current = state["current"]

    def _places(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._row[lanes] % (self._depth + 1), lanes

    def _write(self, lanes: np.ndarray, values: dict[str, np.ndarray]) -> None:
        places = self._places(lanes)
        for name, array in values.items():
            self._waiting[name][places] = array

    def _move_to_front(self, lanes: np.ndarray) -> None:
        """Put these open transitions later. The rows between are skipped, as after a time limit."""
        before = self._places(lanes)
        self._row[lanes] = self._front
        for array in self._waiting.values():
            array[self._places(lanes)] = array[before]

    def _add_row(self, place: int) -> None:
        row = {name: array[place] for name, array in self._waiting.items()}
        is_real = row["real"]
        real = is_real.nonzero()[0]
        for name, current in self._current.items():
            current[real] = row[f"obs/{name}"][real]
        self._experience.begin(self._current, (is_real & row["first"]).nonzero()[0].tolist())
        for name, current in self._current.items():
            current[real] = row[f"next/{name}"][real]
        for name in ("action", "reward", "terminated", "truncated", *self._info_keys):
            row[name][~is_real] = 0
        step = Step(
            self._current,
            row["reward"],
            row["terminated"],
            row["truncated"],
            final_obs=self._current,
            ended=(row["terminated"] | row["truncated"]).nonzero()[0].tolist(),
            skipped=(~is_real).nonzero()[0].tolist(),
            info={key.removeprefix("info/"): row[key] for key in self._info_keys},
        )
        self._experience.add(row["action"], step)
        is_real.fill(False)
