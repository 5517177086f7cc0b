"""Heads: from a policy's last hidden layer to an action."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from trainer.envs.spec import EnvSpec
from trainer.networks.actions import Clipped, Enumerated, Scaled
from trainer.networks.distributions import (
    Categorical,
    Gaussian,
    Product,
    SquashedGaussian,
    masked,
)
from trainer.networks.layers import ACTIVATIONS, NoisyLinear

State = dict[str, Tensor]  # [env, ...] tensors that acting carries from step to step


class Head(nn.Module):
    """Built as `Head(spec, inputs, **options)`. Calling it gives a distribution, or the like."""

    packed: Any  # turns its actions into packed ones

    def act(
        self, latent: Tensor, mask: Tensor | None, state: State, deterministic: bool
    ) -> tuple[Tensor, State]:
        distribution = self(latent, mask)
        return distribution.mode() if deterministic else distribution.sample(), {}

    def initial_state(self, n: int) -> State:
        return {}

    def refresh(self, state: State, step: int) -> None:
        """Called before each step of a rollout."""


class StochasticHead(Head):
    """Any action space: a categorical for each discrete entry, a Gaussian for each Box entry."""

    def __init__(self, spec: EnvSpec, inputs: int, log_std_init: float = 0.0) -> None:
        super().__init__()
        self.packed, self._is_index = Clipped(spec), spec.is_discrete
        options = [
            n
            for leaf in spec.actions
            for n in (leaf.counts if leaf.kind == "discrete" else [0] * leaf.size)
        ]
        # Neighbouring entries of one kind share a distribution. 0 options stands for a Box.
        self._runs = [(n, len(list(run))) for n, run in itertools.groupby(options)]
        self.output = nn.Linear(inputs, sum(n or 1 for n in options))
        if 0 in options:
            self.log_std = nn.Parameter(torch.full((options.count(0),), float(log_std_init)))

    def forward(self, latent: Tensor, mask: Tensor | None) -> Any:
        outputs = self.output(latent)
        if self._is_index:
            return Categorical(masked(outputs, mask))
        parts: list[Any] = []
        used = flags = boxes = 0
        for n, width in self._runs:
            part = outputs if len(self._runs) == 1 else outputs[:, used : used + (n or 1) * width]
            if n:
                legal = None if mask is None else mask[:, flags : flags + n * width]
                parts.append(Categorical(masked(part, legal).unflatten(1, (width, n))))
            else:
                log_std = (
                    self.log_std if len(self._runs) == 1 else self.log_std[boxes : boxes + width]
                )
                parts.append(Gaussian(part, log_std))
            used, flags, boxes = used + part.shape[1], flags + n * width, boxes + width * (not n)
        return (
            parts[0]
            if not flags and len(parts) == 1
            else Product(parts, [w for _, w in self._runs])
        )


class StateDependentHead(Head):
    """gSDE (Raffin et al., 2021): noise that is linear in the latent, and held for some steps."""

    def __init__(
        self, spec: EnvSpec, inputs: int, log_std_init: float = 0.0, sample_freq: int = -1
    ) -> None:
        super().__init__()
        self.packed, self._sample_freq = Clipped(spec), sample_freq
        self.output = nn.Linear(inputs, spec.action_size)
        self.log_std = nn.Parameter(torch.full((inputs, spec.action_size), float(log_std_init)))

    def forward(self, latent: Tensor, mask: Tensor | None) -> Gaussian:
        variance = latent.detach().square() @ (2 * self.log_std).exp()
        return Gaussian(self.output(latent), 0.5 * (variance + 1e-6).log())

    def act(
        self, latent: Tensor, mask: Tensor | None, state: State, deterministic: bool
    ) -> tuple[Tensor, State]:
        if deterministic:
            return self.output(latent), {}
        noise = torch.bmm(latent[:, None], state["directions"] * self.log_std.exp())
        return self.output(latent) + noise[:, 0], {}

    def initial_state(self, n: int) -> State:
        return {"directions": torch.randn(n, *self.log_std.shape, device=self.log_std.device)}

    def refresh(self, state: State, step: int) -> None:
        if step == 0 or (self._sample_freq > 0 and step % self._sample_freq == 0):
            state["directions"].normal_()


class SoftHead(Head):
    """SAC's: a squashed Gaussian for Box actions, a categorical over discrete combinations."""

    def __init__(self, spec: EnvSpec, inputs: int) -> None:
        super().__init__()
        self.packed = Enumerated(spec) if spec.choices else Scaled(spec)
        self.output = nn.Linear(inputs, self.packed.count if spec.choices else spec.action_size)
        self.log_std = None if spec.choices else nn.Linear(inputs, spec.action_size)

    def forward(self, latent: Tensor, mask: Tensor | None) -> Categorical | SquashedGaussian:
        if self.log_std is None:
            return Categorical(masked(self.output(latent), self.packed.legal(mask)))
        return SquashedGaussian(self.output(latent), self.log_std(latent).clamp(-20, 2))


