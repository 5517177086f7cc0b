"""Building blocks: perceptrons, batch renormalisation, stacked ensembles and noisy layers."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Literal["tanh", "relu", "elu", "gelu", "silu", "leaky_relu", "mish"]
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "mish": nn.Mish,
}


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of [batch, size], or of [member, batch, size].

    Training gives r (x − μ_B) / σ_B + d, where r and d carry no gradient and move the batch's
    statistics to the running ones. For the first `warmup` passes it is plain batch norm.
    Evaluation uses the running statistics.
    """

    mean: Tensor
    variance: Tensor
    passes: Tensor

    def __init__(
        self, shape: Sequence[int], momentum: float = 0.01, eps: float = 1e-3, warmup: int = 100_000
    ) -> None:
        """`shape` is [size], or [member, 1, size]."""
        super().__init__()
        self.momentum = momentum
        self.eps = eps
        self.warmup = warmup
        self.gain = nn.Parameter(torch.ones(*shape))
        self.shift = nn.Parameter(torch.zeros(*shape))
        self.register_buffer("mean", torch.zeros(*shape))
        self.register_buffer("variance", torch.ones(*shape))
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        running_std = (self.variance + self.eps).sqrt()
        if not self.training:
            return (x - self.mean) * (self.gain / running_std) + self.shift
        mean = x.mean(-2).view_as(self.mean)
        centred = x - mean
        variance = centred.square().sum(-2).view_as(mean) / (x.shape[-2] - 1)
        std = (variance + self.eps).sqrt()
        with torch.no_grad():
            is_warm = self.passes > self.warmup
            r = torch.where(is_warm, (std / running_std).clamp(1 / 3, 3), 1.0)
            d = torch.where(is_warm, ((mean - self.mean) / running_std).clamp(-5, 5), 0.0)
            self.mean.lerp_(mean, self.momentum)
            self.variance.lerp_(variance, self.momentum)
            self.passes.add_(1)
        return centred * (self.gain * r / std) + (self.gain * d + self.shift)


def mlp(
    sizes: Sequence[int],
    activation: str,
    layer_norm: bool = False,
    batch_norm: Mapping[str, Any] | None = None,
) -> nn.Sequential:
    """Linear layers between consecutive sizes, each followed by the activation.

    `layer_norm` comes before each activation. `batch_norm` holds the options of a `BatchRenorm`,
    which comes first and after each activation.
    """
    layers: list[nn.Module] = []
    if batch_norm is not None:
        layers.append(BatchRenorm(sizes[:1], **batch_norm))
    for inputs, outputs in pairwise(sizes):
        layers.append(nn.Linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[activation]())
        if batch_norm is not None:
            layers.append(BatchRenorm([outputs], **batch_norm))
    return nn.Sequential(*layers)


class UnitScale(nn.Module):
    """A layer that divides each row by the mean of its absolute values: TD7's AvgL1Norm."""

    def forward(self, x: Tensor) -> Tensor:
        return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)


def init_orthogonal(module: nn.Module, gain: float) -> None:
    """Give every trainable dense and convolutional layer orthogonal weights and no bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad:
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def _uniform(shape: tuple[int, ...], fan_in: int) -> nn.Parameter:
    """A parameter drawn from the range that nn.Linear starts in."""
    return nn.Parameter((2 * torch.rand(shape) - 1) / math.sqrt(fan_in))


def is_stack_of_matrices(parameter: Tensor) -> bool:
    """Whether it holds one layer's weights for all members of an `Ensemble`: [member, in, out]."""
    return vars(parameter).get("is_stack_of_matrices", False)


class Ensemble(nn.Module):
    """`n` perceptrons as one stack of weights: [batch, in] to [n, batch, out].

    With `dropout` and `layer_norm`, a hidden layer is linear, dropout, norm, activation (DroQ).
    Dropout is always on, in target networks too, where it stands in for a larger ensemble.
    `batch_norm` holds the options of a `BatchRenorm` before each linear layer (CrossQ).
    """

    def __init__(
        self,
        n: int,
        sizes: Sequence[int],
        activation: str,
        dropout: float,
        layer_norm: bool,
        batch_norm: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        pairs = list(pairwise(sizes))
        normed = sizes[1:-1] if layer_norm else []
        self.weights = nn.ParameterList(_uniform((n, a, b), a) for a, b in pairs)
        for stack in self.weights:
            stack.is_stack_of_matrices = True
        self.biases = nn.ParameterList(_uniform((n, 1, b), a) for a, b in pairs)
        self.gains = nn.ParameterList(torch.ones(n, 1, size) for size in normed)
        self.shifts = nn.ParameterList(torch.zeros(n, 1, size) for size in normed)
        self.batch_norms = nn.ModuleList()
        if batch_norm is not None:
            self.batch_norms.extend(BatchRenorm([n, 1, size], **batch_norm) for size in sizes[:-1])
        self.activation = ACTIVATIONS[activation]()
        self.dropout = dropout

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        """`members` holds the indices of those to compute. None stands for all."""

        def chosen(stack: Tensor) -> Tensor:
            return stack if members is None else stack.index_select(0, members)

        if self.batch_norms and members is not None:
            raise ValueError("An ensemble with batch_norm computes all of its members.")
        count = len(self.weights[0]) if members is None else len(members)
        x = x.expand(count, *x.shape)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if self.batch_norms:
                x = self.batch_norms[layer](x)
            x = torch.baddbmm(chosen(bias), x, chosen(weight))
            if layer == len(self.weights) - 1:
                break
            if self.dropout:
                x = x * ((torch.rand_like(x) >= self.dropout) / (1 - self.dropout))
            if self.gains:
                x = F.layer_norm(x, x.shape[-1:])
                x = x * chosen(self.gains[layer]) + chosen(self.shifts[layer])
            x = self.activation(x)
        return x


class NoisyLinear(nn.Module):
    """A dense layer with factorised Gaussian noise on its weights (Fortunato et al., 2018)."""

    def __init__(self, inputs: int, outputs: int, sigma: float = 0.5) -> None:
        super().__init__()
        self.mean = nn.Linear(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))

    def forward(self, x: Tensor, rows: int = 0) -> Tensor:
        """`rows` counts independent draws: 0 takes the mean weights, and 1 serves every row."""
        if not rows:
            return self.mean(x)
        draw = torch.randn(rows, sum(self.weight_sigma.shape), device=x.device)
        outer, inner = (draw.sign() * draw.abs().sqrt()).split(list(self.weight_sigma.shape), 1)
        return self.mean(x) + F.linear(x * inner, self.weight_sigma, self.bias_sigma) * outer
