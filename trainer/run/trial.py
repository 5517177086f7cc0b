"""A few real cycles of a run that will be thrown away, to see its updates run and compile."""

import collections
import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainer.accelerate.capture import Captured
from trainer.algorithms.core.learner import Learner, Metrics
from trainer.envs.spec import Obs
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.run.actor import Actor
from trainer.run.agent import Agent
from trainer.run.cycle import Cycle, OnlineCycle
from trainer.run.games.game_cycle import GameCycle
from trainer.run.live_run import LiveRun
from trainer.run.recording import Recorder
from trainer.system.signals import StopSignal

_LEAST_STEPS = 20  # vector steps that the environments really take
_STEPPING_SECONDS = 1.0  # after which they take no more
_LONGEST_WAIT = 128  # vector steps before a first update
_WAITS = ("learning_starts", "train_every")  # the settings that are cut down to that
_LEAST_UPDATES = 3  # of each learner
# The algorithm goes on a little, since some kinds of update come only now and then. The times are
# the processor's, from the last of those first updates, so that a busy machine changes nothing.
_WANTED_UPDATES = 24
_SECONDS_FOR_WANTED_UPDATES = 2.0
_SECONDS_FOR_MORE_UPDATES = 0.5
# When to give up on an update that never comes: after both of these.
_MOST_CYCLES = 8
_MOST_STEPS = 4096


def try_out(run: LiveRun, after_real_steps: Callable[[], None] = lambda: None) -> list[Captured]:
    """Collect and learn until each update has run a few times, and return the captured functions.

    It writes nothing. The run is of no use for training afterwards. An online run calls
    `after_real_steps` once, at the last moment when all its steps are the environments' own.
    """
    for learner in run.learners:
        _shorten_waits(learner)
    acting = []
    if envs := run.cycle.envs or run.eval_envs:
        obs = envs.reset(run.settings.seed)
        if run.clock.offline:
            acting.append(_play_a_little(run.agent, envs, obs))
    if isinstance(run.cycle, GameCycle):
        acting += [team.actor.captured for team in run.cycle.teams]
        _try_game(run, run.cycle, obs)
    elif run.cycle.envs:  # A new cycle, which records nothing.
        hurried = _HurriedEnvs(run.cycle.envs, after_real_steps)
        cycle = OnlineCycle(run.agent, hurried, obs, Recorder())
        acting.append(cycle.collector.actor.captured)
        _run_cycles(run, cycle)
        hurried.end_real_steps()
    else:
        _run_cycles(run, run.cycle)
    return [*acting, *(one for learner in run.learners for one in learner.captured)]


def _try_game(run: LiveRun, cycle: GameCycle, obs: Obs) -> None:
    real = cycle.envs
    cycle.envs, cycle.obs = _HurriedGames(real), obs
    try:
        _run_cycles(run, cycle)
    finally:
        cycle.envs = real


def _shorten_waits(learner: Learner) -> None:
    longest = _LONGEST_WAIT * learner.n_envs
    for name in _WAITS:
        wait = getattr(learner, name, None)
        if isinstance(wait, int) and wait > longest:
            setattr(learner, name, longest)


def _play_a_little(agent: Agent, envs: VecEnv, obs: Obs) -> Captured:
    algorithm = agent.algorithm
    actor = Actor(algorithm.policy, envs.n_envs, algorithm.setup.accelerator, deterministic=True)
    for _ in range(_LEAST_STEPS):
        obs = envs.step(actor(obs)).obs
    return actor.captured


