"""Random network distillation (Burda et al., 2019)."""

import gin
from torch import Tensor

from trainer.algorithms.core.learner import Metrics
from trainer.curiosity.base import Steps
from trainer.curiosity.surprise import Surprise


@gin.configurable(module="trainer", denylist=["setup"])
class RND(Surprise):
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
