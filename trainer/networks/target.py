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
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._addresses: list[int] = []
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
        if (addresses := list(map(Tensor.data_ptr, self._sources))) != self._addresses:
            sources = runs(self._sources)  # an optimiser may have flattened them since
            self._parts[:] = zip(self._flat.split([len(s) for s in sources]), sources, strict=True)
            self._addresses[:] = addresses
        for own, source in self._parts:
            own.copy_(source) if isinstance(tau, float) and tau == 1 else own.lerp_(source, tau)
        torch.autograd.graph.increment_version(self._own)
        for own, source in self._followers:
            own.copy_(source)
