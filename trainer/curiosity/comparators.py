"""From two embeddings to the logit that one is reached from the other within k steps."""

import torch
from torch import Tensor, nn


class Distance(nn.Module):
    """The comparator b − ‖e₁ − e₂‖², with b learned."""

    width = 1  # numbers held for each pair that `table` compares

    def __init__(self) -> None:
        super().__init__()
        self.b = nn.Parameter(torch.tensor(2.0))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.b - (first - second).square().sum(-1)

    def table(self, stored: Tensor, current: Tensor) -> Tensor:
        """Every pair of [env, m, e] and [env, t, e], as [env, t, m]."""
        origin = current[:, :1]  # which keeps the three terms small, and their sum accurate
        stored, current = stored - origin, current - origin
        lengths = stored.square().sum(2)[:, None] + current.square().sum(2)[:, :, None]
        return torch.bmm(2 * current, stored.transpose(1, 2)) - lengths + self.b


class Concatenated(nn.Module):
    """The paper's comparator: a perceptron on both embeddings, side by side."""

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = layers
        self.width = max(max(one.weight.shape) for one in layers if isinstance(one, nn.Linear))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.layers(torch.cat([first, second], -1)).squeeze(-1)

    def table(self, stored: Tensor, current: Tensor) -> Tensor:
        return self(*torch.broadcast_tensors(stored[:, None], current[:, :, None]))
