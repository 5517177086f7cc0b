"""The parallelised Q-network (Gallici et al., 2025): Q(λ) with no replay and no target network."""

from typing import Annotated, Any, ClassVar, cast

import torch
from torch import Tensor

from trainer import (
    FIXED,
    Activation,
    Clock,
    Count,
    Experience,
    Fraction,
    Metrics,
    OnPolicy,
    Positive,
    QHead,
    Recurrent,
    Samples,
    Scheduled,
    Sizes,
    configurable,
)

# The settings of an actor and a critic, which PQN does not have.
_UNUSED = [
    "critic_keys",
    "critic_hidden_sizes",
    "share_encoder",
    "normalize_advantage",
    "ent_coef",
    "vf_coef",
    "log_std_init",
    "rescale_actions",
    "ortho_init",
    "use_sde",
    "sde_sample_freq",
]


@configurable(without=_UNUSED)
class PQN(OnPolicy):
    """The parallelised Q-network (Gallici et al., 2025): on rollouts, for discrete actions.

    It acts ε-greedily for `n_steps` steps in each environment, and makes `n_epochs` passes that
    move Q(s, a) towards the λ-returns. Layer normalisation keeps that stable with no replay and no
    target network. It gains from many environments. `recurrent` gives it a memory.

    Choose it with `train_rl.algorithm = @PQN`. docs/algorithms.md lists its settings. To change its
    loss, subclass it and override `loss`.
    """

    learning_rate: Scheduled = 5e-4
    hidden_sizes: Sizes = (128, 128)
    activation: Annotated[Activation, FIXED] = "relu"
    n_steps: Annotated[Count, FIXED] = 32
    batch_size: Count = 128
    n_epochs: Count = 4  # passes over a rollout
    q_lambda: Fraction = 0.65
    max_grad_norm: Positive | None = 10.0
    exploration_fraction: Fraction = 0.1
    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    recurrent: Recurrent = False
    recurrent_size: Annotated[Count, FIXED] = 64
    sequence_length: Count = 16  # steps that gradients flow back through the memory

    has_critic: ClassVar[bool] = False
    unused_settings: ClassVar[list[str]] = _UNUSED

    def build(self) -> None:
        self.require_actions(discrete=True)
        for name in self.unused_settings:
            if getattr(self, name) != getattr(type(self), name):
                self.refuse(f"has no actor and no critic, so it takes no {name}", name)
        if not self.hidden_sizes:
            self.refuse("needs a hidden layer, whose normalisation steadies it", "hidden_sizes")
        memory = self.recurrent, self.recurrent_size
        self.policy = self.make_policy("q", memory, layer_norm=True)
        self.default_rule = "radam"
        self.optimizer = self.make_optimizer(self.policy.parameters())

    @property
    def depends_on_length(self) -> bool:
        return super().depends_on_length or self.exploration_fraction > 0

    @property
    def _q_head(self) -> QHead:
        return cast(QHead, self.policy.head)

    def prepare(self, clock: Clock) -> None:
        self._epsilon = clock.ramp(
            self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        )
        self._q_head.epsilon.fill_(self._epsilon)

    def value_for_returns(self, obs: dict[str, Any]) -> Tensor:
        """The largest Q(s, a) of a legal action. It makes the λ-returns those of Peng's Q(λ)."""
        q = self.policy(obs).squeeze(2)
        legal = self._q_head.packed.legal(obs.get("action_mask"))
        # A finite number, since the last observation of an episode may allow no action.
        return (q if legal is None else torch.where(legal, q, q.amin(1, keepdim=True))).amax(1)

    def estimates_for_samples(self, obs: dict[str, Any], action: Tensor) -> tuple[Tensor, Tensor]:
        value = self.value_for_returns(obs)
        return torch.zeros_like(value), value  # The returns need no log-probabilities.

    def learn(self, experience: Experience, clock: Clock) -> Metrics:
        samples, rows = self.samples(experience, self.q_lambda)
        length = self.sequence_length if self.recurrent else None
        for _ in range(self.n_epochs):
            self.update_each(self.minibatches(samples, rows, self.batch_size, length))
        return {"diagnostics/epsilon": self._epsilon}

    def update(self, batch: Samples[Tensor]) -> Metrics:
        loss, metrics = self.loss(batch)
        self.optimizer.step(loss)
        return metrics

    def loss(self, batch: Samples[Tensor]) -> tuple[Tensor, Metrics]:
        """½ E[(Q(s, a) − G)²], where Gₜ = rₜ + γ (λ Gₜ₊₁ + (1 − λ) maxₐ Q(sₜ₊₁, a))."""
        q = self.q_of_actions(batch)
        loss = 0.5 * (q - batch.target).square().mean()
        return loss, {"loss/q": loss, "diagnostics/q": q.mean()}

    def q_of_actions(self, batch: Samples[Tensor]) -> Tensor:
        """Q(s, a) of the actions that were taken."""
        values = self.policy(batch.obs, batch.sequences).squeeze(2)
        is_taken = batch.action[:, None] == torch.arange(values.shape[1], device=values.device)
        return (values * is_taken).sum(1)
