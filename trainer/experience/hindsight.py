"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from typing import Literal

import gin
import numpy as np
from absl import logging

from trainer.config.setting_types import Count, checked
from trainer.envs.goals import judge_goals
from trainer.errors import ConfigError
from trainer.experience.batches import Batch
from trainer.experience.returns import steps_to_episode_end
from trainer.experience.ring import Experience
from trainer.experience.samplers import Replaying, Uniform

_ACHIEVED, _DESIRED = "observation.achieved_goal", "observation.desired_goal"
_TOLERANCE = 1e-4  # by which rounding may part a step's reward from compute_reward's
_LEAST_SPREAD = 1e-9  # of the judged rewards, as a share of their squares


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
        self._rewards = _RewardFit()
        leaves = {leaf.name: leaf for leaf in algorithm.spec.observations}
        if not {_ACHIEVED, _DESIRED} <= set(leaves):
            raise ConfigError(
                "Hindsight needs a Dict observation with arrays 'achieved_goal' and 'desired_goal'."
            )
        if algorithm.setup.with_env is None:
            raise ConfigError("Hindsight needs an evaluation environment, to judge its goals.")
        self._with_env = algorithm.setup.with_env
        goals = np.zeros((2, *leaves[_ACHIEVED].shape), leaves[_ACHIEVED].dtype)
        self._with_env(judge_goals, goals, goals)  # so that a missing method is found now

    def set_horizon(self, gamma: float, return_steps: int) -> None:
        if return_steps != 1:
            raise ConfigError("Hindsight needs return_steps = 1.")
        super().set_horizon(gamma, return_steps)

    def sample(self, experience: Experience, size: int, progress: float = 0.0) -> Batch:
        batch = super().sample(experience, size)
        part = slice(max(round(size * self._share), 1))
        indices = batch.indices[part]
        flags = experience.terminated, experience.truncated
        ahead = steps_to_episode_end(indices, experience.end, *flags, experience.steps)
        if self._strategy == "future":
            ahead = self.rng.integers(ahead + 1)
        goal = experience.next_obs(indices + ahead * experience.n_envs)[_ACHIEVED]

        # Each transition is judged for its own goal too, to compare with the reward that it got.
        achieved, own_goal = batch.next_obs[_ACHIEVED][part], batch.next_obs[_DESIRED][part]
        count = len(goal)
        judged, terminated = self._with_env(
            judge_goals, np.concatenate([achieved, achieved]), np.concatenate([goal, own_goal])
        )
        kept_goal = (batch.obs[_DESIRED][part] == own_goal).reshape(count, -1).all(1)
        given = experience.column("reward", indices)
        reward = self._rewards.as_given(judged[:count], judged[count:], given, kept_goal)

        batch.obs[_DESIRED][part] = batch.next_obs[_DESIRED][part] = goal
        batch.reward[part] = experience.scaled(reward)
        if terminated is not None:
            batch.discount[part] = np.where(terminated[:count], 0, self.gamma)
        return batch


class _RewardFit:
    """A straight line from `compute_reward`'s rewards to those that steps really gave.

    They differ where a wrapper's `step`, or the environment's own, adds a term or scales them.
    """

    def __init__(self) -> None:
        self.disagrees = False
        self.sums = (0.0,) * 5  # of 1, x, y, x² and xy, where x is judged and y is given

    def as_given(
        self, new: np.ndarray, own: np.ndarray, given: np.ndarray, is_known: np.ndarray
    ) -> np.ndarray:
        """The rewards for new goals, from those judged for the `new` and the `own` goals.

        Rows are not `is_known` where the goal moved in the step, so that `own` may be for another.
        """
        judged, real = own[is_known].astype(np.float64), given[is_known]
        terms = len(judged), judged.sum(), real.sum(dtype=float), judged @ judged, judged @ real
        self.sums = tuple(np.add(self.sums, terms).tolist())
        if not self.disagrees:
            is_off = np.abs(real - judged) > _TOLERANCE * (1 + np.abs(judged))
            if not is_off.any():
                return new
            self.disagrees = True
            logging.warning(
                "A step gave a reward of %.4g where compute_reward gives %.4g. Hindsight keeps "
                "what steps add, and scales the rest by a line that it fits to their rewards. To "
                "be exact, give the outermost wrapper that changes rewards a compute_reward.",
                real[is_off][0],
                judged[is_off][0],
            )
        count, sum_x, sum_y, sum_xx, sum_xy = self.sums
        spread = sum_xx - sum_x**2 / count
        has_slope = spread > _LEAST_SPREAD * sum_xx  # or else every judged reward was the same
        slope = (sum_xy - sum_x * sum_y / count) / spread if has_slope else 1.0
        on_line = (sum_y - slope * sum_x) / count + slope * new
        return np.where(is_known, given + slope * (new - own), on_line)
