"""Neighbouring environments that one thread or process steps in turn."""

import random
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import logging

from trainer.envs.casts import CastWatch
from trainer.envs.factory import EnvFactory
from trainer.envs.outputs import ValueCheck
from trainer.envs.spec import BadOutputError
from trainer.envs.statistics import Statistics
from trainer.envs.vector.base import Episode
from trainer.envs.vector.buffers import Buffers, LastInfos
from trainer.envs.vector.slot import Slot
from trainer.envs.vector.stretch import Orders, Piece
from trainer.errors import ConfigError, RunError
from trainer.system.seeds import GLOBALS, derive_seed
from trainer.system.shortages import shortage

# What a backend asks of a group, wherever it runs: a method of `Group`, or a function whose first
# argument is one. It is called as `task(group, *args)`, and reaches a worker by its name.
GroupTask = Callable[..., Any]


class EnvError(RunError):
    """An environment raised, died, hung or returned something unusable."""


class Group:
    """Neighbouring environments, stepped in turn.

    Every error that leaves it names the environment, and holds its traceback as text.
    """

    act: Callable[[Orders], Piece]  # once `share.install` has given it a policy

    def __init__(self, factory: EnvFactory, owns_process: bool = False) -> None:
        self.factory = factory
        self._casts = CastWatch()
        self._owns_process = owns_process
        self.slots: list[Slot] = []
        self._flags_are_set = False

    def load(self) -> None:
        """Do the imports that building needs."""
        self.factory.load()

    def build(self, indices: range) -> None:
        """Build those of these environments that it does not have yet."""
        self.indices = indices
        self.load()
        for index in indices[len(self.slots) :]:
            try:
                self.slots.append(Slot(self.factory, index, self._casts))
            except Exception as error:
                raise self._explained(error, index, "while being built") from None

    def begin(
        self, seed: int, episodes: list[int], quotas: Sequence[int] | None = None
    ) -> list[dict[str, Any]]:
        """Start these episodes, and describe each environment's spec."""
        if self._owns_process:
            # Forked workers would otherwise all draw the same numbers from the global generators.
            own_seed = derive_seed(seed, GLOBALS, self.indices.start, sum(episodes))
            random.seed(own_seed)
            np.random.seed(own_seed)

        def begin(slot: Slot) -> dict[str, Any]:
            quota = None if quotas is None else quotas[slot.index]
            return slot.begin(seed, episodes[slot.index], quota).description

        return self._each(begin, "in reset")

    def attach(self, buffers: Buffers) -> None:
        """Use these buffers from now on, and write into them any episodes that `begin` started."""
        self.buffers = buffers
        rows = slice(self.indices.start, self.indices.stop)
        self._spec = buffers.spec
        self._actions = buffers.action[rows]
        self._action_bytes = self._actions[:1].nbytes
        self._flags = buffers.terminated[rows], buffers.truncated[rows]
        self._flags_are_set = True
        self._busy = memoryview(buffers.busy)  # type: ignore[arg-type]
        obs = {name: array[rows] for name, array in buffers.obs.items()}
        self._check = ValueCheck(self._spec.observations, obs)
        self._each(lambda slot: slot.attach(buffers), "in reset")
        self._check_values()

    def step(self) -> LastInfos:
        """Take the actions in the buffers. The result has an entry for each episode that ended."""
        if self._flags_are_set:
            self._flags[0].fill(False)
            self._flags[1].fill(False)
        infos = {}
        busy = self._busy
        packed = self._actions.tobytes()
        size = self._action_bytes
        start = 0
        # Not strict: an array's iterator ends by raising an error, which costs a microsecond.
        for slot, action in zip(self.slots, self._spec.unpack(self._actions), strict=False):
            slot.journal.add_action(packed[start : start + size])
            start += size
            if slot.is_resting:
                continue
            busy[slot.index] = True
            try:
                info = slot.step(action)
            except Exception as error:
                raise self._explained(error, slot.index, _position(slot, error)) from None
            busy[slot.index] = False
            if info is not None:
                infos[slot.index] = info
        self._flags_are_set = bool(infos)
        self._check_values()
        return infos

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._each(lambda slot: slot.call(name, args, kwargs), f"in {name}")

    def with_first(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        def call_if_first(slot: Slot) -> Any:
            return None if slot.index else fn(slot.layers, *args)

        return self._each(call_if_first, "in a call")[0]

    def running_episodes(self) -> list[Episode]:
        return [slot.running_episode() for slot in self.slots]

    def state_dict(self) -> list[dict[str, Any]]:
        return self._each(Slot.state_dict, "in state_dict")

    def own_states(self) -> list[Any]:
        return self._each(Slot.own_state, "in state_dict")

    def load_own_states(self, states: list[Any]) -> None:
        def load(slot: Slot) -> None:
            slot.load_own_state(states[slot.index % len(states)])

        self._each(load, "in load_state_dict")

    def statistics(self) -> list[Statistics]:
        return self._each(lambda slot: slot.normalizers.state_dict(), "in state_dict")

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        self._each(lambda slot: slot.load_statistics(statistics, frozen), "in load_state_dict")

    def restore(self, states: list[dict[str, Any]], replay: bool) -> list[str | None]:
        return self._each(lambda slot: slot.restore(states[slot.index], replay), "while resuming")

    def close(self) -> None:
        while self.slots:
            slot = self.slots.pop()
            try:
                slot.close()
            except Exception as error:  # it must not hide an earlier error, or stop the others
                logging.warning("Environment %d failed to close: %r", slot.index, error)

    def on_slot(self, slot: Slot, fn: Callable[[Slot], Any], when: str) -> Any:
        try:
            return fn(slot)
        except Exception as error:
            raise self._explained(error, slot.index, when) from None

    def _each(self, fn: Callable[[Slot], Any], when: str) -> list[Any]:
        return [self.on_slot(slot, fn, when) for slot in self.slots]

    def _check_values(self) -> None:
        if fault := self._check.fault():
            row, problem = fault
            slot = self.slots[row]
            error = BadOutputError(problem)
            raise self._explained(error, slot.index, _position(slot, error))

    def _explained(self, error: Exception, index: int, when: str) -> Exception:
        if isinstance(error, ConfigError):
            return ConfigError(error.message, error.setting)
        who = f"Environment {index} ({self.factory.name})"
        if isinstance(error, BadOutputError):
            return EnvError(f"{who} returned a bad value {when}: {error}.")
        if lack := shortage(error):
            return EnvError(f"{who} failed {when}. {lack}")
        return EnvError(
            f"{who} raised an exception {when}:\n" + "".join(traceback.format_exception(error))
        )


def _position(slot: Slot, error: Exception) -> str:
    if isinstance(error, BadOutputError):
        return f"at step {slot.length} of its episode {slot.episode + 1}"
    return f"after {slot.length} steps of its episode {slot.episode + 1}"
