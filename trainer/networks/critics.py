"""Value functions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.envs.spec import MASK, Obs
from trainer.networks.actions import Clipped, Enumerated
from trainer.networks.distributions import one_hot
from trainer.networks.encoders import BUILT_IN, Features
from trainer.networks.layers import Ensemble, init_orthogonal, mlp
from trainer.networks.memory import Sequences
from trainer.networks.policy import Policy


class ValueFunction(nn.Module):
    """V(s), as [batch]."""

    def __init__(
        self, features: Features, hidden_sizes: Sequence[int], activation: str, extra: int = 0
    ) -> None:
        super().__init__()
        self.arguments = {  # with which a checkpoint's reader builds it again
            "hidden_sizes": tuple(hidden_sizes),
            "activation": activation,
            "extra": extra,
        }
        sizes = [features.size + extra, *hidden_sizes]
        self.features = features
        self.body = mlp(sizes, activation)
        self.output = nn.Linear(sizes[-1], 1)

    def forward(self, obs: Obs) -> Tensor:
        return self.from_features(self.features(obs))

    def from_features(self, x: Tensor) -> Tensor:
        return self.output(self.body(x)).squeeze(-1)


class ActorCritic(nn.Module):
    """A policy and a value function in one pass, so that what they share is computed once.

    The critic of a recurrent policy sees the memory's output beside its own features.
    """

    def __init__(self, policy: Policy, critic: ValueFunction) -> None:
        super().__init__()
        self.policy, self.critic = policy, critic

    def forward(self, obs: Obs, sequences: Sequences | None = None) -> tuple[Any, Tensor]:
        policy, mask = self.policy, obs.get(MASK)
        features = policy.features(obs)
        recalled = policy.recall(features, obs, sequences)
        own = features if self.critic.features is policy.features else self.critic.features(obs)
        own = own if policy.memory is None else torch.cat([own, recalled], 1)
        if sequences is not None:
            recalled, own = (x.index_select(0, sequences.rows) for x in (recalled, own))
            mask = None if mask is None else mask.index_select(0, sequences.rows)
        return policy.decide(recalled, mask), self.critic.from_features(own)

    def init_orthogonal(self) -> None:
        """Gains of √2, then 0.01 for the action and 1 for the value. Not for a user's encoder."""
        for network in (self.policy, self.critic):
            init_orthogonal(network.body, math.sqrt(2))
        for features in dict.fromkeys([self.policy.features, self.critic.features]):
            if type(features.encoder) in BUILT_IN.values():
                init_orthogonal(features, math.sqrt(2))
        init_orthogonal(self.policy.head, 0.01)
        init_orthogonal(self.critic.output, 1.0)


class QFunctions(nn.Module):
    """An ensemble of Q(s, a), as [critic, batch, outputs].

    For discrete actions there is one output for each action, and an action of None gives them all.
    """

    def __init__(
        self,
        features: Features,
        actions: Clipped | Enumerated,
        n: int,
        hidden_sizes: Sequence[int],
        activation: str,
        outputs: int = 1,
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.arguments = {  # with which a checkpoint's reader builds it again
            "n": n,
            "hidden_sizes": tuple(hidden_sizes),
            "activation": activation,
            "outputs": outputs,
            "dropout": dropout,
            "layer_norm": layer_norm,
        }
        self.features = features
        self._choices = actions.count if isinstance(actions, Enumerated) else None
        inputs = features.size + (0 if self._choices else actions.layout[0][0])
        sizes = [inputs, *hidden_sizes, self._choices or outputs]
        self.ensemble = Ensemble(n, sizes, activation, dropout, layer_norm)

    def forward(self, obs: Obs, action: Tensor | None, members: Tensor | None = None) -> Tensor:
        x = self.features(obs)
        if action is None:
            return self.ensemble(x, members)
        if self._choices:
            return (self.ensemble(x, members) * one_hot(action, self._choices)).sum(2, keepdim=True)
        return self.ensemble(torch.cat([x, action], 1), members)

    def draw_members(self, count: int | None) -> Tensor | None:
        """So many different critics, at random. None stands for all."""
        stack = self.ensemble.weights[0]
        return torch.randperm(len(stack), device=stack.device)[:count] if count else None

    def of_first(self, obs: Obs, action: Tensor) -> Tensor:
        """As an ensemble of one. The other critics are not computed."""
        return self(obs, action, torch.arange(1, device=action.device))

    def of_several(self, obs: Obs, actions: Tensor) -> Tensor:
        """[critic, n, batch] for [n, batch, entry] Box actions. The encoder runs once."""
        x = self.features(obs)
        rows = torch.cat([x.expand(len(actions), *x.shape), actions], 2).flatten(0, 1)
        return self.ensemble(rows).reshape(-1, *actions.shape[:2])
