"""PPO under a constraint, by a Lagrange multiplier (Ray et al., 2019; Stooke et al., 2020)."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


class Multiplier(nn.Module):
    """The multiplier λ, as `value`, and the PI controller that moves it."""

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.integral = nn.Buffer(torch.tensor(float(initial)))
        self.value = nn.Buffer(torch.tensor(float(initial)))

    def move(self, cost: float, limit: float, rate: float, gain: float) -> None:
        """One step. The excess is a share of the limit, and so has no unit."""
        excess = min(max((cost - limit) / (limit or 1.0), -1.0), 1.0)
        self.integral.add_(rate * excess).clamp_(min=0)
        self.value.copy_(self.integral + gain * excess).clamp_(min=0)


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
        return [str(settings.get("cost_key", cls.cost_key))]

    def build(self) -> None:
        super().build()
        self.cost_network = self.make_actor_critic()
        taken = set(self.network.parameters())
        own = [parameter for parameter in self.cost_network.parameters() if parameter not in taken]
        self.cost_optimizer = self.make_optimizer(own)
        self.multiplier = Multiplier(self.multiplier_init)
        self.costs_so_far = np.zeros(self.n_envs)  # of the episodes under way

    def learn(self, experience: Experience, clock: Clock) -> Metrics:
        costs = self.episode_costs(experience)
        if len(costs):
            cost, limit = float(costs.mean()), float(self.cost_limit)
            self.multiplier.move(cost, limit, self.multiplier_rate, self.multiplier_gain)
        super().learn(experience, clock)
        return {"diagnostics/multiplier": self.multiplier.value.item()}

    def episode_costs(self, experience: Experience) -> np.ndarray:
        """The total cost of each episode that ends in the latest rollout."""
        rollout = experience.latest(self.n_steps)
        # Resuming may have cut episodes short since the step before it was seen.
        before = experience.end - rollout.reward.size - self.n_envs + np.arange(self.n_envs)
        self.costs_so_far[experience.column("truncated", before)] = 0
        totals = []
        costs = rollout.info[self.cost_key].reshape(rollout.reward.shape)
        ends = rollout.terminated | rollout.truncated
        for cost, ended, skipped in zip(costs, ends, rollout.skipped, strict=True):
            self.costs_so_far += cost
            totals.append(self.costs_so_far[ended & ~skipped])
            self.costs_so_far[ended] = 0
        return np.concatenate(totals)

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
        multiplier = self.multiplier.value
        return (of_reward - multiplier * of_cost) / (1 + multiplier)
