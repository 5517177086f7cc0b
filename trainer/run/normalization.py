"""Keep the running statistics of observations and rewards, once a cycle.

The ring holds raw values and they are normalised when used, so old rows never go stale.
Observation statistics move only after learning, so an on-policy update sees the very policy that
collected its data. A dataset gives the first statistics, and offline the only ones.
"""

from typing import Any

import numpy as np
import torch

from trainer.algorithms.core.algorithm import Algorithm
from trainer.experience.returns import add_to_moments, running_returns
from trainer.experience.ring import Experience

_EPSILON, _REWARD_LIMIT = 1e-8, 10.0
_PIECE_VALUES = 1 << 20


def _prior(size: int) -> np.ndarray:
    """Counts, means and variances: a standard normal, with next to no weight."""
    return np.repeat([[1e-4], [0.0], [1.0]], size, axis=1)


def reward_scale(returns: np.ndarray) -> float:
    """One over the deviation of the discounted return, given that return's moments."""
    return float(returns[2, 0] + _EPSILON) ** -0.5


class Normalization:
    """Keeps the policy's normaliser and the ring's scale of rewards up to date."""

    def __init__(self, algorithm: Algorithm, experience: Experience, rewards: bool) -> None:
        self._algorithm = algorithm
        self._experience = experience
        self._scales_rewards = rewards
        self._normalizer = algorithm.policy.normalizer
        self._observations = {leaf.name: _prior(leaf.size) for leaf in self._normalizer.leaves}
        self._returns = _prior(1)
        self._carried = np.zeros(experience.n_envs)  # each episode's discounted return so far
        if experience.given:
            self._add_dataset()

    @property
    def reward_scale(self) -> float:
        """What rewards are multiplied by before the algorithm sees them."""
        return reward_scale(self._returns) if self._scales_rewards else 1.0

    def before_learning(self) -> None:
        if self._scales_rewards and self._experience.collected:
            self._add_rewards(self._new_indices())

    def after_learning(self) -> None:
        if self._observations and self._experience.collected:
            indices = self._new_indices()
            if self._algorithm.spec.is_of_a_team:  # where a skipped row is an absent agent's
                indices = indices[~self._experience.column("skipped", indices)]
            self._add_observations(indices)

    def state_dict(self) -> dict[str, Any]:
        return {
            "observations": self._observations,
            "returns": self._returns,
            "carried": self._carried,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_observation_statistics(state)
        self.load_reward_statistics(state)
        self._carried = state["carried"]

    def load_observation_statistics(self, state: dict[str, Any]) -> None:
        self._observations = state["observations"]

    def load_reward_statistics(self, state: dict[str, Any]) -> None:
        self._returns = state["returns"]

    def _add_dataset(self) -> None:
        experience = self._experience
        width = sum(leaf.size for leaf in self._normalizer.leaves) + 1
        size = max(_PIECE_VALUES // (width * experience.n_envs), 1) * experience.n_envs
        for first in range(0, experience.end, size):
            indices = np.arange(first, min(first + size, experience.end))
            if (used := ~experience.column("skipped", indices)).any():
                self._add_observations(indices[used])
            if self._scales_rewards:
                self._add_rewards(indices)

    def _add_rewards(self, indices: np.ndarray) -> None:
        """Add these rows' discounted returns to their moments, and scale the ring's rewards."""
        experience = self._experience
        reward, terminated, truncated = (
            experience.column(name, indices).reshape(-1, experience.n_envs)
            for name in ("reward", "terminated", "truncated")
        )
        returns = running_returns(
            self._carried, reward, terminated | truncated, self._algorithm.gamma
        )
        used = ~experience.column("skipped", indices)  # a reset step is no transition
        add_to_moments(self._returns, returns.reshape(-1, 1)[used])
        experience.reward_scale = self.reward_scale
        experience.reward_limit = _REWARD_LIMIT

    def _add_observations(self, indices: np.ndarray) -> None:
        for name, moments in self._observations.items():
            rows = self._experience.column(name, indices)
            add_to_moments(moments, rows.reshape(len(rows), -1).astype(np.float64))
            mean, scale = self._normalizer.statistics(name)
            mean.copy_(torch.from_numpy(moments[1].reshape(mean.shape)).float())
            scale.copy_(torch.from_numpy((moments[2] + _EPSILON) ** -0.5).float().view(mean.shape))

    def _new_indices(self) -> np.ndarray:
        end = self._experience.end
        return np.arange(end - self._algorithm.cycle_steps * self._experience.n_envs, end)
