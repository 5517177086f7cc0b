"""What one environment has been told since its last true reset: enough to bring a new one there."""

from collections.abc import Iterator
from typing import Any

import numpy as np

MAX_REPLAY_STEPS = 200_000


class Journal:
    """Actions as raw bytes, and between them the rare events: seeded resets and saved states."""

    def __init__(self, action_shape: tuple[int, ...], action_type: np.dtype) -> None:
        self._shape = action_shape
        self._type = action_type
        self._action_bytes = np.empty(action_shape, action_type).nbytes
        self._actions = bytearray()
        self._events: list[tuple[int, str, Any]] = []  # after how many actions; kind; its data
        self.is_whole = True

    def clear(self) -> None:
        self._actions = bytearray()
        self._events = []
        self.is_whole = True

    def add_action(self, action: bytes) -> None:
        self._actions += action
        if len(self._actions) > MAX_REPLAY_STEPS * self._action_bytes:
            self.clear()
            self.is_whole = False

    def add_event(self, kind: str, data: Any) -> None:
        self._events.append((len(self._actions) // self._action_bytes, kind, data))

    def entries(self) -> Iterator[tuple[str, Any]]:
        """Events and ('action', packed) in the order in which they happened."""
        actions = np.frombuffer(bytes(self._actions), self._type).reshape(-1, 1, *self._shape)
        done = 0
        for position, kind, data in [*self._events, (len(actions), "end", None)]:
            yield from (("action", action) for action in actions[done:position])
            yield kind, data
            done = position

    def state_dict(self) -> dict[str, Any]:
        return {
            "actions": bytes(self._actions),
            "events": list(self._events),
            "whole": self.is_whole,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._actions = bytearray(state["actions"])
        self._events = list(state["events"])
        self.is_whole = state["whole"]
