"""Step the training environments with the policy, into the ring."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from trainer.envs.spec import Obs
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.envs.vector.stretch import SHORTEST_STRETCH, NanActionError
from trainer.errors import RunError
from trainer.experience.backlog import Backlog
from trainer.experience.ring import Experience, with_extras
from trainer.networks.memory import MEMORY
from trainer.networks.policy import Policy
from trainer.run.actor import Actor
from trainer.run.agent import Agent
from trainer.run.recording import Recorder
from trainer.run.stretches import Stretches
from trainer.storage.metrics import Means
from trainer.system.signals import StopSignal

# How many returns stand for the untrained policy: the most, and once it learns, the least.
_MOST_FIRST_RETURNS, _LEAST_FIRST_RETURNS = 256, 8
_STEPS_BETWEEN_TRIES = 32  # taken one by one, when a stretch is not possible


def add_episodes(means: Means, prefix: str, episodes: Sequence[Episode]) -> None:
    """Log finished episodes under `prefix`, which is 'train' or 'eval'."""
    for episode in episodes:
        means.add(f"{prefix}/episode_return", episode.reward)
        means.add(f"{prefix}/episode_length", episode.length)
        for key, value in episode.info.items():
            means.add(f"{prefix}/info/{key}", value)
        for key, value in episode.info_totals.items():
            means.add(f"{prefix}/info_total/{key}", value)


def warn_of_restarts(restarted: dict[int, str], n_envs: int) -> None:
    """Say why resuming could not bring these environments back to where they were."""
    if restarted:
        logging.warning(
            "%d of %d environments start new episodes: %s. From here the run differs from an "
            "uninterrupted one.",
            len(restarted),
            n_envs,
            "; ".join(sorted(set(restarted.values()))),
        )


class Collector:
    """Acts in the environments, a cycle at a time, and stores the steps in an agent's ring."""

    def __init__(
        self, agent: Agent, policy: Policy, envs: VecEnv, obs: Obs, recorder: Recorder
    ) -> None:
        algorithm = agent.algorithm
        # The backend has no say in this, since it decides how the policy's numbers are rounded.
        is_long = algorithm.cycle_steps >= SHORTEST_STRETCH
        self.actor = Actor(policy, envs.n_envs, algorithm.setup.accelerator, False, is_long)
        self.position = 0  # within the cycle, which a signal can interrupt
        self.first_returns: list[float] | None = []  # None in a run that was stored without them
        self._clock = agent.clock
        self._extras = list(policy.head.extras)
        self._has_float_actions = self.actor.action.dtype.kind == "f"
        self._envs = envs
        self._obs = obs
        self._recorder = recorder
        self._experience = agent.experience
        self._means = agent.means
        self._cycle_steps = algorithm.cycle_steps
        self._backlog = Backlog(self._cycle_steps)  # the next cycle, if it is collected ahead
        # The ring's time up to which actions are uniformly random.
        self._random_until = self._experience.given + algorithm.random_steps / envs.n_envs
        self._stretches = None
        if self.actor.arrays and not recorder.needs_steps:
            self._stretches = Stretches(self.actor, envs, self._cycle_steps, self._extras)
        self._experience.begin(self._with_memory(obs))
        recorder.begin(obs, range(envs.n_envs))

    def collect(self, stop: StopSignal, leaves_last_step: bool = False) -> None:
        """Collect the rest of one cycle.

        With `leaves_last_step`, the workers may still be taking that one, and the ring expects it.
        """
        self.position += self._backlog.move_to(self._experience)
        end = self._cycle_steps
        while self.position < end:
            if count := self._stretch_length():
                self._take_stretch(count, stop)
            elif leaves_last_step and self.position == end - 1:
                self._start_last_step(stop)
            else:
                last = min(self.position + _STEPS_BETWEEN_TRIES, end - leaves_last_step)
                for _ in self._steps_into(self._experience, range(self.position, last), stop):
                    self.position += 1
        self.position = 0

    def collect_ahead(self, stop: StopSignal) -> None:
        """Collect the next cycle, leaving the ring as it is."""
        for _ in self._steps_into(self._backlog, range(self._cycle_steps), stop):
            pass

    def _stretch_length(self) -> int:
        """How many steps the backend can now take by itself. Perhaps none."""
        if self._stretches is None or self._experience.time < self._random_until:
            return 0
        return self._stretches.possible(self._cycle_steps - self.position)

    def _take_stretch(self, count: int, stop: StopSignal) -> None:
        assert self._stretches
        stop.check()
        try:
            steps, episodes = self._stretches.take(count, lambda: bool(stop.number))
        except NanActionError as error:
            raise self._nan_error(error.step) from None
        self._experience.add_steps(steps)
        self._obs = {name: array[-1] for name, array in steps.obs.items() if name != MEMORY}
        self.position += len(steps.reward)

        means = self._means
        means.add_all("train/episode_return", episodes.reward)
        means.add_all("train/episode_length", episodes.length)
        for key, values in episodes.info.items():
            means.add_all(f"train/info/{key}", values[~np.isnan(values)])
        for key, values in episodes.info_totals.items():
            means.add_all(f"train/info_total/{key}", values)
        for step in np.unique(episodes.step) if self._wants_first_returns else ():
            self._keep_first_returns(episodes.reward[episodes.step == step])

    def _start_last_step(self, stop: StopSignal) -> None:
        stop.check()
        envs, experience = self._envs, self._experience
        packed = self._choose(self.position, experience.time < self._random_until, goes_on=False)
        envs.start_step(packed)
        experience.expect(lambda: self._store(packed, envs.finish_step(), experience))
        self.position += 1

    def _steps_into(
        self, store: Experience | Backlog, positions: range, stop: StopSignal
    ) -> Iterator[None]:
        """Take these vector steps of the cycle one by one, and yield after each."""
        first = positions.start
        random_until = self._random_until - self._experience.time + first
        for position in positions:
            stop.check()
            packed = self._choose(position, position < random_until, goes_on=position > first)
            self._store(packed, self._envs.step(packed), store)
            yield

    def _choose(self, position: int, randomly: bool, goes_on: bool) -> np.ndarray:
        self.actor.refresh(position)
        packed = self.actor(self._obs, randomly, goes_on)
        if self._has_float_actions and math.isnan(sum(packed.ravel().tolist())):
            raise self._nan_error()
        return packed

    def _store(self, packed: np.ndarray, step: Step, store: Experience | Backlog) -> None:
        actor = self.actor
        has_memory = MEMORY in actor.state
        self._obs = step.obs
        self._recorder.add(packed, step)
        if self._extras:
            step = with_extras(step, {name: self._from_actor(name) for name in self._extras})
        if has_memory:
            step = step._replace(final_obs=self._with_memory(step.final_obs))
        if step.ended or step.skipped:
            actor.restart([*step.ended, *step.skipped])
            add_episodes(self._means, "train", step.episodes)
            self._keep_first_returns(episode.reward for episode in step.episodes)
        if has_memory:
            step = step._replace(obs=self._with_memory(step.obs))
        store.add(actor.action, step)

    def _nan_error(self, steps_ahead: int = 0) -> RunError:
        step = self._experience.collected + steps_ahead * self._envs.n_envs
        return RunError(
            f"The policy's action became NaN at environment step {step:,}: an update left NaN in "
            "its weights. Try a lower learning_rate or normalisation."
        )

    @property
    def _wants_first_returns(self) -> bool:
        wanted = _LEAST_FIRST_RETURNS if self._clock.gradient_steps else _MOST_FIRST_RETURNS
        return self.first_returns is not None and len(self.first_returns) < wanted

    def _keep_first_returns(self, returns: Iterable[float]) -> None:
        """Take the returns of one vector step's episodes, if more are wanted."""
        if self.first_returns is not None and self._wants_first_returns:
            self.first_returns += map(float, itertools.islice(returns, _MOST_FIRST_RETURNS))

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "first_returns": self.first_returns,
            "backlog": self._backlog.state_dict(),
            "policy": self.actor.state,
            "envs": self._envs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], replay: bool) -> None:
        """Called after the ring and the recorder have been loaded."""
        if "backlog" in state:
            self._backlog.load_state_dict(state["backlog"])
        self.position = state["position"]
        self.first_returns = state.get("first_returns")
        self.actor.load_state(state["policy"])
        self._obs, restarted = self._envs.restore(state["envs"], replay)
        warn_of_restarts(restarted, self._envs.n_envs)
        self.actor.restart(list(restarted))
        if restarted or not len(self._backlog):  # The environments are where the backlog ends.
            self.position += self._backlog.move_to(self._experience)
            self._experience.begin(self._with_memory(self._obs), list(restarted))
        self._recorder.carry_on(self._obs, self._envs.n_envs, restarted)

    def _with_memory(self, obs: Obs) -> Obs:
        """A recurrent policy's state is stored as one more leaf of the observation."""
        return obs | {MEMORY: self._from_actor(MEMORY)} if MEMORY in self.actor.state else obs

    def _from_actor(self, name: str) -> np.ndarray:
        """A copy of a part of the actor's state."""
        return self.actor.state[name].to("cpu", copy=True).numpy()
