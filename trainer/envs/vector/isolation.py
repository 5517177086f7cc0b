"""Find out whether two environments in one process disturb each other.

They do if they are one object, or if their simulator has one world for each process. Two spare
environments play the same seeds and actions in turn, and interleaved. They disturb each other if
some number that they return is always higher one way than the other. Noise does not pass that
test, and most environments are cleared by the first pair of trials.
"""

import contextlib
import itertools
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from trainer.envs.factory import EnvFactory
from trainer.envs.spec import MASK, EnvSpec
from trainer.envs.vector.buffers import Buffers
from trainer.envs.vector.group import Group
from trainer.errors import ConfigError, RunError
from trainer.system.threads import JobThread

SETTING = "train_rl.one_env_per_process"
_LEAST_STEPS, _MOST_STEPS = 8, 256  # of a trial
_SECONDS_FOR_MORE_STEPS = 0.015
_MOST_ENTRIES = 1024  # of a leaf, that are compared one by one
_FALSE_ALARM = 1e-6  # the chance that noise passes for a disturbance


def disturb_each_other(factory: EnvFactory, threaded: bool = False) -> bool | None:
    """Whether two of the factory's environments do, or None if they fail however they are played.

    If `threaded`, each environment lives in a thread of its own. It seeds the global generators.
    """
    with contextlib.ExitStack() as stack:
        spares = [_Spare(factory, index, JobThread() if threaded else None) for index in (0, 1)]
        for spare in spares:
            stack.callback(spare.close)
        try:
            for spare in spares:
                spare.build()
            if spares[0].objects & spares[1].objects:
                return True
            for space in spares[0].spaces:
                if any(space is other for other in spares[1].spaces):
                    for spare in spares:
                        spare.shared_spaces.append(space)
            steps = spares[0].affordable_steps()
        except (ConfigError, RunError):
            return None
        return _trials_differ(spares, steps)


def in_worker(group: Group, threaded: bool = False) -> bool | None:
    """The task that asks `disturb_each_other` in a group's process, and leaves the group empty."""
    group.close()
    return disturb_each_other(group.factory, threaded)


def refusal(factory: EnvFactory, problem: str, advice: str) -> ConfigError:
    """The error for environments that each need a process, where they cannot have one."""
    if factory.one_per_process:
        return ConfigError(f"{SETTING} is True, but {problem}. {advice}", SETTING)
    return ConfigError(
        f"Two {factory.name} environments in one process disturb each other: they are one object, "
        f"or share one simulator or other state. But {problem}. {advice} If the sharing is meant, "
        f"set {SETTING} = False."
    )


def _trials_differ(spares: list["_Spare"], steps: int) -> bool | None:
    """Repeat both trials until every number's two ranges overlap, or chance is ruled out."""
    order = random.Random(0)  # shuffled, so that no rhythm of the environment's own can match it
    size = 2 * (steps + 1) * spares[0].width
    low, high = np.full((2, size), np.inf), np.full((2, size), -np.inf)
    for repeats in itertools.count(1):
        for way in order.sample(range(2), 2):
            try:
                seen = np.concatenate(list((_in_turn, _interleaved)[way](spares, steps)))
            except (ConfigError, RunError):
                seen = np.full(size, np.inf)
            low[way] = np.minimum(low[way], seen)
            high[way] = np.maximum(high[way], seen)
        if np.isposinf(low).all():
            return None
        if not ((high[0] < low[1]) | (high[1] < low[0])).any():
            return False
        if 2 * size / math.comb(2 * repeats, repeats) < _FALSE_ALARM:
            break
    return True


def _in_turn(spares: list["_Spare"], steps: int) -> Iterator[np.ndarray]:
    for spare in spares:
        yield from spare.play(steps)


def _interleaved(spares: list["_Spare"], steps: int) -> Iterator[np.ndarray]:
    """As `_in_turn`, and in its order, but each takes one step at a time."""
    pairs = list(zip(*(spare.play(steps) for spare in spares), strict=True))
    for own in zip(*pairs, strict=True):
        yield from own


class _Spare:
    """An environment that is built only to be tried."""

    def __init__(self, factory: EnvFactory, index: int, thread: JobThread | None) -> None:
        self._group = Group(factory)
        self._index = index
        self._thread = thread
        self.shared_spaces: list[Any] = []  # which both hold, and so their generators too

    def build(self) -> None:
        self._run(self._group.build, range(self._index, self._index + 1))
        layers = self._group.slots[0].layers
        self.objects = {id(layer) for layer in layers}
        held = (getattr(layers[-1], name, None) for name in ("observation_space", "action_space"))
        self.spaces = [space for space in held if isinstance(space, gym.Space)]

    def affordable_steps(self) -> int:
        """Play a little, to see how many steps a trial may have, and how many numbers each."""
        playing = self.play(_MOST_STEPS)
        self.width = len(next(playing))
        deadline = time.perf_counter() + _SECONDS_FOR_MORE_STEPS
        for steps, _ in enumerate(playing, 1):
            if time.perf_counter() > deadline:
                return max(steps, _LEAST_STEPS)
        return _MOST_STEPS

    def play(self, steps: int) -> Iterator[np.ndarray]:
        """Reset and take random steps, the same every time. Yields the numbers of each."""
        group = self._group
        self._seed_shared(self._index)
        (description,) = self._run(group.begin, 0, [0, 0])
        buffers = Buffers(EnvSpec(description), 2)
        self._run(group.attach, buffers)
        yield self._numbers(buffers)
        rng = np.random.default_rng(self._index)
        for step in range(1, steps + 1):
            mask = buffers.obs[MASK][self._index] if buffers.spec.masked else None
            buffers.action[self._index] = _random_action(buffers.spec, mask, rng)
            self._seed_shared(2 * step + self._index)
            self._run(group.step)
            yield self._numbers(buffers)

    def close(self) -> None:
        self._run(self._group.close)
        if self._thread:
            self._thread.close()

    def _seed_shared(self, seed: int) -> None:
        """Drawing from the same generators is no disturbance, so each call finds them alike."""
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        for space in self.shared_spaces:
            space.seed(seed)

    def _numbers(self, buffers: Buffers) -> np.ndarray:
        row = self._index
        parts: list[Any] = [[buffers.reward[row], buffers.terminated[row], buffers.truncated[row]]]
        for leaf in buffers.obs.values():
            entries = leaf[row, ...].ravel()
            if len(entries) > _MOST_ENTRIES:
                starts = np.linspace(0, len(entries), _MOST_ENTRIES, endpoint=False, dtype=int)
                entries = np.add.reduceat(entries, starts, dtype=np.float64)
            parts.append(entries)
        return np.concatenate(parts, dtype=np.float64)

    def _run(self, fn: Callable[..., Any], *args: Any) -> Any:
        return self._thread.submit(fn, *args).result() if self._thread else fn(*args)


def _random_action(spec: EnvSpec, mask: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """A legal packed action. Those of a Box lie within 1 of the point that is nearest to zero."""
    entries: list[Any] = []
    first_option = 0
    for leaf in spec.actions:
        if leaf.kind == "box":
            centre = np.clip(0.0, leaf.low, leaf.high)
            low, high = np.maximum(leaf.low, centre - 1), np.minimum(leaf.high, centre + 1)
            entries.extend(np.ravel(low + (high - low) * rng.random(leaf.shape)))
            continue
        for count in leaf.counts:
            options = slice(first_option, first_option + count)
            legal = range(count) if mask is None else np.flatnonzero(mask[options])
            entries.append(legal[int(rng.random() * len(legal))])
            first_option += count
    return np.reshape(entries, spec.action_layout()[0])