class BoundedHead(Head):
    """A Gaussian around a mean in [−1, 1], with one deviation for all states.

    Unlike a squashed Gaussian, it gives recorded actions at the limits an ordinary likelihood.
    """

    def __init__(self, spec: EnvSpec, inputs: int) -> None:
        super().__init__()
        self.packed = Scaled(spec)
        self.output = nn.Linear(inputs, spec.action_size)
        self.log_std = nn.Parameter(torch.zeros(spec.action_size))

    def forward(self, latent: Tensor, mask: Tensor | None) -> Gaussian:
        return Gaussian(self.output(latent).tanh(), self.log_std.clamp(-5, 2))


class DeterministicHead(Head):
    """An action in [−1, 1], explored by Ornstein-Uhlenbeck noise: Gaussian, when `theta` is 1."""

    noise_scale: Tensor

    def __init__(self, spec: EnvSpec, inputs: int, theta: float = 1.0) -> None:
        super().__init__()
        self.packed, self._theta = Scaled(spec), theta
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
        if self._theta < 1:
            noise = noise + (1 - self._theta) * state["drift"]
        return (action + noise).clamp(-1, 1), {"drift": noise} if self._theta < 1 else {}

    def initial_state(self, n: int) -> State:
        drift = self.noise_scale.new_zeros(n, self.output.out_features)
        return {"drift": drift} if self._theta < 1 else {}


class QHead(Head):
    """Action values as [batch, action, quantile], explored ε-greedily and by noisy layers.

    With `hidden`, each stream (advantages, and the state value if dueling) has a layer of its own.
    """

    epsilon: Tensor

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
        super().__init__()
        self.packed, self._quantiles, self._noisy = Enumerated(spec), quantiles, noisy
        linear, sizes = NoisyLinear if noisy else nn.Linear, [inputs, *filter(None, [hidden])]
        self.streams = nn.ModuleList(
            nn.ModuleList(map(linear, sizes, [*sizes[1:], width * quantiles]))
            for width in [self.packed.count, 1][: 1 + dueling]
        )
        self.activation = ACTIVATIONS[activation]()
        self.register_buffer("epsilon", torch.zeros(()))

    def forward(self, latent: Tensor, mask: Tensor | None, draws: int = 1) -> Tensor:
        outputs = []
        for stream in self.streams:
            x = latent
            for number, layer in enumerate(stream):  # type: ignore[arg-type,var-annotated]
                x = self.activation(x) if number else x
                x = layer(x, draws) if self._noisy else layer(x)
            outputs.append(x.unflatten(1, (-1, self._quantiles)))
        if len(outputs) == 1:
            return outputs[0]
        advantage, value = outputs
        return value + advantage - advantage.mean(1, keepdim=True)

    def best(self, q: Tensor, mask: Tensor | None) -> Tensor:
        legal = self.packed.legal(mask)
        return (q.mean(2) if legal is None else torch.where(legal, q.mean(2), -torch.inf)).argmax(1)

    def act(
        self, latent: Tensor, mask: Tensor | None, state: State, deterministic: bool
    ) -> tuple[Tensor, State]:
        n = latent.shape[0]
        best = self.best(self(latent, mask, 0 if deterministic else n), mask)
        if deterministic:
            return best, {}
        explore = torch.rand(n, device=latent.device) < self.epsilon
        return torch.where(explore, self.packed.random(n, mask), best), {}


HEADS: dict[str, Any] = {
    "stochastic": StochasticHead,
    "state_dependent": StateDependentHead,
    "soft": SoftHead,
    "bounded": BoundedHead,
    "deterministic": DeterministicHead,
    "q": QHead,
}
