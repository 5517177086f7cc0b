"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer import (
    FIXED,
    Clock,
    Count,
    Experience,
    Fraction,
    Metrics,
    OnPolicy,
    Positive,
    Recurrent,
    Samples,
    Scheduled,
    check_shapes,
    configurable,
    standardized,
)


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, epsilon: float | Tensor) -> Tensor:
    """−E[min(r A, clip(r, 1 − ε, 1 + ε) A)], equation 7."""
    check_shapes(ratio=(ratio, "batch"), advantage=(advantage, "batch"))
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)  # type: ignore[arg-type]
    return -torch.min(ratio * advantage, clipped * advantage).mean()


@configurable()
class PPO(OnPolicy):
    """Proximal policy optimisation (Schulman et al., 2017): on-policy, for any kind of actions.

    It collects `n_steps` steps in each environment, estimates their advantages by GAE with
    `gae_lambda`, and makes `n_epochs` passes over them in minibatches of `batch_size`. The loss
    stops rewarding a change once an action's probability has moved by the share `clip_range`, and
    `target_kl` can end the passes early. `recurrent` gives the policy a memory.

    Choose it with `train_rl.algorithm = @PPO`, or in Python with
    `algorithm=functools.partial(trainer.PPO, n_steps=128)`. docs/algorithms.md lists its settings.
    To change its loss, subclass it and override `loss`.
    """

    batch_size: Count = 64
    n_epochs: Count = 10  # passes over a rollout
    gae_lambda: Fraction = 0.95
    clip_range: Scheduled = 0.2
    clip_range_vf: Scheduled | None = None
    target_kl: Positive | None = None
    recurrent: Recurrent = False
    recurrent_size: Annotated[Count, FIXED] = 64
    sequence_length: Count = 16  # steps that gradients flow back through the memory

    def build(self) -> None:
        self.make_network(memory=(self.recurrent, self.recurrent_size))
        self.default_eps = 1e-5
        self.optimizer = self.make_optimizer(self.network.parameters())

    def learn(self, experience: Experience, clock: Clock) -> Metrics | None:
        samples, rows = self.samples(experience, self.gae_lambda)
        length = self.sequence_length if self.recurrent else None
        for _ in range(self.n_epochs):
            batches = self.minibatches(samples, rows, self.batch_size, length)
            if self.update_each(batches, until="stopped"):
                break
        return None

    def update(self, batch: Samples[Tensor]) -> Metrics:
        loss, metrics = self.loss(batch)
        if self.target_kl is None:
            self.optimizer.step(loss)
            return metrics
        stopped = metrics["diagnostics/approx_kl"] > 1.5 * self.target_kl
        self.optimizer.step(loss, when=~stopped)
        return metrics | {"stopped": stopped}

    def loss(self, batch: Samples[Tensor]) -> tuple[Tensor, Metrics]:
        """Equation 9: the clipped loss + `vf_coef` × the value loss − `ent_coef` × the entropy."""
        distribution, value = self.network(batch.obs, batch.sequences)
        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        ratio = log_ratio.exp()
        advantage = standardized(batch.advantage) if self.normalize_advantage else batch.advantage
        policy_loss = clipped_surrogate_loss(ratio, advantage, self.clip_range)

        if self.clip_range_vf is not None:
            change = (value - batch.value).clamp(-self.clip_range_vf, self.clip_range_vf)
            value = batch.value + change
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
