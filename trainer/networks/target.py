"""A slowly moving copy of a network."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer.networks.flat import flatten, runs
from trainer.networks.observations import Normalizer


class Target(nn.Module):
    """Called like `source`, never trained. It shares the source's observation normaliser."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        shared = [module for module in source.modules() if isinstance(module, Normalizer)]
        self.network: Any = copy.deepcopy(source, {id(module): module for module in shared})
        self.network.requires_grad_(False).eval()
        self._own = list(self.network.parameters())
        self._flat = flatten(self._own)
        self._sources = list(source.parameters())
        saved = source.state_dict().keys()
        pairs = zip(self.network.buffers(), source.named_buffers(), strict=True)
        self._followers = [(own, b) for own, (name, b) in pairs if own is not b and name in saved]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, tau: float | Tensor) -> None:
        """θ′ ← θ′ + τ (θ − θ′) in place. Buffers, such as batch-norm statistics, are copied."""
        sources = runs(self._sources)  # on each call, since a new optimiser moves them
        parts = self._flat.split_with_sizes([source.numel() for source in sources])
        for own, source in zip(parts, sources, strict=True):
            if isinstance(tau, float) and tau == 1:
                own.copy_(source)
            else:
                own.lerp_(source, tau)
        torch.autograd.graph.increment_version(self._own)
        for own, source in self._followers:
            own.copy_(source)
