"""Hold a replay against the eager run that it stands for."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate import generators
from trainer.accelerate.interpreter import Interpreter
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import Replay

_RELATIVE, _ABSOLUTE = 2e-4, 1e-5
_RETRIES = 3
_NUDGE = 1e-3  # takes inputs away from a kink
_ROUNDING = 1e-6  # changes how they round, and little else
_NOISE_MARGIN = 10
_CHUNK = 1 << 18  # elements compared at a time, to need little memory


class MismatchError(Exception):
    """A replay's result differs from eager torch's by more than rounding explains."""


def checked_run(replay: Replay, recording: Recording, names: Mapping[int, str]) -> Any:
    """Repeat the recorded call with `replay`, whose effects then stand, and return its result.

    After any error, the effects of the recorded run stand. `names` are those of its storages.
    """
    recording.rewind()
    try:
        result = replay()
        generator = generators.get_state(recording.device)
        if not all(map(torch.equal, generator, recording.generator_after)):
            raise MismatchError("in the random numbers that it draws")
        found = _outputs(result, replay.kept, recording, recording.memory)
        expected = _outputs(recording.returned, recording.saved, recording, recording.saved)
        suspects = {key for key in found if _excess(found[key], expected[key]) > 0}
        if suspects and (wrong := _not_from_rounding(suspects, replay, recording)):
            key = min(wrong, key=lambda key: (isinstance(key, int), str(key)))
            name = names.get(key, "a tensor") if isinstance(key, int) else key
            error, size = _distance(found[key], expected[key]), _distance(expected[key], 0)
            raise MismatchError(f"in {name}, by a norm of {error:.3g} where its own is {size:.3g}")
    except BaseException:
        recording.redo()
        raise
    return result


def _not_from_rounding(suspects: set[Any], replay: Replay, recording: Recording) -> set[Any]:
    """Those of the suspects that also differ on other inputs. Leaves all as it finds it.

    Rounding can put one element on the other side of a kink (a ReLU, a clip, an argmax). That goes
    away when the inputs are nudged, and a wrong graph does not. And an optimiser can turn the
    rounding of a gradient that is truly zero into a full step. Eager torch then differs as much
    from itself, on inputs that differ in their last bits.
    """
    memory, device = recording.memory, recording.device
    changed = [memory[n] for n in recording.saved if n in recording.inputs]
    state = [*changed, *replay.kept.values(), *(memory[n] for n in recording.kept)]
    entry, generator = [tensor.clone() for tensor in state], generators.get_state(device)
    interpreter, noise = Interpreter(recording), torch.Generator()

    def run(fn: Any, kept: Any, nudges: Iterable[tuple[int, float]]) -> dict[Any, np.ndarray]:
        _copy(entry, state)
        for seed, size in nudges:
            noise.manual_seed(seed)
            for tensor in filter(torch.is_floating_point, changed):
                tensor.mul_(1 - size * torch.rand(tensor.shape, generator=noise).to(device))
        generators.set_state(recording.generator_before, device)
        outputs = _outputs(fn(), kept, recording, memory)
        return {key: outputs[key].copy() for key in suspects}

    try:
        for seed in range(_RETRIES):
            nudge = (seed, _NUDGE)
            found, expected = run(replay, replay.kept, [nudge]), run(interpreter, memory, [nudge])
            rounded = run(interpreter, memory, [nudge, (seed + _RETRIES, _ROUNDING)])
            suspects = {
                key
                for key in suspects
                if not _excess(found[key], expected[key])
                <= _NOISE_MARGIN * _distance(rounded[key], expected[key])
            }
            if not suspects:
                break
    finally:
        _copy(entry, state)
        generators.set_state(generator, device)
    return suspects


def _outputs(result: Any, kept: Any, recording: Recording, state: Any) -> dict[Any, np.ndarray]:
    """All that a run computed: the result's tensors by name, and storages by number."""
    is_tensor = leaves(map_nest(lambda x: isinstance(x, Tensor), recording.returned))
    is_flat = isinstance(result, dict) and len(result) == len(is_tensor)
    labels = [repr(key) for key in result] if is_flat else range(len(is_tensor))
    found = zip(labels, leaves(result), is_tensor, strict=True)
    outputs: dict[Any, Any] = {f"its result {label}": x for label, x, counts in found if counts}
    outputs |= {n: kept[n] if n in recording.kept else state[n] for n in recording.saved}
    return {key: _array(x) for key, x in outputs.items()}


def _array(x: Any) -> np.ndarray:
    if isinstance(x, Tensor):
        x = x.detach().cpu()
        x = x.float() if x.dtype == torch.bfloat16 else x
    return np.asarray(x).reshape(-1)


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def _excess(found: np.ndarray, expected: np.ndarray) -> float:
    """By how much the two differ more than they may."""
    if np.array_equal(found, expected):
        return 0.0
    if expected.dtype.kind != "f":
        return _distance(found, expected)
    return _distance(found, expected) - _RELATIVE * _distance(expected, 0) - _ABSOLUTE


def _distance(a: np.ndarray, b: Any) -> float:
    """The Euclidean one. From 0 only finite elements count; from an array, others must match."""
    total = 0.0
    for start in range(0, len(a), _CHUNK):
        x = a[start : start + _CHUNK].astype(np.float64)
        finite = np.isfinite(x)
        y = np.zeros_like(x)
        if isinstance(b, np.ndarray):
            y = b[start : start + _CHUNK].astype(np.float64)
            finite &= np.isfinite(y)
            if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
                return np.inf
        with np.errstate(over="ignore"):
            total += np.square(x[finite] - y[finite]).sum()
    return float(np.sqrt(total))
