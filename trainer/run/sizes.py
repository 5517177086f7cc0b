"""Refuse networks and batches that memory cannot hold, before they fill it.

The system may grant such memory, and then kill the process once it is written. Each estimate here
is a lower bound, so that nothing is refused which would have run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.off_policy import OffPolicy
from trainer.errors import ConfigError
from trainer.system.machine import in_units, usable_memory

_FLOAT_BYTES = 4
_COPIES_OF_A_WEIGHT = 4  # itself, its gradient and Adam's two moments
_MAKING_WEIGHTS = (torch.empty, torch.rand, torch.randn)


class WeightLimit(TorchFunctionMode):
    """Inside a `with` block, counts weights as layers ask for them, and refuses too many."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._memory = usable_memory() or math.inf
        self._copies = _COPIES_OF_A_WEIGHT if device == "cpu" else 1  # in a checkpoint
        self._count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _MAKING_WEIGHTS:
            has_tuple = args and isinstance(args[0], Sequence)
            self._add(args[0] if has_tuple else kwargs.get("size", args))
        return func(*args, **kwargs)

    def _add(self, shape: Sequence[int]) -> None:
        self._count += math.prod(map(int, shape))
        needed = self._count * _FLOAT_BYTES * self._copies
        if needed > self._memory:
            raise ConfigError(
                f"The networks are too large. With a layer of shape {list(shape)} they have "
                f"{self._count:,} weights, whose training needs {in_units(needed)}, and memory "
                f"holds {in_units(self._memory)}. Lower hidden_sizes, or whatever else sizes that "
                "layer."
            )


def require_room_for_a_batch(algorithm: Algorithm) -> None:
    """Refuse a `batch_size` whose observations and hidden layers alone exceed the memory."""
    rows = getattr(algorithm, "batch_size", None)
    if not isinstance(rows, int) or not isinstance(algorithm, OffPolicy):
        return  # A minibatch is at most a rollout, for which the ring has found room.
    row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in algorithm.spec.observations)
    if algorithm.setup.accelerator.device == "cpu":
        row_bytes += sum(algorithm.hidden_sizes) * _FLOAT_BYTES
    if rows * row_bytes > (memory := usable_memory() or math.inf):
        algorithm.refuse(
            f"needs at least {in_units(rows * row_bytes)} for a batch of {rows:,}, and memory "
            f"holds {in_units(memory)}. Lower its batch_size",
            "batch_size",
        )
