"""Advantage-weighted regression (Peng et al., 2019)."""

import math
from typing import Annotated

import numpy as np
from torch import Tensor

from trainer.algorithms.core import losses
from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Metrics, configurable
from trainer.algorithms.core.on_policy import OnPolicy
from trainer.config.setting_types import FIXED, Count, Fraction, Positive, Scheduled
from trainer.envs.spec import Obs, take
from trainer.experience.batches import Rollout
from trainer.experience.ring import Experience


@configurable(without=["vf_coef"])
class AWR(OnPolicy):
    """Advantage-weighted regression (Peng et al., 2019), for any kind of actions.

    After each rollout it fits a value function to the λ-returns of its last `buffer_size` steps.
    It then imitates their actions, each weighted by exp(advantage / `beta`).

    Choose it with `train_rl.algorithm = @AWR`. docs/algorithms.md lists its settings.
    """

    learning_rate: Scheduled = 1e-3
    n_steps: Annotated[Count, FIXED] = 256
    buffer_size: Annotated[Count, FIXED] = 50_000
    batch_size: Count = 256
    critic_steps: Count = 200  # updates after each rollout
    actor_steps: Count = 200
    gae_lambda: Fraction = 0.95
    beta: Scheduled = 1.0
    max_weight: Positive = 20.0
    max_grad_norm: Positive | None = None

    def build(self) -> None:
        self.make_network()
        self.critic = self.network.critic
        self.policy.trains_encoder = self.policy.features is not self.critic.features
        self.critic_optimizer = self.make_optimizer(self.critic.parameters())
        self.actor_optimizer = self.make_optimizer(self.policy.own_parameters())

    def make_experience(self) -> Experience:
        return self.make_ring(max(self.buffer_size // self.n_envs, self.n_steps), "buffer_size")

    def learn(self, experience: Experience, clock: Clock) -> None:
        """Algorithm 1: fit V to λ-returns, then imitate actions in proportion to exp(A / β)."""
        data = experience.latest(experience.steps)
        rows = (~data.skipped.ravel()).nonzero()[0]
        if not len(rows):
            return
        target, _ = self._returns(data)
        for batch in self.rng.choice(rows, (self.critic_steps, self.batch_size)):
            self.update(take(data.obs, batch), target[batch])

        target, value = self._returns(data)
        advantage = target - value
        if self.normalize_advantage:
            advantage = (advantage - advantage[rows].mean()) / (advantage[rows].std() + 1e-8)
        for batch in self.rng.choice(rows, (self.actor_steps, self.batch_size)):
            self.update(take(data.obs, batch), advantage[batch], data.action[batch])

    def update(self, obs: Obs, target: Tensor, action: Tensor | None = None) -> Metrics:
        """A step of the critic towards returns, or with actions a step of the actor."""
        if action is None:
            value_loss = losses.value_loss(self.critic(obs), target)
            self.critic_optimizer.step(value_loss)
            return {"loss/value": value_loss}
        policy_loss, entropy = self.actor_loss(obs, action, advantage=target)
        self.actor_optimizer.step(policy_loss - self.entropy_bonus(entropy))
        return {"loss/policy": policy_loss, "diagnostics/entropy": entropy}

    def actor_loss(self, obs: Obs, action: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """−E[min(exp(A / β), max_weight) log π(a | s)], and the entropy."""
        distribution = self.policy(obs)
        weight = (advantage / self.beta).clamp(max=math.log(self.max_weight)).exp()
        loss = losses.likelihood_loss(distribution.log_prob(action), weight)
        return loss, distribution.entropy().mean()

    def _returns(self, data: Rollout) -> tuple[np.ndarray, np.ndarray]:
        def value_of(obs: Obs) -> np.ndarray:
            return self.infer(self.critic.forward, obs)

        value = value_of(data.obs)
        return data.returns(value, value_of, self.gamma, self.gae_lambda), value
