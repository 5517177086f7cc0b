"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from typing import Any, Literal

import gin
import numpy as np

from trainer.config.setting_types import Count, checked
from trainer.envs.goals import judge_goals
from trainer.errors import ConfigError
from trainer.experience.returns import steps_to_episode_end
from trainer.experience.ring import Batch, Experience
from trainer.experience.samplers import Uniform

_ACHIEVED, _DESIRED = "observation.achieved_goal", "observation.desired_goal"


@gin.configurable(module="trainer")
class Hindsight(Uniform):
    """Of every `n_sampled_goal + 1` transitions, all but one get a goal that was reached later."""

    @checked
    def __init__(
        self,
        n_sampled_goal: Count = 4,
        goal_selection_strategy: Literal["future", "final"] = "future",
    ) -> None:
        self._share, self._strategy = n_sampled_goal / (n_sampled_goal + 1), goal_selection_strategy

    def prepare(self, algorithm: Any) -> None:
        super().prepare(algorithm)
        leaves = {leaf.name: leaf for leaf in algorithm.spec.observations}
        if not {_ACHIEVED, _DESIRED} <= set(leaves):
            raise ConfigError(
                "Hindsight needs a Dict observation with arrays 'achieved_goal' and 'desired_goal'."
            )
        if self.return_steps != 1:
            raise ConfigError("Hindsight needs return_steps = 1.")
        self._with_env = algorithm.setup.with_env
        if self._with_env is None:
            raise ConfigError("Hindsight needs an evaluation environment, to judge its goals.")
        goals = np.zeros((2, *leaves[_ACHIEVED].shape), leaves[_ACHIEVED].dtype)
        self._with_env(judge_goals, goals, goals)  # so that a missing method is found now

    def sample(self, experience: Experience, size: int, progress: float = 0.0) -> Batch:
        batch = super().sample(experience, size)
        part = slice(max(round(size * self._share), 1))
        indices, flags = batch.indices[part], (experience.terminated, experience.truncated)
        ahead = steps_to_episode_end(indices, experience.end, *flags, experience.steps)
        if self._strategy == "future":
            ahead = self.rng.integers(ahead + 1)
        goal = experience.next_obs(indices + ahead * experience.n_envs)[_ACHIEVED]
        batch.obs[_DESIRED][part] = batch.next_obs[_DESIRED][part] = goal
        reward, terminated = self._with_env(judge_goals, batch.next_obs[_ACHIEVED][part], goal)
        batch.reward[part] = experience.scaled(reward)
        if terminated is not None:
            batch.discount[part] = np.where(terminated, 0, self.gamma)
        return batch
