"""The policy: the one network that collects, is evaluated, saved and exported."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from trainer.envs.spec import MASK, EnvSpec, Obs
from trainer.envs.statistics import Statistics
from trainer.errors import ConfigError, suggestion
from trainer.experience.batches import Batch
from trainer.experience.storage import Layout
from trainer.networks import encoders
from trainer.networks.conventions import ActionUnits, Conventions
from trainer.networks.heads import HEADS, GaussianHead, Head, State
from trainer.networks.layers import mlp
from trainer.networks.memory import MEMORY, Memory, Sequences
from trainer.networks.observations import Normalizer, Reader
from trainer.networks.own_head import make_own_head


class Policy(nn.Module):
    """The network that acts: normaliser → encoder → memory, if any → perceptron → head.

    `head` is the name of one of ours, or what makes a user's. `memory` is a kind and a size.
    `convolves_planes` and `action_units` are the run's `Conventions`. The two norms are `mlp`'s.
    """

    # What normalising wrappers had measured in training. Evaluation's wrappers are frozen at it.
    wrapper_statistics: Statistics = {}  # noqa: RUF012
    not_saved = ("wrapper_statistics",)  # with the algorithm; the environments' state holds them
    agent_number = 0  # within its team, of the agent for which it was read from a checkpoint

    def __init__(
        self,
        spec: EnvSpec,
        head: str | Callable[..., Head],
        head_options: dict[str, Any],
        hidden_sizes: Sequence[int],
        activation: str,
        normalize: bool = False,
        keys: Sequence[Any] | None = None,
        memory: tuple[str, int] | None = None,
        encoder: Callable[[Any], nn.Module] | None = None,
        convolves_planes: bool = True,
        action_units: ActionUnits | None = None,
        layer_norm: bool = False,
        batch_norm: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.normalizer = Normalizer(spec, normalize)
        reader = Reader(spec, self.normalizer, keys, convolves_planes)
        self.features = encoders.Features(reader, encoder)
        inputs, may_wait = self.features.size, spec.is_turn_based
        self.memory = Memory(memory[0], inputs, memory[1], may_wait) if memory else None
        sizes = [memory[1] if memory else self.features.size, *hidden_sizes]
        self.body = mlp(sizes, activation, layer_norm, batch_norm)
        self.head = _make_head(head, spec, sizes[-1], head_options)
        if action_units and isinstance(self.head, GaussianHead):
            self.head.set_units(action_units)
        else:
            action_units = []
        self.trains_encoder = True  # False where a critic shares the encoder and trains it alone
        self.trains_memory = True  # and likewise the memory
        self._has_own_head = not isinstance(head, str)
        self._arguments = {
            "head": type(self.head).__name__ if self._has_own_head else head,
            "head_options": head_options,
            "hidden_sizes": hidden_sizes,
            "activation": activation,
            "normalize": normalize,
            "keys": keys,
            "memory": memory,
            "convolves_planes": convolves_planes,
            "action_units": action_units,
            "layer_norm": layer_norm,
            "batch_norm": batch_norm,
        }

    def forward(self, obs: Obs, sequences: Sequences | None = None) -> Any:
        """The head's output: a distribution, an action or action values."""
        recalled, mask = self.recall(self.features(obs), obs, sequences), obs.get(MASK)
        if sequences is not None:
            recalled, mask = sequences.wanted(recalled), sequences.wanted(mask)
        return self.decide(recalled, mask)

    def recall(self, features: Tensor, obs: Obs, sequences: Sequences | None = None) -> Tensor:
        """The perceptron's input. A recurrent policy starts from the states stored in `obs`."""
        features = features if self.trains_encoder else features.detach()
        if self.memory is None:
            return features
        if sequences is None:
            recalled = self.memory(features, obs[MEMORY])[0]
        else:
            recalled = self.memory.unroll(features, obs[MEMORY], sequences)
        return recalled if self.trains_memory else recalled.detach()

    def with_fresh_memory(self, batch: Batch[Tensor], length: int) -> Batch[Tensor]:
        """A batch from `Windows`, with the states that today's weights give along each window.

        Only a window's first state is the stored one, and gradients flow back as far as that.
        """
        assert self.memory is not None
        before, after = self.memory.states(self.features(batch.obs), batch.obs[MEMORY], length)
        return batch._replace(
            obs=batch.obs | {MEMORY: before}, next_obs=batch.next_obs | {MEMORY: after}
        )

    def decide(self, recalled: Tensor, mask: Tensor | None) -> Any:
        """The head's output for what `recall` gave."""
        return self.head(self.body(recalled), mask)

    def act(self, obs: Obs, state: State, deterministic: bool) -> tuple[Tensor, State]:
        """An action in the head's own form, and its extras and the state that changes, by name."""
        x = self.features(obs)
        changed = {}
        if self.memory is not None:
            x, changed[MEMORY] = self.memory(x, state[MEMORY])
        action, from_head = self.head.act(self.body(x), obs.get(MASK), state, deterministic)
        return action, changed | from_head

    def initial_state(self, n: int) -> State:
        """The state with which `n` environments begin an episode. It has room for the extras."""
        state = self.head.initial_state(n)
        for name, shape in self.head.extras.items():
            state.setdefault(name, next(self.parameters()).new_zeros(n, *shape))
        if self.memory is not None:
            state[MEMORY] = self.memory.from_state.weight.new_zeros(n, self.memory.state_size)
        return state

    def stored_layout(self) -> Layout:
        """The leaves of an observation as the ring stores it, which include any memory."""
        layout = self.spec.observation_layout()
        if self.memory is not None:
            layout[MEMORY] = (self.memory.state_size,), np.dtype(np.float32)
        return layout

    def own_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that the actor's optimiser trains: not those that a critic does."""
        others = set() if self.trains_encoder else set(self.features.parameters())
        if self.memory is not None and not self.trains_memory:
            others.update(self.memory.parameters())
        return (parameter for parameter in self.parameters() if parameter not in others)

    def describe(self) -> dict[str, Any]:
        """Plain data from which `from_description` builds the same architecture."""
        encoder = self.features.encoder
        name = type(encoder).__name__
        is_ours = encoders.BUILT_IN.get(name) is type(encoder)
        return {
            "spec": self.spec.description,
            "arguments": self._arguments,
            "encoder": name,
            "encoder_arguments": getattr(encoder, "arguments", {}) if is_ours else None,
            "has_own_head": self._has_own_head,
        }

    @classmethod
    def from_description(
        cls,
        description: dict[str, Any],
        encoder: Callable[..., nn.Module] | None = None,
        head: Callable[..., Head] | None = None,
    ) -> Self:
        """A new policy of that architecture. A user's `encoder` and `head` have to be given.

        The rest comes from our own tables, so a description cannot make it run foreign code.
        """
        arguments = description["arguments"] | Conventions.of_saved(description)._asdict()
        if description["encoder_arguments"] is not None:
            built_in = encoders.BUILT_IN[description["encoder"]]
            encoder = functools.partial(built_in, **description["encoder_arguments"])
        elif encoder is None:
            raise ConfigError(
                f"This policy has an encoder of its own ({description['encoder']}). Pass what "
                "made it: load_policy(..., encoder=...)."
            )
        if description.get("has_own_head"):
            if head is None:
                raise ConfigError(
                    f"This policy has a head of its own ({arguments['head']}). Pass what made "
                    "it: load_policy(..., head=...). The commands find the algorithm's head_class."
                )
            arguments["head"] = head
        return cls(EnvSpec(description["spec"]), encoder=encoder, **arguments)


def _make_head(
    head: str | Callable[..., Head], spec: EnvSpec, inputs: int, options: dict[str, Any]
) -> Head:
    if not isinstance(head, str):
        return make_own_head(head, spec, inputs, options)
    if head not in HEADS:
        raise ConfigError(f"There is no head called '{head}'.{suggestion(head, HEADS)}")
    make: Callable[..., Head] = HEADS[head]
    return make(spec, inputs, **options)
