"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in place of target networks."""

from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from trainer import (
    FIXED,
    Batch,
    Clock,
    Count,
    CountOrZero,
    Fraction,
    Metrics,
    OffPolicy,
    Positive,
    QFunctions,
    Scheduled,
    Sizes,
    Temperature,
    configurable,
    critic_metrics,
    td_loss,
)

BETAS = (0.5, 0.999)


@configurable(without=["tau"])
class CrossQ(OffPolicy):
    """CrossQ (Bhatt et al., 2024): off-policy, for Box actions.

    It is SAC with no target networks. Batch renormalisation keeps the critics stable instead: they
    take a batch's transitions and their successors in one pass, so both have the same statistics.

    Choose it with `train_rl.algorithm = @CrossQ`. docs/algorithms.md lists its settings.
    """

    learning_rate: Scheduled = 1e-3
    critic_hidden_sizes: Sizes | None = (1024, 1024)
    ent_coef: Literal["auto"] | Scheduled = "auto"
    ent_coef_init: Positive = 1.0
    target_entropy: Literal["auto"] | float = "auto"
    n_critics: Annotated[Count, FIXED] = 2
    policy_delay: Count = 3
    batch_norm_momentum: Annotated[Fraction, FIXED] = 0.01
    batch_norm_eps: Annotated[Positive, FIXED] = 1e-3
    renorm_warmup_steps: Annotated[CountOrZero, FIXED] = 100_000

    needs_box_actions: ClassVar[bool] = True

    def build(self) -> None:
        self.require_actions(continuous=True)
        if self.batch_size < 2:
            self.refuse("needs a batch_size of at least 2, for its statistics", "batch_size")
        batch_norm = {
            "momentum": self.batch_norm_momentum,
            "eps": self.batch_norm_eps,
            "warmup": self.renorm_warmup_steps,
        }
        self.policy = self.make_policy("soft", batch_norm=batch_norm)
        self.critic = QFunctions(
            self.critic_features(),
            self.policy.head.packed,
            self.n_critics,
            self.critic_sizes,
            self.activation,
            batch_norm=batch_norm,
        )
        self.critic_optimizer = self.make_optimizer(self.critic.parameters(), betas=BETAS)
        self.actor_optimizer = self.make_optimizer(self.policy.own_parameters(), betas=BETAS)
        self.temperature = Temperature(
            self.policy, self.ent_coef, self.ent_coef_init, self.target_entropy, self.make_optimizer
        )

    def learn_from(self, batch: Batch, clock: Clock) -> Metrics:
        is_due = (clock.gradient_steps + 1) % self.policy_delay == 0
        return self.update(batch, with_actor=is_due)

    def update(self, batch: Batch[Tensor], with_actor: bool) -> Metrics:
        alpha = self.temperature()
        critic_loss, metrics = self.critic_loss(batch, alpha)
        self.critic_optimizer.step(critic_loss)
        if with_actor:
            actor_loss, entropy = self.actor_loss(batch, alpha)
            self.actor_optimizer.step(actor_loss)
            metrics |= {"loss/actor": actor_loss, "diagnostics/entropy": entropy}
            metrics |= self.temperature.update(entropy, batch.obs)
        return metrics

    def critic_loss(self, batch: Batch[Tensor], alpha: Tensor | float) -> tuple[Tensor, Metrics]:
        """½ Σᵢ E[(Qᵢ(s, a) − y)²], where y = r + γ (minᵢ Qᵢ(s′, a′) − α log π(a′ | s′))."""
        self.policy.eval()  # Only the network that is being trained uses the batch's statistics.
        self.critic.train()
        with torch.no_grad():
            next_action, log_prob, _ = self.policy(batch.next_obs).support()
        obs = {name: torch.cat([x, batch.next_obs[name]]) for name, x in batch.obs.items()}
        q, next_q = self.critic(obs, torch.cat([batch.action, next_action])).squeeze(2).chunk(2, 1)
        y = batch.reward + batch.discount * (next_q.detach().amin(0) - alpha * log_prob[:, 0])
        loss = 0.5 * td_loss(q, y, batch.weight)
        return loss, critic_metrics(loss, q, y)

    def actor_loss(self, batch: Batch[Tensor], alpha: Tensor | float) -> tuple[Tensor, Tensor]:
        """E[α log π(a | s) − minᵢ Qᵢ(s, a)], and the entropy."""
        self.policy.train()
        self.critic.eval()
        action, log_prob, _ = self.policy(batch.obs).support()
        q = self.critic(batch.obs, action).amin(0)
        return (alpha * log_prob - q).mean(), -log_prob.mean()
