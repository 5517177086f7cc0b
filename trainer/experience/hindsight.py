"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from typing import Literal

import gin
import numpy as np

from trainer.config.setting_types import Count, checked
from trainer.envs.goals import judge_goals
from trainer.errors import ConfigError
from trainer.experience.batches import Batch
from trainer.experience.returns import steps_to_episode_end
from trainer.experience.ring import Experience
from trainer.experience.samplers import Replaying, Uniform

_ACHIEVED, _DESIRED = "observation.achieved_goal", "observation.desired_goal"


@gin.configurable(module="trainer")
class Hindsight(Uniform):
    """A sampler that gives transitions a goal which their episode reached later (HER).

    Of every `n_sampled_goal + 1` transitions, one keeps its own goal. The new goal is the one
    reached at a random later step ('future'), or at the episode's end ('final'). It needs a Dict
    observation with 'achieved_goal' and 'desired_goal', and the environment's `compute_reward`.
    """

    @checked
    def __init__(
        self,
        n_sampled_goal: Count = 4,
        goal_selection_strategy: Literal["future", "final"] = "future",
    ) -> None:
        self._share = n_sampled_goal / (n_sampled_goal + 1)
        self._strategy = goal_selection_strategy

    def prepare(self, algorithm: Replaying) -> None:
        super().prepare(algorithm)
        leaves = {leaf.name: leaf for leaf in algorithm.spec.observations}
        if not {_ACHIEVED, _DESIRED} <= set(leaves):
            raise ConfigError(
                "Hindsight needs a Dict observation with arrays 'achieved_goal' and 'desired_goal'."
            )
        if self.return_steps != 1:
            raise ConfigError("Hindsight needs return_steps = 1.")
        if algorithm.setup.with_env is None:
            raise ConfigError("Hindsight needs an evaluation environment, to judge its goals.")
        self._with_env = algorithm.setup.with_env
        goals = np.zeros((2, *leaves[_ACHIEVED].shape), leaves[_ACHIEVED].dtype)
        self._with_env(judge_goals, goals, goals)  # so that a missing method is found now

    def sample(self, experience: Experience, size: int, progress: float = 0.0) -> Batch:
        batch = super().sample(experience, size)
        part = slice(max(round(size * self._share), 1))
        indices = batch.indices[part]
        flags = experience.terminated, experience.truncated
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
