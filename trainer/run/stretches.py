"""Collect many steps at a time, in a backend that acts for itself with the compiled policy.

The steps are the very ones that `Collector` takes singly: the same code acts, on the same noise.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trainer.accelerate.compiler.program import Program
from trainer.accelerate.noise import Noise
from trainer.accelerate.variant import Variant
from trainer.envs.vector.base import VecEnv
from trainer.envs.vector.stretch import (
    CHOICE,
    LAST_INFO,
    NOISE,
    STATE,
    Orders,
    PortablePolicy,
    Stretch,
    named,
)
from trainer.experience.batches import Steps
from trainer.experience.ring import extra_key
from trainer.networks.memory import MEMORY
from trainer.run.actor import Actor

_SECONDS = 0.5  # that a stretch should take at most, since a signal is obeyed at its end
_FIRST_LENGTH, _FASTEST_GROWTH = 2, 16
_MOST_BYTES = 32 << 20  # of a stretch's arrays


class Episodes(NamedTuple):
    """Finished episodes, in the order in which they ended."""

    step: np.ndarray  # the vector step of the stretch
    reward: np.ndarray
    length: np.ndarray
    info: dict[str, np.ndarray]  # NaN where an episode's last info lacks the key
    info_totals: dict[str, np.ndarray]


class _Compiled(NamedTuple):
    variant: Variant
    program: Program
    policy: PortablePolicy
    noise: Noise


def portable_program(variant: Variant) -> Program | None:
    """The program of a variant of acting, if it can run for some environments alone."""
    program = variant.replay.run
    return program if isinstance(program, Program) and program.row_routine else None


class Stretches:
    """Has the backend take an actor's steps, whenever that can be done."""

    def __init__(self, actor: Actor, envs: VecEnv, cycle_steps: int, extras: list[str]) -> None:
        self._actor = actor
        self._envs = envs
        self._cycle_steps = cycle_steps
        self._extras = extras
        self._compiled: _Compiled | None = None
        self._length = _FIRST_LENGTH  # It follows the measured time, and changes no result.

    def possible(self, wanted: int) -> int:
        """How many of the next `wanted` steps can be taken as a stretch now. Perhaps none."""
        variant = self._actor.captured.replayable()
        if variant is None or (compiled := self._compiled_for(variant)) is None:
            return 0
        count = min(wanted, variant.unchecked_calls, self._length, compiled.policy.most_steps)
        shortest = self._envs.shortest_stretch(compiled.policy)
        # The first checks come too close together for a stretch to fit between them.
        return count if min(self._cycle_steps, variant.calls) >= shortest else 0

    def take(self, count: int, is_stopped: Callable[[], bool]) -> tuple[Steps, Episodes]:
        """Take as many steps as `possible` allowed, or fewer once `is_stopped()`."""
        assert self._compiled
        variant, program, policy, noise = self._compiled
        started = time.perf_counter()
        drawn = {f"{NOISE}{number}": x for number, x in enumerate(noise.draw(count))}
        state = {STATE + name: tensor.numpy() for name, tensor in self._actor.state.items()}
        orders = Orders(count, math.inf, program.shared_by_rows(), drawn, state)
        stretch = Stretch(policy, orders, is_stopped)
        self._envs.act(stretch)
        if stretch.steps < count:
            noise.take_back(stretch.steps)
        self._actor.captured.count(variant, stretch.steps)
        fitting = stretch.steps * _SECONDS / (time.perf_counter() - started)
        self._length = int(np.clip(fitting, 1, _FASTEST_GROWTH * max(self._length, count)))
        self._length = min(self._length, self._cycle_steps)
        return self._results(stretch)

    def _compiled_for(self, variant: Variant) -> _Compiled | None:
        if self._compiled and self._compiled.variant is variant:
            return self._compiled
        program, draws = portable_program(variant), variant.replay.draws
        if program is None or program.row_routine is None:
            return None
        noise = {f"{NOISE}{number}": draw.dense.numpy() for number, draw in enumerate(draws)}
        arrays = self._actor.arrays | noise
        layout = {name: (array.shape[1:], array.dtype) for name, array in arrays.items()}
        observations = self._envs.spec.observation_layout().values()
        row_bytes = sum(math.prod(s) * t.itemsize for s, t in [*layout.values(), *observations])
        n_envs, threads = self._envs.n_envs, self._actor.max_threads
        most = int(np.clip(2 * _MOST_BYTES // (row_bytes * n_envs), 1, self._cycle_steps))
        policy = PortablePolicy(program.row_routine, n_envs, layout, most, threads)
        self._compiled = _Compiled(variant, program, policy, Noise(draws))
        return self._compiled

    def _results(self, stretch: Stretch) -> tuple[Steps, Episodes]:
        columns = {name: x[: stretch.steps] for name, x in stretch.columns.items()}
        ends, at_ends = stretch.ends()
        obs, final_obs = named(columns, "obs/"), named(at_ends, "final/")
        state, info = named(columns, STATE), named(columns, "info/")
        info |= {extra_key(name): state[name] for name in self._extras}
        if MEMORY in state:  # A recurrent state is one more leaf, and an episode begins with zeros.
            obs[MEMORY] = state[MEMORY]
            by_place = obs[MEMORY].reshape(-1, obs[MEMORY].shape[2])
            final_obs[MEMORY] = by_place[ends]
            by_place[ends] = 0
        flags = columns["terminated"], columns["truncated"], stretch.skipped[: stretch.steps]
        steps = Steps(columns[CHOICE], obs, columns["reward"], *flags, ends, final_obs, info)

        # An end with no length is only a wrapper's, and the game underneath goes on.
        is_real = at_ends.get("episode_length", ends) > 0
        real = {name: x[is_real] for name, x in at_ends.items() if not name.startswith("final/")}
        return steps, Episodes(
            ends[is_real] // self._envs.n_envs,
            real.get("episode_reward", ends),
            real.get("episode_length", ends),
            named(real, LAST_INFO),
            named(real, "episode_info/"),
        )
