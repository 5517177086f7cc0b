"""Soft actor-critic (Haarnoja et al., 2018), with REDQ and DroQ as its presets.

`support()` gives what an expectation over actions needs: one sample for Box actions, and every
action with its probability for discrete ones (Christodoulou, 2019). So one loss serves both.
"""

from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from trainer import (
    FIXED,
    Batch,
    Clock,
    Count,
    Metrics,
    OffPolicy,
    Positive,
    QFunctions,
    Range,
    Recurrent,
    Scheduled,
    Target,
    Temperature,
    Uniform,
    Windows,
    configurable,
    critic_metrics,
    td_loss,
)

Dropout = Annotated[float, Range(0, 0.99)]


@configurable()
class SAC(OffPolicy):
    """Soft actor-critic (Haarnoja et al., 2018): off-policy, for Box or discrete actions.

    A stochastic actor maximises the least of `n_critics` Q-functions plus its own entropy. The
    entropy's weight, `ent_coef`, is learned unless it is a number. The critics learn from replay,
    against target networks that follow them at the rate `tau`. `recurrent` gives actor and critics
    one memory, which the critics train on windows of `sequence_length` steps.

    Choose it with `train_rl.algorithm = @SAC`. docs/algorithms.md lists its settings. To change a
    loss, subclass it and override `critic_loss` or `actor_loss`.
    """

    ent_coef: Literal["auto"] | Scheduled = "auto"
    ent_coef_init: Positive = 1.0
    target_entropy: Literal["auto"] | float = "auto"
    n_critics: Annotated[Count, FIXED] = 2
    n_target_critics: Count | None = None  # drawn at random for each target; None takes all
    actor_q: Literal["min", "mean"] = "min"  # how the actor combines the critics
    policy_delay: Count = 1
    dropout: Dropout = 0.0
    layer_norm: Annotated[bool, FIXED] = False
    recurrent: Recurrent = False
    recurrent_size: Annotated[Count, FIXED] = 64
    sequence_length: Annotated[Count, FIXED] = 16  # steps that gradients flow back

    def build(self) -> None:
        self.require_actions(continuous=True, discrete=True)
        if (self.n_target_critics or 0) > self.n_critics:
            self.refuse("cannot draw more n_target_critics than it has n_critics", "n_critics")
        if self.recurrent and (self.sampler or self.return_steps > 1):
            self.refuse("takes no sampler, and no return_steps above 1, with memory", "recurrent")
        if self.recurrent and self.batch_size % self.sequence_length:
            self.refuse("needs a batch_size that sequence_length divides", "batch_size")
        self.policy = self.make_policy("soft", memory=(self.recurrent, self.recurrent_size))
        self.critic = QFunctions(
            self.recurrent_critic_features() if self.recurrent else self.critic_features(),
            self.policy.head.packed,
            self.n_critics,
            self.critic_sizes,
            self.activation,
            dropout=self.dropout,
            layer_norm=self.layer_norm,
        )
        self.critic_optimizer = self.make_optimizer(self.critic.parameters())
        self.actor_optimizer = self.make_optimizer(self.policy.own_parameters())
        self.critic_target = Target(self.critic)
        self.temperature = Temperature(
            self.policy, self.ent_coef, self.ent_coef_init, self.target_entropy, self.make_optimizer
        )

    def default_sampler(self) -> Uniform:
        return Windows(self.sequence_length) if self.recurrent else Uniform()

    def learn_from(self, batch: Batch, clock: Clock) -> Metrics:
        is_due = (clock.gradient_steps + 1) % self.policy_delay == 0
        return self.update(batch, with_actor=is_due)

    def update(self, batch: Batch[Tensor], with_actor: bool) -> Metrics:
        if self.recurrent:
            batch = self.policy.with_fresh_memory(batch, self.sequence_length)
        alpha = self.temperature()
        critic_loss, metrics = self.critic_loss(batch, alpha)
        self.critic_optimizer.step(critic_loss)
        self.critic_target.follow(self.tau)
        if with_actor:
            actor_loss, entropy = self.actor_loss(batch, alpha)
            self.actor_optimizer.step(actor_loss)
            metrics |= {"loss/actor": actor_loss, "diagnostics/entropy": entropy}
            metrics |= self.temperature.update(entropy, batch.obs)
        return metrics

    def critic_loss(self, batch: Batch[Tensor], alpha: Tensor | float) -> tuple[Tensor, Metrics]:
        """½ Σᵢ E[(Qᵢ(s, a) − y)²], where y = r + γ E[minᵢ Q′ᵢ(s′, a′) − α log π(a′ | s′)]."""
        with torch.no_grad():
            action, log_prob, probability = self.policy(batch.next_obs).support()
            members = self.critic.draw_members(self.n_target_critics)
            next_q = self.critic_target(batch.next_obs, action, members).amin(0)
            next_value = (probability * (next_q - alpha * log_prob)).sum(1)
            y = batch.reward + batch.discount * next_value
        q = self.critic(batch.obs, batch.action).squeeze(2)
        loss = 0.5 * td_loss(q, y, batch.weight)
        return loss, critic_metrics(loss, q, y)

    def actor_loss(self, batch: Batch[Tensor], alpha: Tensor | float) -> tuple[Tensor, Tensor]:
        """E[α log π(a | s) − Q(s, a)], and the entropy."""
        action, log_prob, probability = self.policy(batch.obs).support()
        q = self.critic(batch.obs, action)
        q = q.amin(0) if self.actor_q == "min" else q.mean(0)
        loss = (probability * (alpha * log_prob - q)).sum(1).mean()
        return loss, -(probability * log_prob).sum(1).mean()


@configurable()
class REDQ(SAC):
    """Randomised ensembled double Q-learning (Chen et al., 2021), a preset of SAC.

    It takes 20 updates for each environment step, and keeps them stable by drawing each target from
    a random pair out of ten critics.
    """

    n_critics: Annotated[Count, FIXED] = 10
    n_target_critics: Count | None = 2
    actor_q: Literal["min", "mean"] = "mean"
    policy_delay: Count = 20

    updates_per_step: ClassVar[float] = 20.0


@configurable()
class DroQ(SAC):
    """Dropout Q-functions (Hiraoka et al., 2022), a preset of SAC.

    It takes 20 updates for each environment step, and keeps them stable by dropout and layer
    normalisation in its two critics.
    """

    actor_q: Literal["min", "mean"] = "mean"
    policy_delay: Count = 20
    dropout: Dropout = 0.01
    layer_norm: Annotated[bool, FIXED] = True

    updates_per_step: ClassVar[float] = 20.0
