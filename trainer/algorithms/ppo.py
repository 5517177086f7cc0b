"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016)."""

from typing import Annotated, Literal

import gin
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.algorithms.core.algorithm import Clock, Metrics
from trainer.algorithms.core.on_policy import OnPolicy, Samples, standardized
from trainer.config.setting_types import FIXED, Count, Fraction, Positive, Scheduled
from trainer.experience.ring import Experience


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, epsilon: float | Tensor) -> Tensor:
    """−E[min(r A, clip(r, 1 − ε, 1 + ε) A)], equation 7."""
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)  # type: ignore[arg-type]
    return -torch.min(ratio * advantage, clipped * advantage).mean()


@gin.configurable(module="trainer", denylist=["setup"])
class PPO(OnPolicy):
    batch_size: Count = 64
    n_epochs: Count = 10  # passes over a rollout
    gae_lambda: Fraction = 0.95
    clip_range: Scheduled = 0.2
    clip_range_vf: Scheduled | None = None
    target_kl: Positive | None = None
    recurrent: Annotated[bool | Literal["lstm", "gru"], FIXED] = False  # True is an LSTM
    recurrent_size: Annotated[Count, FIXED] = 64
    sequence_length: Count = 16  # steps that gradients flow back through the memory

    def build(self) -> None:
        kind = "lstm" if self.recurrent is True else self.recurrent
        self.make_network((kind, self.recurrent_size) if kind else None)
        self.default_eps = 1e-5
        self.optimizer = self.make_optimizer(self.network.parameters())
        # Sequences tile the rollout, so their length divides it.
        lengths = (n for n in range(self.sequence_length, 0, -1) if self.n_steps % n == 0)
        self._length = next(lengths) if kind else None

    def learn(self, experience: Experience, clock: Clock) -> None:
        samples, rows = self.samples(experience, self.gae_lambda)
        for _ in range(self.n_epochs):
            for batch in self.minibatches(samples, rows, self.batch_size, self._length):
                if self.update(batch).get("stopped"):
                    return

    def update(self, batch: Samples) -> Metrics:
        loss, metrics = self.loss(batch)
        if self.target_kl is None:
            self.optimizer.step(loss)
            return metrics
        stopped = metrics["diagnostics/approx_kl"] > 1.5 * self.target_kl
        self.optimizer.step(loss, when=~stopped)
        return metrics | {"stopped": stopped}

    def loss(self, batch: Samples) -> tuple[Tensor, Metrics]:
        distribution, value = self.network(batch.obs, batch.sequences)
        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        ratio = log_ratio.exp()
        advantage = standardized(batch.advantage) if self.normalize_advantage else batch.advantage
        policy_loss = clipped_surrogate_loss(ratio, advantage, self.clip_range)

        if self.clip_range_vf is not None:
            value = batch.value + (value - batch.value).clamp(
                -self.clip_range_vf, self.clip_range_vf
            )
        value_loss = F.mse_loss(value, batch.target)

        entropy = distribution.entropy().mean()
        loss = policy_loss + self.vf_coef * value_loss - self.entropy_bonus(entropy)
        return loss, {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "diagnostics/entropy": entropy,
            "diagnostics/approx_kl": (ratio - 1 - log_ratio).mean(),
            "diagnostics/clip_fraction": ((ratio - 1).abs() > self.clip_range).float().mean(),
        }