def _run_cycles(run: LiveRun, cycle: Cycle) -> None:
    steps_each = run.agent.algorithm.cycle_steps if cycle.envs else 1
    stop = StopSignal()  # which is never armed
    with contextlib.ExitStack() as stack:
        updates = [stack.enter_context(_hurried_update(agent.algorithm)) for agent in run.agents]
        for number in range(1, max(_MOST_CYCLES, _MOST_STEPS // steps_each) + 1):
            with contextlib.suppress(_OutOfTime):
                cycle.run(stop)
            has_stepped = run.clock.offline or number * steps_each >= _LEAST_STEPS
            have_run = all(update.has_run_enough for update in updates)
            if has_stepped and have_run and all(map(_has_learned, run.agent.bonus.learners)):
                return


def _has_learned(bonus: Learner) -> bool:
    """Whether a bonus has had its updates, if it is one that gets any."""
    learns = type(bonus).update is not Learner.update and getattr(bonus, "load_from", None) is None
    return not learns or bonus.setup.clock.gradient_steps >= _LEAST_UPDATES


class _OutOfTime(Exception):
    """Ends a `learn` that has many more updates to go."""


class _HurriedUpdate:
    """An algorithm's `update`, which refuses further calls once it has had its time."""

    def __init__(self, update: Callable[..., Metrics]) -> None:
        self._update = update
        self._calls = 0
        self._started = np.inf

    @property
    def has_run_enough(self) -> bool:
        return self._calls >= _WANTED_UPDATES or self._is_out_of_time

    def __call__(self, *args: Any, **kwargs: Any) -> Metrics:
        if self._is_out_of_time:
            raise _OutOfTime
        metrics = self._update(*args, **kwargs)
        self._calls += 1
        if self._calls == _LEAST_UPDATES:
            self._started = time.process_time()
        return metrics

    @property
    def _is_out_of_time(self) -> bool:
        is_wanted = self._calls < _WANTED_UPDATES
        allowed = _SECONDS_FOR_WANTED_UPDATES if is_wanted else _SECONDS_FOR_MORE_UPDATES
        return time.process_time() - self._started > allowed


@contextlib.contextmanager
def _hurried_update(algorithm: Learner) -> Iterator[_HurriedUpdate]:
    own = algorithm.update
    hurried = algorithm.update = _HurriedUpdate(own)  # type: ignore[method-assign]
    try:
        yield hurried
    finally:
        algorithm.update = own  # type: ignore[method-assign]


class _HurriedEnvs(VecEnv):
    """Environments that, once they have had their time, repeat their last step for nothing."""

    def __init__(self, envs: VecEnv, after_real_steps: Callable[[], None]) -> None:
        self.n_envs = envs.n_envs
        self.spec = envs.spec
        self._envs = envs
        self._steps = 0
        self._seconds = 0.0
        self._repeated: Step | None = None
        self._after_real_steps: Callable[[], None] | None = after_real_steps

    def end_real_steps(self) -> None:
        if self._after_real_steps:
            self._after_real_steps()
            self._after_real_steps = None

    def step(self, action: np.ndarray) -> Step:
        if self._repeated:
            self.end_real_steps()
            return self._repeated
        started = time.monotonic()
        step = self._envs.step(action)
        self._seconds += time.monotonic() - started
        self._steps += 1
        if self._steps >= _LEAST_STEPS and self._seconds > _STEPPING_SECONDS:
            no = np.zeros(self.n_envs, bool)
            self._repeated = step._replace(
                terminated=no, truncated=no, ended=(), episodes=(), skipped=()
            )
        return step

    def reset(self, seed: int) -> Obs:
        return self._envs.reset(seed)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._envs.call(name, *args, **kwargs)

    def running_episodes(self) -> list[Episode]:
        return self._envs.running_episodes()

    def state_dict(self) -> dict[str, Any]:
        return self._envs.state_dict()

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        return self._envs.restore(state, replay)

    def close(self) -> None:
        """The run closes the real ones."""


class _HurriedGames(_HurriedEnvs):
    """Games that repeat their first steps in turn, since a single one may hold only one's move."""

    def __init__(self, envs: VecEnv) -> None:
        super().__init__(envs, lambda: None)
        self._first_steps: collections.deque[Step] = collections.deque()

    def step(self, action: np.ndarray) -> Step:
        if self._repeated:
            self._first_steps.rotate(-1)
            return self._first_steps[-1]
        step = super().step(action)
        if len(self._first_steps) < _LEAST_STEPS:
            self._first_steps.append(copy.deepcopy(step))
        return step
