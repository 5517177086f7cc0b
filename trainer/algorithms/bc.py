"""Behaviour cloning (Pomerleau, 1988): the policy under which the data's actions are likeliest."""

from typing import ClassVar

import gin
from torch import Tensor

from trainer.algorithms.core.algorithm import Metrics
from trainer.algorithms.core.off_policy import NOT_OFFLINE, OffPolicy
from trainer.experience.ring import Batch

_FOR_CRITICS = ["gamma", "tau", "return_steps", "critic_hidden_sizes", "critic_keys"]


@gin.configurable(module="trainer", denylist=[*NOT_OFFLINE, *_FOR_CRITICS, "share_encoder"])
class BC(OffPolicy):
    offline: ClassVar[bool] = True

    def build(self) -> None:
        self.policy = self.make_policy("stochastic")  # PPO's, which can so start from it
        self.optimizer = self.make_optimizer(self.policy.parameters())

    def update(self, batch: Batch) -> Metrics:
        loss = self.loss(batch)
        self.optimizer.step(loss)
        return {"loss/policy": loss}

    def loss(self, batch: Batch) -> Tensor:
        """−E[log π(a | s)]."""
        return -(batch.weight * self.policy(batch.obs).log_prob(batch.action)).mean()

    def held_out_losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss/held_out": -self.policy(batch.obs).log_prob(batch.action)}
