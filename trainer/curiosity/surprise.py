"""What ICM and RND share: a bonus that is a prediction's error."""

import numpy as np
from torch import Tensor

from trainer.config.setting_types import Scheduled
from trainer.curiosity.base import Curiosity, Steps

_AVERAGED_STEPS = 8192


class Surprise(Curiosity):
    """A bonus that is a prediction's `error`.

    Errors shrink by orders of magnitude, so they are divided by their recent mean.
    """

    scale: Scheduled = 0.003
    normalize: bool = True

    def build(self) -> None:
        self._mean = 0.0
        self._averaged = 0  # the steps that the mean stands for

    def error(self, steps: Steps) -> Tensor:
        """How badly each step is predicted, as [batch]."""
        raise NotImplementedError

    def bonus(self, steps: Steps) -> np.ndarray:
        error = self.infer(self.error, steps)
        paid = error[~steps.last]
        if self.normalize and len(paid):
            self._averaged = min(self._averaged + len(paid), max(_AVERAGED_STEPS, len(paid)))
            self._mean += (float(paid.mean()) - self._mean) * len(paid) / self._averaged
        return error / (self._mean or 1.0)
