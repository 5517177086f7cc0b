"""Step the training environments with the policy, into the ring."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from trainer.envs.spec import Obs
from trainer.envs.vector.base import Episode, VecEnv
from trainer.errors import RunError
from trainer.experience.backlog import Backlog
from trainer.experience.ring import Experience, with_extras
from trainer.networks.memory import MEMORY
from trainer.networks.policy import Policy
from trainer.run.actor import Actor
from trainer.run.agent import Agent
from trainer.run.recording import Recorder
from trainer.storage.metrics import Means
from trainer.system.signals import StopSignal

# How many returns stand for the untrained policy: the most, and once it learns, the least.
_MOST_FIRST_RETURNS, _LEAST_FIRST_RETURNS = 256, 8


def add_episodes(means: Means, prefix: str, episodes: Sequence[Episode]) -> None:
    """Log finished episodes under `prefix`, which is 'train' or 'eval'."""
    for episode in episodes:
        means.add(f"{prefix}/episode_return", episode.reward)
        means.add(f"{prefix}/episode_length", episode.length)
        for key, value in episode.info.items():
            means.add(f"{prefix}/info/{key}", value)
        for key, value in episode.info_totals.items():
            means.add(f"{prefix}/info_total/{key}", value)


class Collector:
    """Acts in the environments, a cycle at a time, and stores the steps in an agent's ring."""

    def __init__(
        self, agent: Agent, policy: Policy, envs: VecEnv, obs: Obs, recorder: Recorder
    ) -> None:
        algorithm = agent.algorithm
        self.actor = Actor(policy, envs.n_envs, algorithm.setup.accelerator, deterministic=False)
        self.position = 0  # within the cycle, which a signal can interrupt
        self.first_returns: list[float] | None = []  # None in a run that was stored without them
        self._clock = agent.clock
        self._extras = list(policy.head.extras)
        self._envs = envs
        self._obs = obs
        self._recorder = recorder
        self._experience = agent.experience
        self._means = agent.means
        self._cycle_steps = algorithm.cycle_steps
        self._backlog = Backlog(self._cycle_steps)  # the next cycle, if it is collected ahead
        # The ring's time up to which actions are uniformly random.
        self._random_until = self._experience.given + algorithm.random_steps / envs.n_envs
        self._experience.begin(self._with_memory(obs))
        recorder.begin(obs, range(envs.n_envs))

    def collect(self, stop: StopSignal) -> None:
        """Collect the rest of one cycle."""
        self.position += self._backlog.move_to(self._experience)
        for _ in self._steps_into(self._experience, self.position, stop):
            self.position += 1
        self.position = 0

    def collect_ahead(self, stop: StopSignal) -> None:
        """Collect the next cycle, leaving the ring as it is."""
        for _ in self._steps_into(self._backlog, 0, stop):
            pass

    def _steps_into(
        self, store: Experience | Backlog, first: int, stop: StopSignal
    ) -> Iterator[None]:
        """Take the cycle's vector steps from number `first` on, and yield after each."""
        actor, envs = self.actor, self._envs
        has_memory = MEMORY in actor.state
        is_float = actor.action.dtype.kind == "f"
        random_until = self._random_until - self._experience.time + first
        for position in range(first, self._cycle_steps):
            stop.check()
            actor.refresh(position)
            packed = actor(self._obs, position < random_until, position > first)
            if is_float and math.isnan(sum(packed.ravel().tolist())):
                raise RunError(
                    f"The policy's action became NaN at environment step "
                    f"{self._experience.collected:,}: an update left NaN in its weights. Try a "
                    "lower learning_rate or normalisation."
                )
            step = envs.step(packed)
            self._obs = step.obs
            self._recorder.add(packed, step)
            if self._extras:
                step = with_extras(step, {name: self._from_actor(name) for name in self._extras})
            if has_memory:
                step = step._replace(final_obs=self._with_memory(step.final_obs))
            if step.ended or step.skipped:
                actor.restart([*step.ended, *step.skipped])
                add_episodes(self._means, "train", step.episodes)
                self._keep_first_returns(step.episodes)
            if has_memory:
                step = step._replace(obs=self._with_memory(step.obs))
            store.add(actor.action, step)
            yield

    def _keep_first_returns(self, episodes: Sequence[Episode]) -> None:
        wanted = _LEAST_FIRST_RETURNS if self._clock.gradient_steps else _MOST_FIRST_RETURNS
        if self.first_returns is not None and len(self.first_returns) < wanted:
            self.first_returns += [float(one.reward) for one in episodes[:_MOST_FIRST_RETURNS]]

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
        if restarted:
            logging.warning(
                "%d of %d environments start new episodes: %s. From here the run differs from an "
                "uninterrupted one.",
                len(restarted),
                self._envs.n_envs,
                "; ".join(sorted(set(restarted.values()))),
            )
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
