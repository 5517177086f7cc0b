"""Value functions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.envs.spec import MASK, Obs
from trainer.networks.actions import ActionForm, Enumerated
from trainer.networks.distributions import Distribution, one_hot
from trainer.networks.encoders import BUILT_IN, Features
from trainer.networks.heads import StateDependentHead, StochasticHead
from trainer.networks.layers import Ensemble, init_orthogonal, mlp
from trainer.networks.memory import MEMORY, Sequences
from trainer.networks.observations import Reader
from trainer.networks.policy import Policy


class ValueFunction(nn.Module):
    """V(s), as [batch]. `extra` counts inputs beside the features, such as a memory's output."""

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
        """The value, from features that have been computed already."""
        return self.output(self.body(x)).squeeze(-1)


class ActorCritic(nn.Module):
    """A policy and a value function in one pass, so that what they share is computed once.

    The critic of a recurrent policy sees the memory's output beside its own features.
    """

    def __init__(self, policy: Policy, critic: ValueFunction) -> None:
        super().__init__()
        self.policy = policy
        self.critic = critic

    def forward(self, obs: Obs, sequences: Sequences | None = None) -> tuple[Distribution, Tensor]:
        policy, critic = self.policy, self.critic
        mask = obs.get(MASK)
        features = policy.features(obs)
        for_actor = policy.recall(features, obs, sequences)
        for_critic = features if critic.features is policy.features else critic.features(obs)
        if policy.memory is not None:
            for_critic = torch.cat([for_critic, for_actor], 1)
        if sequences is not None:
            for_actor, for_critic, mask = map(sequences.wanted, (for_actor, for_critic, mask))
        return policy.decide(for_actor, mask), critic.from_features(for_critic)

    def init_orthogonal(self) -> None:
        """Draw orthogonal weights, with gains of √2, 0.01 for the action and 1 for the value.

        The layers that a user made, in an encoder or a head, stay as they are.
        """
        for network in (self.policy, self.critic):
            init_orthogonal(network.body, math.sqrt(2))
        for features in dict.fromkeys([self.policy.features, self.critic.features]):
            if type(features.encoder) in BUILT_IN.values():
                init_orthogonal(features, math.sqrt(2))
        if isinstance(self.policy.head, StochasticHead | StateDependentHead):
            init_orthogonal(self.policy.head.output, 0.01)
        init_orthogonal(self.critic.output, 1.0)


class RecurrentFeatures(nn.Module):
    """A critic's own features, joined with the output of a recurrent policy's memory."""

    def __init__(self, own: Features, policy: Policy) -> None:
        super().__init__()
        assert policy.memory is not None
        self.own = own
        self.of_policy = policy.features
        self.memory = policy.memory
        self.size = own.size + policy.memory.size

    @property
    def reader(self) -> Reader:
        return self.own.reader

    def forward(self, obs: Obs) -> Tensor:
        seen = self.of_policy(obs)
        own = seen if self.own is self.of_policy else self.own(obs)
        return torch.cat([own, self.memory(seen, obs[MEMORY])[0]], 1)


class QFunctions(nn.Module):
    """An ensemble of Q(s, a), as [critic, batch, outputs].

    Call it as `critic(obs, action)`. For discrete actions, an action of None gives one output for
    each of them. A third argument, from `draw_members`, picks some of the critics.

    Args:
        features: The encoder, from the algorithm's `critic_features()`.
        actions: The form of the policy's actions, `policy.head.packed`.
        n: The number of critics.
        hidden_sizes: The widths of each critic's hidden layers.
        activation: The name of their activation, such as 'relu'.
        outputs: The numbers that each critic gives for a Box action, such as quantiles.
        dropout: The share of hidden units that is dropped, in target networks too.
        layer_norm: Whether hidden layers are normalised.
        batch_norm: The `momentum`, `eps` and `warmup` of a batch renormalisation before each layer.
    """

    def __init__(
        self,
        features: Features | RecurrentFeatures,
        actions: ActionForm,
        n: int,
        hidden_sizes: Sequence[int],
        activation: str,
        outputs: int = 1,
        dropout: float = 0.0,
        layer_norm: bool = False,
        batch_norm: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.arguments = {  # with which a checkpoint's reader builds it again
            "n": n,
            "hidden_sizes": tuple(hidden_sizes),
            "activation": activation,
            "outputs": outputs,
            "dropout": dropout,
            "layer_norm": layer_norm,
            "batch_norm": batch_norm,
        }
        self.features = features
        self._choices = actions.count if isinstance(actions, Enumerated) else None
        inputs = features.size + (0 if self._choices else actions.layout[0][0])
        sizes = [inputs, *hidden_sizes, self._choices or outputs]
        self.ensemble = Ensemble(n, sizes, activation, dropout, layer_norm, batch_norm)

    def forward(self, obs: Obs, action: Tensor | None, members: Tensor | None = None) -> Tensor:
        x = self.features(obs)
        if action is None:
            return self.ensemble(x, members)
        if self._choices:
            return (self.ensemble(x, members) * one_hot(action, self._choices)).sum(2, keepdim=True)
        return self.ensemble(torch.cat([x, action], 1), members)

    def draw_members(self, count: int | None) -> Tensor | None:
        """The indices of `count` different critics, drawn at random. None stands for all."""
        stack = self.ensemble.weights[0]
        return torch.randperm(len(stack), device=stack.device)[:count] if count else None

    def of_first(self, obs: Obs, action: Tensor) -> Tensor:
        """The first critic's values, as an ensemble of one. The others are not computed."""
        return self(obs, action, torch.arange(1, device=action.device))

    def of_several(self, obs: Obs, actions: Tensor) -> Tensor:
        """The values of [n, batch, entry] Box actions, as [critic, n, batch]. It encodes once."""
        x = self.features(obs)
        rows = torch.cat([x.expand(len(actions), *x.shape), actions], 2).flatten(0, 1)
        return self.ensemble(rows).reshape(-1, *actions.shape[:2])
