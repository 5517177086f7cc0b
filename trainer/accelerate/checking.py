"""Hold a replay against the eager run that it stands for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainer.accelerate import generators
from trainer.accelerate.nests import leaves
from trainer.accelerate.recording import Recording

_RELATIVE, _ABSOLUTE = 2e-4, 1e-5
_RETRIES, _JITTER = 3, 1e-3


def replay_agrees(replay: Callable[[], Any], recording: Recording) -> bool:
    """Whether `replay` does what was recorded. Leaves the state undefined.

    Rounding can put one element on the other side of a kink (a ReLU, a clip, an argmax). That
    goes away when the inputs are nudged, and a wrong graph does not, so a mismatch is tried again.
    """
    if _agrees(replay, recording):
        return True
    noise = torch.Generator().manual_seed(0)
    for _ in range(_RETRIES):
        recording.rewind()
        for number in recording.before:
            memory = recording.memory[number]
            if memory.is_floating_point():
                memory.mul_(
                    1 - _JITTER * torch.rand(memory.shape, generator=noise).to(memory.device)
                )
        if _agrees(replay, Recording(recording.fn, recording.device)):
            return True
    return False


def _agrees(replay: Callable[[], Any], recording: Recording) -> bool:
    """Compares every result and all state. An optimiser's first moment shows its gradient."""
    recording.redo()
    generator = generators.get_state(recording.device)
    recording.rewind()
    pairs = list(zip(leaves(replay()), leaves(recording.returned), strict=True))
    pairs += [(recording.memory[number], after) for number, after in recording.after.items()]
    drew_alike = all(map(torch.equal, generators.get_state(recording.device), generator))
    return drew_alike and all(_close(*pair) for pair in pairs)


def _close(replayed: Any, eager: Any) -> bool:
    if not isinstance(eager, torch.Tensor):
        return bool(replayed == eager)
    a, b = (np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x) for x in (replayed, eager))
    if np.array_equal(a, b):
        return True
    finite = np.isfinite(b)
    if b.dtype.kind != "f" or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return False
    a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
    error, size = np.sqrt(np.square(a - b).sum()), np.sqrt(np.square(b).sum())
    return bool(error <= _RELATIVE * size + _ABSOLUTE)
