"""The policy: the one network that collects, is evaluated, saved and exported."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from torch import Tensor, nn

from trainer.envs.spec import MASK, EnvSpec, Obs
from trainer.errors import ConfigError
from trainer.networks import encoders
from trainer.networks.heads import HEADS, State
from trainer.networks.layers import mlp
from trainer.networks.memory import MEMORY, Memory, Sequences
from trainer.networks.observations import Normalizer, Reader


class Policy(nn.Module):
    """Raw observation → normaliser → encoder → memory, if any → perceptron → head."""

    def __init__(
        self,
        spec: EnvSpec,
        head: str,
        head_options: dict[str, Any],
        hidden_sizes: Sequence[int],
        activation: str,
        normalize: bool = False,
        keys: Sequence[Any] | None = None,
        memory: tuple[str, int] | None = None,
        encoder: Callable[[Any], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self._arguments = {
            "head": head,
            "head_options": head_options,
            "hidden_sizes": hidden_sizes,
            "activation": activation,
            "normalize": normalize,
            "keys": keys,
            "memory": memory,
        }
        self.spec = spec
        self.normalizer = Normalizer(spec, normalize)
        self.features = encoders.Features(Reader(spec, self.normalizer, keys), encoder)
        self.memory = Memory(memory[0], self.features.size, memory[1]) if memory else None
        sizes = [memory[1] if memory else self.features.size, *hidden_sizes]
        self.body = mlp(sizes, activation)
        self.head: Any = HEADS[head](spec, sizes[-1], **head_options)
        self.trains_encoder = True  # False where a critic shares the encoder and trains it alone

    def forward(self, obs: Obs) -> Any:
        """The head's output: a distribution, an action or action values."""
        return self.decide(self.recall(self.features(obs), obs), obs.get(MASK))

    def recall(self, features: Tensor, obs: Obs, sequences: Sequences | None = None) -> Tensor:
        """The perceptron's input. A recurrent policy starts from the states stored in `obs`."""
        features = features if self.trains_encoder else features.detach()
        if self.memory is None:
            return features
        if sequences is None:
            return self.memory(features, obs[MEMORY])[0]
        return self.memory.unroll(features, obs[MEMORY], sequences)

    def decide(self, recalled: Tensor, mask: Tensor | None) -> Any:
        return self.head(self.body(recalled), mask)

    def act(self, obs: Obs, state: State, deterministic: bool) -> tuple[Tensor, State]:
        """An action in the head's own form, and the parts of the state that change."""
        x, changed = self.features(obs), {}
        if self.memory is not None:
            x, changed[MEMORY] = self.memory(x, state[MEMORY])
        action, explored = self.head.act(self.body(x), obs.get(MASK), state, deterministic)
        return action, changed | explored

    def initial_state(self, n: int) -> State:
        state = self.head.initial_state(n)
        if self.memory is not None:
            state[MEMORY] = self.memory.from_state.weight.new_zeros(n, self.memory.state_size)
        return state

    def own_parameters(self) -> Iterator[nn.Parameter]:
        """Those that the actor's optimiser trains."""
        others = set() if self.trains_encoder else set(self.features.parameters())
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
        }

    @classmethod
    def from_description(cls, description: dict[str, Any], encoder: Any = None) -> Self:
        """Builds only from our own tables, so a description cannot make it run foreign code."""
        name, arguments = description["encoder"], description["encoder_arguments"]
        if arguments is not None:
            return cls(
                EnvSpec(description["spec"]),
                encoder=lambda space: encoders.BUILT_IN[name](space, **arguments),
                **description["arguments"],
            )
        if encoder is None:
            raise ConfigError(
                f"This policy has an encoder of its own ({name}). Pass what made it: "
                "load_policy(..., encoder=...)."
            )
        return cls(EnvSpec(description["spec"]), encoder=encoder, **description["arguments"])
