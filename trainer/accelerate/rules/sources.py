"""Operators that make a tensor from nothing: constants and random draws.

Each draw is a graph input, filled by the torch kernel that eager code uses, so both consume the
generator alike.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.rules.table import RULES, Site, rule


@rule("zeros", "zeros_like", "new_zeros", "zero")
def _zeros(s: Site, *_: Any) -> Value:
    return s.typed(0)


@rule("ones", "ones_like", "new_ones")
def _ones(s: Site, *_: Any) -> Value:
    return s.typed(1)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(s: Site, *arguments: Any) -> Value:
    return s.typed(arguments[-1])


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(s: Site, *_: Any) -> None:
    return None


@rule("normal")
def _normal(s: Site, mean: Any, std: Any = 1, size: Any = None) -> Value:
    return s.noise(Tensor.normal_) * std + mean


@rule("normal_")
def _fill_normal(s: Site, x: Value, mean: float = 0, std: float = 1) -> Value:
    return s.noise(lambda out: out.normal_(mean, std))


@rule("bernoulli_")
def _fill_bernoulli(s: Site, x: Value, p: Any = 0.5) -> Value:
    if isinstance(p, Value):
        raise UnsupportedError("aten.bernoulli with a tensor of probabilities")
    return s.noise(lambda out: out.bernoulli_(p))


@rule("multinomial")
def _multinomial(s: Site, probabilities: Value, count: int, replacement: bool = False) -> Value:
    if count != 1:
        raise UnsupportedError("aten.multinomial with several samples")
    race = probabilities / s.noise(Tensor.exponential_, like=probabilities)
    return RULES["argmax"](s, race, -1)


@rule("randint")
def _randint(s: Site, *bounds_and_size: Any) -> Value:
    return s.noise(lambda out: torch.randint(*bounds_and_size, out=out))


RULES.update(
    arange=lambda s, *bounds: s.graph.constant(torch.arange(*bounds).numpy().astype(s.dtype)),
    linspace=lambda s, start, end, steps: s.typed(np.linspace(start, end, steps)),
    eye=lambda s, *sizes: s.typed(np.eye(*sizes)),
    randn=lambda s, size: s.noise(Tensor.normal_),
    randn_like=lambda s, x: s.noise(Tensor.normal_),
    rand=lambda s, size: s.noise(Tensor.uniform_),
    rand_like=lambda s, x: s.noise(Tensor.uniform_),
    uniform=lambda s, x, *bounds: s.noise(lambda out: out.uniform_(*bounds)),
    exponential=lambda s, x, *rate: s.noise(lambda out: out.exponential_(*rate)),
    randperm=lambda s, n: s.noise(lambda out: torch.randperm(n, out=out)),
)
