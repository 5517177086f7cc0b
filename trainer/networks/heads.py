"""Heads: from a policy's last hidden layer to an action."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from trainer.config.setting_types import convert
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError
from trainer.networks.actions import (
    ActionForm,
    Clipped,
    Enumerated,
    Scaled,
    is_continuous,
    is_enumerable,
)
from trainer.networks.conventions import ActionUnits
from trainer.networks.distributions import (
    Categorical,
    Distribution,
    FromTorch,
    Gaussian,
    Product,
    SquashedGaussian,
    masked,
)
from trainer.networks.layers import ACTIVATIONS, NoisyLinear, UnitScale, mlp

State = dict[str, Tensor]  # [env, ...] tensors that acting carries from step to step
Actions = Literal["clipped", "scaled", "enumerated"]


class Head(nn.Module):
    """The base of a policy's last part, which turns its last hidden layer into an action.

    A subclass is built as `MyHead(spec, inputs)`, where `inputs` is that layer's width. Its
    `forward(latent, mask)` returns a `Distribution`, or one of `torch.distributions`. A head that
    returns something else also defines `act`.

    Args:
        spec: The environment's `observation_space`, `action_space` and `action_size`.
        actions: The form of its actions. 'clipped' is in the environment's units: an index for a
            Discrete space, and otherwise a float vector. 'scaled' is a Box action in [−1, 1].
            'enumerated' is an index into all `packed.count` combinations of discrete entries.

    Attributes:
        extras: The shape, by name, of each value that `act` returns beside an action. They are
            stored with every step, and reach a loss as `batch.extras[name]`.
    """

    extras: Mapping[str, tuple[int, ...]] = {}
    packed: ActionForm  # Calling it turns the head's actions into the environment's.

    def __init__(self, spec: EnvSpec, actions: Actions = "clipped") -> None:
        super().__init__()
        name = type(self).__name__
        actions = convert(actions, Actions, f"{name}'s actions")
        form, fits = {
            "clipped": (Clipped, True),
            "scaled": (Scaled, is_continuous(spec)),
            "enumerated": (Enumerated, is_enumerable(spec)),
        }[actions]
        if not fits:
            raise ConfigError(f"{name} has {actions} actions, which {spec.action_space} cannot be.")
        self.packed = form(spec)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)
        return FromTorch(output) if isinstance(output, torch.distributions.Distribution) else output

    def act(
        self, latent: Tensor, mask: Tensor | None, state: State, deterministic: bool
    ) -> tuple[Tensor, State]:
        """An action for each environment, and by name its extras and any state that changes."""
        distribution = self(latent, mask)
        action = distribution.mode() if deterministic else distribution.sample()
        return action, {}

    def initial_state(self, n: int) -> State:
        """The state with which `n` environments begin an episode."""
        return {}

    def refresh(self, state: State, step: int) -> None:
        """Change the state in place, if it is due. Called before each step of a rollout."""


class GaussianHead(Head):
    """The base of heads that draw Box entries from a Gaussian, in the environment's units.

    Their weights give means near 0 and deviations near 1. Where the range of an entry is far from
    those, `set_units` has them counted from a centre, and in a unit, that suit it.
    """

    centre: Tensor
    unit: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec, "clipped")
        self.is_rescaled = False

    def set_units(self, units: ActionUnits) -> None:
        centre, unit = torch.tensor(units).T
        self.register_buffer("centre", centre.clone(), persistent=False)
        self.register_buffer("unit", unit.clone(), persistent=False)
        self.is_rescaled = True

    def _gaussian(self, mean: Tensor, log_std: Tensor, entries: slice = slice(None)) -> Gaussian:
        """The distribution of these Box entries, given in the head's own units."""
        if not self.is_rescaled:
            return Gaussian(mean, log_std)
        unit = self.unit[entries]
        return Gaussian(self.centre[entries] + unit * mean, log_std + unit.log())


class _Stretch(NamedTuple):
    """Neighbouring entries of an action that are of one kind, and so share a distribution."""

    options: int  # of each entry; 0 stands for a Box
    entries: int


