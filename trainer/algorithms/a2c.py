"""Advantage actor-critic, the synchronous form of A3C (Mnih et al., 2016)."""

from typing import Annotated

from torch import Tensor

from trainer.algorithms.core import losses
from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Metrics, configurable
from trainer.algorithms.core.on_policy import OnPolicy, Samples
from trainer.config.setting_types import FIXED, Count, Fraction, Positive, Scheduled
from trainer.experience.ring import Experience


@configurable()
class A2C(OnPolicy):
    """Advantage actor-critic (Mnih et al., 2016): on-policy, for any kind of actions.

    After every `n_steps` steps in each environment, it takes one step of the policy gradient and
    of the value loss on all of them, by default with RMSprop.

    Choose it with `train_rl.algorithm = @A2C`. docs/algorithms.md lists its settings.
    """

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

    def update(self, batch: Samples[Tensor]) -> Metrics:
        loss, metrics = self.loss(batch)
        self.optimizer.step(loss)
        return metrics

    def loss(self, batch: Samples[Tensor]) -> tuple[Tensor, Metrics]:
        """−E[A log π(a | s)] + `vf_coef` × the value loss − `ent_coef` × the entropy."""
        distribution, value = self.network(batch.obs)
        weight = batch.advantage if self.baseline else batch.target
        weight = losses.standardized(weight) if self.normalize_advantage else weight
        policy_loss = losses.likelihood_loss(distribution.log_prob(batch.action), weight)
        value_loss = losses.value_loss(value, batch.target)
        entropy = distribution.entropy().mean()
        loss = policy_loss + self.vf_coef * value_loss - self.entropy_bonus(entropy)
        return loss, {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "diagnostics/entropy": entropy,
        }


@configurable()
class REINFORCE(A2C):
    """The policy gradient of Williams (1992), as a preset of A2C with long rollouts.

    It uses Monte Carlo returns, with or without a `baseline`. The value function is learned either
    way, because it stands in for the rest of an episode that a time limit or the rollout's end
    cuts short.
    """

    learning_rate: Scheduled = 3e-3
    n_steps: Annotated[Count, FIXED] = 512
    max_grad_norm: Positive | None = None
    use_rms_prop: Annotated[bool, FIXED] = False
