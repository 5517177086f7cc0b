"""Action distributions. `log_prob` and `entropy` give one number for each row of the batch."""

import math
from collections.abc import Sequence
from typing import NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.errors import ConfigError

ILLEGAL = -1e8  # finite, so that 0 × its log-probability is 0
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution(Protocol):
    """What a stochastic policy gives for a batch of observations.

    A head may also return one of `torch.distributions`, which is then given this form.
    """

    def sample(self) -> Tensor:
        """A random action for each row. Gradients flow through a continuous one."""

    def mode(self) -> Tensor:
        """The action that a deterministic evaluation takes."""

    def log_prob(self, action: Tensor) -> Tensor:
        """log π(a | s), as [batch]."""

    def entropy(self) -> Tensor:
        """The entropy, as [batch]."""


def one_hot(index: Tensor, n: int) -> Tensor:
    """Floats of shape [..., n], which are 1 at each index and 0 elsewhere."""
    return (index[..., None] == torch.arange(n, device=index.device)).float()


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The scores, with `ILLEGAL` where the mask is false."""
    return scores if mask is None else torch.where(mask, scores, ILLEGAL)


def random_choice(logits: Tensor) -> Tensor:
    """An index drawn from the softmax of the last axis, by the Gumbel-max trick."""
    # Torch draws uniform numbers five times as fast as exponential ones. A 0 must stay finite.
    uniform = torch.rand_like(logits).clamp(min=1e-20)
    return (logits - (-uniform.log()).log()).argmax(-1)


class Categorical:
    """A choice among the options of [batch, option], or one for each of [batch, entry, option]."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.log_probs = logits.log_softmax(-1)

    def sample(self) -> Tensor:
        return random_choice(self.logits)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return (self.log_probs * one_hot(action, self.logits.shape[-1])).flatten(1).sum(1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).flatten(1).sum(1)

    def support(self) -> tuple[Tensor | None, Tensor, Tensor | float]:
        """The terms of an expectation: every action (None), its log-probability and its weight."""
        return None, self.log_probs, self.log_probs.exp()


class Gaussian:
    """Independent normal distributions over the entries of an action."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self) -> Tensor:
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) * (-self.log_std).exp()
        return (-0.5 * z * z - (self.log_std + _HALF_LOG_TAU)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TAU)).sum(-1).expand(len(self.mean))


class SquashedGaussian:
    """The tanh of a Gaussian. Its entropy has no closed form."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self) -> Tensor:
        return self.support()[0]

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def log_prob(self, action: Tensor) -> Tensor:
        u = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self._log_prob(u, (u - self.mean) * (-self.log_std).exp()).squeeze(-1)

    def support(self) -> tuple[Tensor, Tensor, float]:
        """The one term of an expectation: a sample, its [batch, 1] log-density, and weight 1."""
        z = torch.randn_like(self.mean)
        u = self.mean + self.log_std.exp() * z
        return u.tanh(), self._log_prob(u, z), 1.0

    def _log_prob(self, u: Tensor, z: Tensor) -> Tensor:
        # log(1 − tanh²u) = 2 (log 2 − u − softplus(−2u)), which is finite where tanh rounds to 1.
        rest = 2 * (u + F.softplus(-2 * u)) - self.log_std - 0.5 * z * z
        return (rest - (_HALF_LOG_TAU + 2 * math.log(2))).sum(-1, keepdim=True)


class Product:
    """Independent distributions over consecutive entries of a float action vector."""

    def __init__(self, parts: Sequence[Distribution], widths: Sequence[int]) -> None:
        self.parts = parts
        self.widths = list(widths)

    def sample(self) -> Tensor:
        return torch.cat([part.sample().float() for part in self.parts], 1)

    def mode(self) -> Tensor:
        return torch.cat([part.mode().float() for part in self.parts], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.parts, action.split(self.widths, 1), strict=True)
        return torch.stack([part.log_prob(entries) for part, entries in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


class FromTorch:
    """One of `torch.distributions`, with the entries of an action taken as independent."""

    def __init__(self, distribution: torch.distributions.Distribution) -> None:
        self.distribution = distribution

    def sample(self) -> Tensor:
        if self.distribution.has_rsample:
            return self.distribution.rsample()
        return self.distribution.sample()

    def mode(self) -> Tensor:
        """The likeliest action. For a transformed distribution, its base's, transformed."""
        try:
            return _mode_of(self.distribution)
        except NotImplementedError:
            self._refuse("a `mode`")

    def log_prob(self, action: Tensor) -> Tensor:
        return _sum_entries(self.distribution.log_prob(action))

    def entropy(self) -> Tensor:
        """Where torch has no formula, as for the tanh of a Gaussian, one sample's estimate."""
        try:
            return _sum_entries(self.distribution.entropy())
        except NotImplementedError:
            if not self.distribution.has_rsample:
                self._refuse("an `entropy`")
        return -self.log_prob(self.distribution.rsample())

    def support(self) -> tuple[Tensor | None, Tensor, Tensor | float]:
        """The terms of an expectation, as `Categorical` or `SquashedGaussian` gives them."""
        if isinstance(self.distribution, torch.distributions.Categorical):
            return Categorical(self.distribution.logits).support()
        if not self.distribution.has_rsample:
            self._refuse("an `rsample`")
        action = self.distribution.rsample()
        return action, self.log_prob(action)[:, None], 1.0

    def _refuse(self, what: str) -> NoReturn:
        raise ConfigError(
            f"The head returns a {type(self.distribution).__name__}, which lacks {what}. Return an "
            "object of your own instead, with the methods of trainer.Distribution."
        )


def _mode_of(distribution: torch.distributions.Distribution) -> Tensor:
    if isinstance(distribution, torch.distributions.Independent):
        return _mode_of(distribution.base_dist)
    try:
        return distribution.mode
    except NotImplementedError:
        if not isinstance(distribution, torch.distributions.TransformedDistribution):
            raise
    action = _mode_of(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action


def _sum_entries(x: Tensor) -> Tensor:
    return x.flatten(1).sum(1) if x.ndim > 1 else x
