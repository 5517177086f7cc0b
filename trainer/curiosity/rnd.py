"""Random network distillation (Burda et al., 2019)."""

from torch import Tensor

from trainer.algorithms.core.learner import Metrics, configurable
from trainer.curiosity.base import Steps
from trainer.curiosity.surprise import Surprise


@configurable()
class RND(Surprise):
    """Random network distillation (Burda et al., 2019), a bonus for unfamiliar observations.

    A predictor learns to imitate a fixed random network, and its error is the bonus. Choose it with
    `train_rl.curiosity = @RND`. docs/curiosity.md lists its settings.
    """

    def build(self) -> None:
        super().build()
        self.target = self.make_embedding().requires_grad_(False)
        self.predictor = self.make_embedding()
        self.optimizer = self.make_optimizer(self.predictor.parameters())

    def error(self, steps: Steps) -> Tensor:
        """‖f̂(s′) − f(s′)‖², for a fixed random network f."""
        return (self.predictor(steps.next_obs) - self.target(steps.next_obs)).square().sum(1)

    def update(self, batch: Steps) -> Metrics:
        loss = self.error(batch).mean()
        self.optimizer.step(loss)
        return {"curiosity/loss": loss}
