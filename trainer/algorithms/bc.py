"""Behaviour cloning (Pomerleau, 1988): the policy under which the data's actions are likeliest."""

from typing import ClassVar

from torch import Tensor

from trainer.algorithms.core.learner import Metrics, configurable
from trainer.algorithms.core.losses import likelihood_loss
from trainer.algorithms.core.off_policy import NOT_OFFLINE, OffPolicy
from trainer.experience.batches import Batch

_FOR_CRITICS = ["gamma", "tau", "return_steps", "critic_hidden_sizes", "critic_keys"]


@configurable(without=[*NOT_OFFLINE, *_FOR_CRITICS, "share_encoder"])
class BC(OffPolicy):
    """Behaviour cloning (Pomerleau, 1988): offline, for any kind of actions.

    It maximises the likelihood of the actions in `train_rl.dataset`, and reads no reward. Its
    policy is PPO's, so an on-policy run can start from it.

    Choose it with `train_rl.algorithm = @BC`. docs/algorithms.md lists its settings.
    """

    offline: ClassVar[bool] = True

    def build(self) -> None:
        self.policy = self.make_policy("stochastic")  # PPO's, which can so start from it
        self.optimizer = self.make_optimizer(self.policy.parameters())

    def update(self, batch: Batch[Tensor]) -> Metrics:
        loss = self.loss(batch)
        self.optimizer.step(loss)
        return {"loss/policy": loss}

    def loss(self, batch: Batch[Tensor]) -> Tensor:
        """−E[log π(a | s)]."""
        return likelihood_loss(self.policy(batch.obs).log_prob(batch.action), batch.weight)

    def held_out_losses(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        return {"loss/held_out": -self.policy(batch.obs).log_prob(batch.action)}
