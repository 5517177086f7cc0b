"""Advantage actor-critic, the synchronous form of A3C (Mnih et al., 2016)."""

from typing import Annotated

import gin
import torch.nn.functional as F
from torch import Tensor

from trainer.algorithms.core.algorithm import Clock, Metrics
from trainer.algorithms.core.on_policy import OnPolicy, Samples, standardized
from trainer.config.setting_types import FIXED, Count, Fraction, Positive, Scheduled
from trainer.experience.ring import Experience


@gin.configurable(module="trainer", denylist=["setup"])
class A2C(OnPolicy):
    learning_rate: Scheduled = 7e-4
    n_steps: Annotated[Count, FIXED] = 5
    gae_lambda: Fraction = 1.0
    normalize_advantage: bool = False
    baseline: bool = True  # False weighs each action by its return, not its advantage
    use_rms_prop: Annotated[bool, FIXED] = True
    rms_prop_eps: Positive = 1e-5

    def build(self) -> None:
        self.make_network()
        if self.use_rms_prop:
            self.default_rule = "rmsprop"
        self.default_eps = self.rms_prop_eps if self.use_rms_prop else 1e-5
        self.optimizer = self.make_optimizer(self.network.parameters())

    def learn(self, experience: Experience, clock: Clock) -> None:
        samples, rows = self.samples(experience, self.gae_lambda)
        for whole_rollout in self.minibatches(samples, rows, len(rows)):
            self.update(whole_rollout)

    def update(self, batch: Samples) -> Metrics:
        loss, metrics = self.loss(batch)
        self.optimizer.step(loss)
        return metrics

    def loss(self, batch: Samples) -> tuple[Tensor, Metrics]:
        distribution, value = self.network(batch.obs)
        weight = batch.advantage if self.baseline else batch.target
        weight = standardized(weight) if self.normalize_advantage else weight
        policy_loss = -(weight * distribution.log_prob(batch.action)).mean()
        value_loss = F.mse_loss(value, batch.target)
        entropy = distribution.entropy().mean()
        loss = policy_loss + self.vf_coef * value_loss - self.entropy_bonus(entropy)
        return loss, {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "diagnostics/entropy": entropy,
        }


@gin.configurable(module="trainer", denylist=["setup"])
class REINFORCE(A2C):
    """Williams (1992): Monte Carlo returns over long rollouts, with or without a baseline.

    The value function is learned either way, because it stands in for the rest of an episode that
    a time limit or the rollout's end cuts short.
    """

    learning_rate: Scheduled = 3e-3
    n_steps: Annotated[Count, FIXED] = 512
    max_grad_norm: Positive | None = None
    use_rms_prop: Annotated[bool, FIXED] = False
