"""A slowly moving copy of a network."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer.networks.flat import flatten, runs
from trainer.networks.observations import Normalizer


class Target(nn.Module):
    """A copy of `source` that is called like it, is never trained, and is moved by `follow`.

    It stays in evaluation mode, and shares the source's observation normaliser.
    """

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        shared = {id(part): part for part in source.modules() if isinstance(part, Normalizer)}
        self.network = copy.deepcopy(source, shared)
        self.network.requires_grad_(False).eval()
        self._own = list(self.network.parameters())
        self._flat = flatten(self._own)
        self._source = (source,)  # in a tuple, so that it does not become a submodule
        saved = source.state_dict().keys()
        pairs = zip(self.network.buffers(), source.named_buffers(), strict=True)
        self._copied_buffers = [
            name for own, (name, buffer) in pairs if own is not buffer and name in saved
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, tau: float | Tensor) -> None:
        """θ′ ← θ′ + τ (θ − θ′) in place. Buffers, such as batch-norm statistics, are copied."""
        (source,) = self._source
        # Found on each call, since a reset may replace a layer, and a new optimiser may move one.
        vectors = runs(list(source.parameters()))
        parts = self._flat.split_with_sizes([vector.numel() for vector in vectors])
        for own, vector in zip(parts, vectors, strict=True):
            if isinstance(tau, float) and tau == 1:
                own.copy_(vector)
            else:
                own.lerp_(vector, tau)
        torch.autograd.graph.increment_version(self._own)
        for name in self._copied_buffers:
            self.network.get_buffer(name).copy_(source.get_buffer(name))
