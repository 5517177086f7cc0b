"""PPO under a constraint, by a Lagrange multiplier (Ray et al., 2019; Stooke et al., 2020)."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from trainer import (
    FIXED,
    PPO,
    Clock,
    Experience,
    Metrics,
    NonNegative,
    Samples,
    Scheduled,
    configurable,
    standardized,
)


@configurable()
class LagrangianPPO(PPO):
    """PPO that keeps the mean of an episode's total `info[cost_key]` under `cost_limit`.

    A second critic learns the cost, and the policy follows the advantage (A − λ A_cost) / (1 + λ).
    The multiplier λ rises while episodes cost more than the limit, and falls to 0 while they cost
    less. The limit holds on average once training has settled, and not in every episode.

    Choose it with `train_rl.algorithm = @LagrangianPPO`. docs/algorithms.md lists its settings.
    """

    cost_key: Annotated[str, FIXED] = "cost"
    cost_limit: Scheduled = 25.0
    multiplier_init: NonNegative = 0.0
    multiplier_rate: NonNegative = 0.05  # the integral gain of a PI controller
    multiplier_gain: NonNegative = 0.5  # and its proportional gain, which damps swings

    @classmethod
    def needed_info_keys(cls, settings: Mapping[str, Any]) -> Sequence[str]:
        return [settings.get("cost_key", cls.cost_key)]

    def build(self) -> None:
        super().build()
        self.cost_network = self.make_actor_critic()
        taken = set(self.network.parameters())
        own = [parameter for parameter in self.cost_network.parameters() if parameter not in taken]
        self.cost_optimizer = self.make_optimizer(own)
        self.multiplier = self.integral = self.multiplier_init
        self.costs_so_far = np.zeros(self.n_envs)  # of the episodes under way

    def learn(self, experience: Experience, clock: Clock) -> Metrics:
        costs = self.episode_costs(experience.latest(self.n_steps))
        if len(costs):
            self.move_multiplier(float(costs.mean()))
        super().learn(experience, clock)
        return {"diagnostics/multiplier": self.multiplier}

    def episode_costs(self, rollout: Any) -> np.ndarray:
        """The total cost of each episode that ends in this rollout."""
        totals = []
        costs = rollout.info[self.cost_key].reshape(rollout.reward.shape)
        ends = rollout.terminated | rollout.truncated
        for cost, ended, skipped in zip(costs, ends, rollout.skipped, strict=True):
            self.costs_so_far += cost
            totals.append(self.costs_so_far[ended & ~skipped])
            self.costs_so_far[ended] = 0
        return np.concatenate(totals)

    def move_multiplier(self, mean_cost: float) -> None:
        """One step of the controller. The excess is a share of the limit, and so has no unit."""
        limit = float(self.cost_limit)
        excess = min(max((mean_cost - limit) / max(abs(limit), 1e-8), -1.0), 1.0)
        self.integral = max(self.integral + self.multiplier_rate * excess, 0.0)
        self.multiplier = max(self.integral + self.multiplier_gain * excess, 0.0)

    def estimate_cost(self, obs: dict[str, Any]) -> Tensor:
        """The discounted cost that is still to come."""
        return self.cost_network(obs)[1]

    def samples(self, experience: Experience, lam: float) -> tuple[Samples, np.ndarray]:
        """PPO's samples, with the cost's λ-returns and advantages among their extras."""
        samples, rows = super().samples(experience, lam)
        rollout = experience.latest(self.n_steps)
        costs = rollout._replace(reward=rollout.info[self.cost_key].reshape(rollout.reward.shape))
        value_of = functools.partial(self.infer, self.estimate_cost)
        value = value_of(rollout.obs)
        target = costs.returns(value, value_of, self.gamma, lam)
        extras = {"cost_target": target, "cost_advantage": target - value}
        extras["multiplier"] = np.full_like(target, self.multiplier)
        return samples._replace(extras={**samples.extras, **extras}), rows

    def update(self, batch: Samples[Tensor]) -> Metrics:
        metrics = super().update(batch._replace(advantage=self.advantage(batch)))
        _, cost_value = self.cost_network(batch.obs, batch.sequences)
        cost_loss = F.mse_loss(cost_value, batch.extras["cost_target"])
        self.cost_optimizer.step(cost_loss)
        return metrics | {"loss/cost_value": cost_loss}

    def advantage(self, batch: Samples[Tensor]) -> Tensor:
        """(A − λ A_cost) / (1 + λ). With `normalize_advantage`, both are standardised first."""
        of_reward, of_cost = batch.advantage, batch.extras["cost_advantage"]
        if self.normalize_advantage:
            of_reward, of_cost = standardized(of_reward), standardized(of_cost)
        multiplier = batch.extras["multiplier"]
        return (of_reward - multiplier * of_cost) / (1 + multiplier)
