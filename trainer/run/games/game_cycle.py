"""The cycle of a run with several agents."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from trainer.algorithms.core.clock import Clock
from trainer.envs.spec import Obs
from trainer.envs.vector.base import Step, VecEnv
from trainer.experience.ring import Experience
from trainer.run.collector import warn_of_restarts
from trainer.run.cycle import Cycle
from trainer.run.games.controllers import Controller, Lineup
from trainer.run.games.results import add_game_episode
from trainer.run.games.self_play import Opponents
from trainer.run.games.team import Team
from trainer.run.recording import Recorder
from trainer.storage.metrics import Means
from trainer.system.signals import StopSignal


class GameCycle(Cycle):
    """The algorithm's `cycle_steps` in every game. Each team learns as soon as it has enough.

    Where all agents act at once, that is after the last step. `clock` and `means` are the run's.
    """

    envs: VecEnv

    def __init__(
        self,
        teams: Sequence[Team],
        fixed: Sequence[Controller],
        opponents: Opponents,
        envs: VecEnv,
        obs: Obs,
        clock: Clock,
        means: Means,
        restore_envs: bool,
    ) -> None:
        super().__init__(teams[0].agent, Recorder())
        self.teams = teams
        self.envs = envs
        self.clock = clock
        self.means = means
        self.size = self.agent.algorithm.cycle_steps * envs.n_envs
        self._opponents = opponents
        self.lineup = Lineup(teams[0].game, [*teams, *fixed, *opponents.controllers], envs.n_envs)
        self.obs = obs
        self._restore_envs = restore_envs
        self._position = 0

    def run(self, stop: StopSignal) -> None:
        while self._position * self.envs.n_envs < self.size:
            started = time.perf_counter()
            self.collect(stop)
            collected = time.perf_counter()
            self.learn(stop)
            self._collect_seconds += collected - started
            self._update_seconds += time.perf_counter() - collected
        self.clock.env_steps = self.steps_taken
        self._position = 0

    def collect(self, stop: StopSignal) -> None:
        """Take one vector step."""
        stop.check()
        for team in self.teams:
            team.prepare(self.clock)
        self.lineup.refresh(self._position)
        step = self.envs.step(self.lineup(self.obs))
        self._position += 1
        self.obs = step.obs

        self._abandon(step.skipped)
        told = _before_resets(step)
        for team in self.teams:
            team.take(told)
        self.lineup.restart(step.ended)
        for episode in step.episodes:
            learners = {team.name: team.seats_played(episode.env) for team in self.teams}
            add_game_episode(self.means, "train", episode, learners)
        self._opponents.after_step(step.episodes, self.steps_taken)

    def learn(self, stop: StopSignal) -> None:
        for team in self.teams:
            team.learn_if_due(self.clock, self.steps_taken)
        self.clock.gradient_steps = sum(team.clock.gradient_steps for team in self.teams)

    @property
    def position(self) -> int:
        return self._position

    @property
    def steps_taken(self) -> int:
        return self.clock.env_steps + self._position * self.envs.n_envs

    def segments(self, ring: Experience, since: int) -> Iterable[dict[str, Any]]:
        return ring.segments(since)

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self._position,
            "means": self.means.state_dict(),
            "controllers": [controller.state_dict() for controller in self.lineup.controllers],
            "opponents": self._opponents.state_dict(),
            "envs": self.envs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
        self.means.load_state_dict(state["means"])
        for controller, own in zip(self.lineup.controllers, state["controllers"], strict=True):
            controller.load_state_dict(own)
        self._opponents.load_state_dict(state["opponents"])
        self.obs, restarted = self.envs.restore(state["envs"], self._restore_envs)
        warn_of_restarts(restarted, self.envs.n_envs)
        self._abandon(list(restarted))

    def _abandon(self, envs: Sequence[int]) -> None:
        self.lineup.restart(envs)
        for team in self.teams if envs else ():
            team.abandon(envs)


def _before_resets(step: Step) -> Obs:
    """What the step told the agents, which where it ended a game is the final observation."""
    if not step.ended:
        return step.obs
    told = {name: values.copy() for name, values in step.obs.items()}
    for name, values in told.items():
        values[step.ended] = step.final_obs[name][step.ended]
    return told