class StochasticHead(GaussianHead):
    """PPO's head: a categorical for each discrete entry, and a Gaussian for each Box entry."""

    def __init__(self, spec: EnvSpec, inputs: int, log_std_init: float = 0.0) -> None:
        super().__init__(spec)
        self._is_index = spec.is_discrete
        options: list[int] = []
        for leaf in spec.actions:
            options += leaf.counts if leaf.kind == "discrete" else [0] * leaf.size
        self._stretches = [_Stretch(n, len(list(same))) for n, same in itertools.groupby(options)]
        self.output = nn.Linear(inputs, sum(n or 1 for n in options))
        if 0 in options:
            self.log_std = nn.Parameter(torch.full((options.count(0),), float(log_std_init)))

    def forward(self, latent: Tensor, mask: Tensor | None) -> Distribution:
        outputs = self.output(latent)
        if self._is_index:
            return Categorical(masked(outputs, mask))
        if len(self._stretches) == 1 and not self._stretches[0].options:
            return self._gaussian(outputs, self.log_std)

        parts: list[Distribution] = []
        flags = boxes = 0  # outputs used so far: for discrete options, and for Box entries
        for options, entries in self._stretches:
            first = flags + boxes
            if options:
                width = options * entries
                legal = None if mask is None else mask[:, flags : flags + width]
                logits = masked(outputs[:, first : first + width], legal)
                parts.append(Categorical(logits.unflatten(1, (entries, options))))
                flags += width
            else:
                mean = outputs[:, first : first + entries]
                own = slice(boxes, boxes + entries)
                parts.append(self._gaussian(mean, self.log_std[own], own))
                boxes += entries
        return Product(parts, [stretch.entries for stretch in self._stretches])


class StateDependentHead(GaussianHead):
    """gSDE (Raffin et al., 2021): noise that is linear in the latent, and held for some steps."""

    def __init__(
        self, spec: EnvSpec, inputs: int, log_std_init: float = 0.0, sample_freq: int = -1
    ) -> None:
        super().__init__(spec)
        self._sample_freq = sample_freq
        self.output = nn.Linear(inputs, spec.action_size)
        self.log_std = nn.Parameter(torch.full((inputs, spec.action_size), float(log_std_init)))

    def forward(self, latent: Tensor, mask: Tensor | None) -> Gaussian:
        variance = latent.detach().square() @ (2 * self.log_std).exp()
        return self._gaussian(self.output(latent), 0.5 * (variance + 1e-6).log())

    def act(
        self, latent: Tensor, mask: Tensor | None, state: State, deterministic: bool
    ) -> tuple[Tensor, State]:
        action = self.output(latent)
        if not deterministic:
            noise = torch.bmm(latent[:, None], state["directions"] * self.log_std.exp())
            action = action + noise[:, 0]
        return (self.centre + self.unit * action if self.is_rescaled else action), {}

    def initial_state(self, n: int) -> State:
        return {"directions": torch.randn(n, *self.log_std.shape, device=self.log_std.device)}

    def refresh(self, state: State, step: int) -> None:
        if step == 0 or (self._sample_freq > 0 and step % self._sample_freq == 0):
            state["directions"].normal_()


class SoftHead(Head):
    """SAC's head: a squashed Gaussian for a Box, or a categorical over discrete combinations."""

    def __init__(self, spec: EnvSpec, inputs: int) -> None:
        super().__init__(spec, "enumerated" if spec.choices else "scaled")
        self.log_std: nn.Linear | None
        if isinstance(self.packed, Enumerated):
            self.output = nn.Linear(inputs, self.packed.count)
            self.log_std = None
        else:
            self.output = nn.Linear(inputs, spec.action_size)
            self.log_std = nn.Linear(inputs, spec.action_size)

    def forward(self, latent: Tensor, mask: Tensor | None) -> Categorical | SquashedGaussian:
        if self.log_std is None:
            return Categorical(masked(self.output(latent), self.packed.legal(mask)))
        return SquashedGaussian(self.output(latent), self.log_std(latent).clamp(-20, 2))


class BoundedHead(Head):
    """A Gaussian around a mean in [−1, 1], with one deviation for all states.

    Unlike a squashed Gaussian, it gives recorded actions at the limits an ordinary likelihood.
    """

    def __init__(self, spec: EnvSpec, inputs: int) -> None:
        super().__init__(spec, "scaled")
        self.output = nn.Linear(inputs, spec.action_size)
        self.log_std = nn.Parameter(torch.zeros(spec.action_size))

    def forward(self, latent: Tensor, mask: Tensor | None) -> Gaussian:
        return Gaussian(self.output(latent).tanh(), self.log_std.clamp(-5, 2))


