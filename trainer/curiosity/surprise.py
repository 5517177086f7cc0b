"""What ICM and RND share: a bonus that is a prediction's error."""

import numpy as np
from torch import Tensor

from trainer.config.setting_types import Scheduled
from trainer.curiosity.base import Curiosity, Steps

_AVERAGED_STEPS = 8192


class Surprise(Curiosity):
    """Errors shrink by orders of magnitude, so they are divided by their recent mean."""

    scale: Scheduled = 0.003
    normalize: bool = True

    def build(self) -> None:
        self._mean, self._averaged = 0.0, 0

    def error(self, steps: Steps) -> Tensor:
        raise NotImplementedError

    def bonus(self, steps: Steps) -> np.ndarray:
        error = self.infer(self.error, steps)
        if self.normalize and len(paid := error[~steps.last]):
            self._averaged = min(self._averaged + len(paid), max(_AVERAGED_STEPS, len(paid)))
            self._mean += (float(paid.mean()) - self._mean) * len(paid) / self._averaged
        return error / (self._mean or 1.0)
