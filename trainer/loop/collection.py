"""Step the training environments with the policy, into the ring."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging

from trainer.algorithms.core.algorithm import Algorithm
from trainer.envs.spec import Obs
from trainer.envs.vector.base import Episode, VecEnv
from trainer.errors import RunError
from trainer.experience.backlog import Backlog
from trainer.experience.ring import Experience
from trainer.loop.acting import Actor
from trainer.loop.recording import Recording
from trainer.networks.memory import MEMORY
from trainer.networks.policy import Policy
from trainer.storage.metrics import Means
from trainer.system.signals import StopSignal


def add_episodes(means: Means, prefix: str, episodes: Sequence[Episode]) -> None:
    for episode in episodes:
        means.add(f"{prefix}/episode_return", episode.reward)
        means.add(f"{prefix}/episode_length", episode.length)
        for key, value in episode.info.items():
            means.add(f"{prefix}/info/{key}", value)


class Collector:
    def __init__(
        self,
        algorithm: Algorithm,
        envs: VecEnv,
        experience: Experience,
        obs: Obs,
        recording: Recording | None = None,
        policy: Policy | None = None,
    ) -> None:
        """`policy` acts in place of the algorithm's own."""
        policy = policy or algorithm.policy
        self._envs, self._experience, self._obs, self._recording = envs, experience, obs, recording
        self._means = algorithm.setup.means
        self._steps, self._random_until = (
            algorithm.cycle_steps,
            experience.given + algorithm.random_steps / envs.n_envs,
        )
        self.actor = Actor(policy, envs.n_envs, algorithm.setup.accelerator, False)
        self.position = 0  # within the cycle, which a signal can interrupt
        self.backlog = Backlog(self._steps)  # the next cycle, if it is collected ahead
        experience.begin(self._with_memory(obs))
        if recording:
            recording.begin(obs, range(envs.n_envs))

    def collect(self, stop: StopSignal) -> None:
        """The rest of one cycle."""
        self.position += self.backlog.move_to(self._experience)
        for _ in self._steps_into(self._experience, self.position, stop):
            self.position += 1
        self.position = 0

    def collect_ahead(self, stop: StopSignal) -> None:
        """The next cycle, leaving the ring as it is."""
        for _ in self._steps_into(self.backlog, 0, stop):
            pass

    def _steps_into(
        self, store: Experience | Backlog, first: int, stop: StopSignal
    ) -> Iterator[None]:
        actor, envs, experience = self.actor, self._envs, self._experience
        has_memory, is_float = MEMORY in actor.state, actor.action.dtype.kind == "f"
        random_until = self._random_until - experience.time + first
        for position in range(first, self._steps):
            stop.check()
            actor.refresh(position)
            packed = actor(self._obs, position < random_until, position > first)
            if is_float and math.isnan(sum(packed.ravel().tolist())):
                raise RunError(
                    f"The policy's action became NaN at environment step "
                    f"{experience.collected:,}: an update left NaN in its weights. Try a lower "
                    "learning_rate or normalisation."
                )
            step = envs.step(packed)
            self._obs = step.obs
            if self._recording:
                self._recording.add(packed, step)
            if has_memory:
                step = step._replace(final_obs=self._with_memory(step.final_obs))
            if step.ended or step.skipped:
                actor.restart([*step.ended, *step.skipped])
                add_episodes(self._means, "train", step.episodes)
            if has_memory:
                step = step._replace(obs=self._with_memory(step.obs))
            store.add(actor.action, step)
            yield

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "backlog": self.backlog.state_dict(),
            "policy": self.actor.state,
            "envs": self._envs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], replay: bool) -> None:
        """After the ring and the recording have been loaded."""
        if "backlog" in state:
            self.backlog.load_state_dict(state["backlog"])
        self.position = state["position"]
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
        if restarted or not len(self.backlog):  # The environments are where the backlog ends.
            self.position += self.backlog.move_to(self._experience)
            self._experience.begin(self._with_memory(self._obs), list(restarted))
        if self._recording:
            self._recording.carry_on(self._obs, self._envs.n_envs, restarted)

    def _with_memory(self, obs: Obs) -> Obs:
        memory = self.actor.state.get(MEMORY)
        return obs if memory is None else obs | {MEMORY: memory.to("cpu", copy=True).numpy()}