class DeterministicHead(Head):
    """TD3's head: an action in [−1, 1], explored by noise of deviation `noise_scale`.

    The noise is Gaussian, or with a `theta` below 1 an Ornstein-Uhlenbeck process.
    """

    noise_scale: Tensor

    def __init__(self, spec: EnvSpec, inputs: int, theta: float = 1.0) -> None:
        super().__init__(spec, "scaled")
        self._theta = theta
        self.output = nn.Linear(inputs, spec.action_size)
        self.register_buffer("noise_scale", torch.zeros(()))

    def forward(self, latent: Tensor, mask: Tensor | None) -> Tensor:
        return self.output(latent).tanh()

    def act(
        self, latent: Tensor, mask: Tensor | None, state: State, deterministic: bool
    ) -> tuple[Tensor, State]:
        action = self(latent, mask)
        if deterministic:
            return action, {}
        noise = self.noise_scale * torch.randn_like(action)
        changed = {}
        if self._theta < 1:
            noise = noise + (1 - self._theta) * state["drift"]
            changed["drift"] = noise
        return (action + noise).clamp(-1, 1), changed

    def initial_state(self, n: int) -> State:
        drift = self.noise_scale.new_zeros(n, self.output.out_features)
        return {"drift": drift} if self._theta < 1 else {}


class EmbeddingHead(DeterministicHead):
    """TD7's head: a perceptron that sees an embedding z of its input, beside that input.

    `embed` is frozen. The algorithm trains a copy, and writes its weights here now and then.
    """

    def __init__(
        self, spec: EnvSpec, inputs: int, size: int, layers: Sequence[int], activation: str
    ) -> None:
        sizes = [2 * size, *layers]
        super().__init__(spec, sizes[-1])
        hidden = mlp([inputs, size, size], "elu")
        self.embed = nn.Sequential(hidden, nn.Linear(size, size), UnitScale()).requires_grad_(False)
        self.first = nn.Sequential(nn.Linear(inputs, size), UnitScale())
        self.hidden = mlp(sizes, activation)

    def forward(self, latent: Tensor, mask: Tensor | None) -> Tensor:
        x = torch.cat([self.first(latent), self.embed(latent.detach())], 1)
        return super().forward(self.hidden(x), mask)


class QHead(Head):
    """DQN's head: values as [batch, action, quantile], explored ε-greedily and by noisy layers.

    With `hidden`, each stream (advantages, and the state value if dueling) has a layer of its own.
    """

    epsilon: Tensor
    packed: Enumerated

    def __init__(
        self,
        spec: EnvSpec,
        inputs: int,
        quantiles: int = 1,
        dueling: bool = False,
        noisy: bool = False,
        hidden: int | None = None,
        activation: str = "relu",
    ) -> None:
        super().__init__(spec, "enumerated")
        self._quantiles = quantiles
        self._noisy = noisy
        linear = NoisyLinear if noisy else nn.Linear

        def stream(outputs: int) -> nn.ModuleList:
            if hidden:
                return nn.ModuleList([linear(inputs, hidden), linear(hidden, outputs)])
            return nn.ModuleList([linear(inputs, outputs)])

        self.streams = nn.ModuleList([stream(self.packed.count * quantiles)])
        if dueling:
            self.streams.append(stream(quantiles))
        self.activation = ACTIVATIONS[activation]()
        self.register_buffer("epsilon", torch.zeros(()))

    def forward(self, latent: Tensor, mask: Tensor | None, draws: int = 1) -> Tensor:
        """`draws` counts the noisy layers' independent draws, as `NoisyLinear` takes it."""
        outputs = []
        for stream in self.streams:
            x = latent
            for number, layer in enumerate(stream.children()):
                x = self.activation(x) if number else x
                x = layer(x, draws) if self._noisy else layer(x)
            outputs.append(x.unflatten(1, (-1, self._quantiles)))
        if len(outputs) == 1:
            return outputs[0]
        advantage, value = outputs
        return value + advantage - advantage.mean(1, keepdim=True)

    def best(self, q: Tensor, mask: Tensor | None) -> Tensor:
        """For each row, the legal action with the highest mean over quantiles."""
        values = q.mean(2)
        legal = self.packed.legal(mask)
        if legal is not None:
            values = torch.where(legal, values, -torch.inf)
        return values.argmax(1)

    def act(
        self, latent: Tensor, mask: Tensor | None, state: State, deterministic: bool
    ) -> tuple[Tensor, State]:
        n = latent.shape[0]
        best = self.best(self(latent, mask, 0 if deterministic else n), mask)
        if deterministic:
            return best, {}
        explore = torch.rand(n, device=latent.device) < self.epsilon
        return torch.where(explore, self.packed.random(n, mask), best), {}


# Checkpoints hold these names.
HEADS: dict[str, type[Head]] = {
    "stochastic": StochasticHead,
    "state_dependent": StateDependentHead,
    "soft": SoftHead,
    "bounded": BoundedHead,
    "deterministic": DeterministicHead,
    "embedding": EmbeddingHead,
    "q": QHead,
}
