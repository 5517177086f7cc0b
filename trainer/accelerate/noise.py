"""A replay's random draws for many calls at once: the very numbers that the calls would draw."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.generators import DRAWING
from trainer.accelerate.lowering import Draw

_TRIAL_CALLS = 19


class Noise:
    """Draws ahead, with one call of torch if a trial shows that to give the same numbers."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self._draws = draws
        self._way: Callable[[int], list[Tensor]] = self._call_by_call
        if len(draws) == 1 and draws[0].buffer.is_floating_point():
            expected = self._tried(self._call_by_call)
            for way in (self._at_once, self._at_once_with_gaps):
                if all(map(torch.equal, self._tried(way), expected)):
                    self._way = way
                    break

    def draw(self, calls: int) -> list[np.ndarray]:
        """Each of the draws, as [call, ...]."""
        with DRAWING:
            self._before = torch.get_rng_state()
            return [tensor.numpy() for tensor in self._way(calls)]

    def take_back(self, used: int) -> None:
        """Leave the generator as if the latest `draw` had been for fewer calls."""
        with DRAWING:
            torch.set_rng_state(self._before)
            self._way(used)

    def _tried(self, way: Callable[[int], list[Tensor]]) -> list[Tensor]:
        """What a way draws, and what is drawn after it. The generator is left as it was."""
        with DRAWING, torch.random.fork_rng(devices=[]):
            return [*way(_TRIAL_CALLS), torch.randn(3)]

    def _call_by_call(self, calls: int) -> list[Tensor]:
        drawn = [draw.dense.new_empty(calls, *draw.dense.shape) for draw in self._draws]
        pairs = zip(self._draws, drawn, strict=True)
        steps = [(draw, draw.dense.numpy(), tensor.numpy()) for draw, tensor in pairs]
        for call in range(calls):
            for draw, source, target in steps:
                draw()
                target[call] = source
        return drawn

    def _at_once(self, calls: int, spacing: int = 1) -> list[Tensor]:
        [draw] = self._draws
        tensor = draw.dense.new_empty(calls, *draw.dense.shape, spacing)[..., 0]
        draw.fill(tensor)
        return [tensor]

    def _at_once_with_gaps(self, calls: int) -> list[Tensor]:
        """Torch draws a few normal numbers one by one, and so it does many that lie apart."""
        return self._at_once(calls, spacing=2)
