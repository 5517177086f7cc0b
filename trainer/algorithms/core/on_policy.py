"""What PPO, A2C and REINFORCE share: an actor-critic, and rollouts turned into samples."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.nests import map_nest
from trainer.algorithms.core.algorithm import Algorithm
from trainer.config.setting_types import FIXED, Count, Positive, Range, Scheduled
from trainer.envs.spec import Obs, take
from trainer.experience.ring import Experience
from trainer.experience.samplers import shuffled
from trainer.networks.actions import is_continuous
from trainer.networks.critics import ActorCritic, ValueFunction
from trainer.networks.memory import Sequences


class Samples(NamedTuple):
    """Steps of a rollout, each [batch, ...]: arrays in `learn`, tensors in `update`."""

    obs: Obs
    action: Any
    log_prob: Any  # under the policy that collected them
    value: Any
    target: Any  # the λ-return
    advantage: Any
    sequences: Sequences | None = None

    def take(self, rows: np.ndarray) -> "Samples":
        if isinstance(self.action, Tensor):
            index = torch.from_numpy(rows).to(self.action.device, non_blocking=True)
            return Samples(*map_nest(lambda x: x[index], self[:6]))
        return Samples(take(self.obs, rows), *[array.take(rows, 0) for array in self[1:6]])


def standardized(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.std() + 1e-8) if len(x) > 1 else x


class OnPolicy(Algorithm):
    not_saved: ClassVar[Sequence[str]] = ("_resident",)

    n_steps: Annotated[Count, FIXED] = 2048
    normalize_advantage: bool = True
    ent_coef: Scheduled = 0.0
    vf_coef: Scheduled = 0.5
    max_grad_norm: Positive | None = 0.5
    log_std_init: float = 0.0
    ortho_init: bool = True
    use_sde: Annotated[bool, FIXED] = False
    sde_sample_freq: Annotated[int, Range(-1)] = -1  # steps; -1 draws once for each rollout

    @property
    def cycle_steps(self) -> int:
        return self.n_steps

    def make_network(self, memory: tuple[str, int] | None = None) -> None:
        """Sets `self.policy`, and `self.network` for it and its critic together."""
        if self.use_sde and not is_continuous(self.spec):
            self.refuse(
                f"takes use_sde only with Box actions, not {self.spec.action_space}", "use_sde"
            )
        sde: Any = {"sample_freq": self.sde_sample_freq} if self.use_sde else {}
        head = "state_dependent" if sde else "stochastic"
        self.policy = self.make_policy(head, memory, log_std_init=self.log_std_init, **sde)
        features, extra = self.critic_features(actor_trains_shared=True), memory[1] if memory else 0
        self.network = ActorCritic(
            self.policy, ValueFunction(features, self.critic_sizes, self.activation, extra)
        )
        if self.ortho_init:
            self.network.init_orthogonal()

    def samples(self, experience: Experience, lam: float) -> tuple[Samples, np.ndarray]:
        """The latest rollout with its λ-returns, and for each row the row to train on in its place.

        That is the row itself, unless it is no transition: then another, so that shapes stay fixed.
        """
        rollout = experience.latest(self.n_steps)
        log_prob, value = self.infer(self._assess, rollout.obs, rollout.action)
        target = rollout.returns(value, lambda obs: self.infer(self._value, obs), self.gamma, lam)
        rows, skipped = np.arange(len(value)), rollout.skipped.ravel()
        real: Any = slice(None)
        if skipped.any():
            real = rows[~skipped]
            rows[skipped] = self.rng.choice(real, skipped.sum()) if len(real) else -1
        self._log_fit(value[real], target[real])
        samples = Samples(rollout.obs, rollout.action, log_prob, value, target, target - value)
        return samples, rows[rows >= 0]

    def minibatches(
        self, samples: Samples, rows: np.ndarray, size: int, length: int | None = None
    ) -> Iterator[Samples]:
        """One pass in random order; with a `length`, in sequences of that many steps."""
        if not len(rows):
            return
        samples = self._on_device(samples)
        if length is None:
            yield from map(samples.take, shuffled(rows, size, self.rng))
            return
        grid = (
            np.arange(len(rows)).reshape(-1, length, self.n_envs).swapaxes(0, 1).reshape(length, -1)
        )
        for chosen in shuffled(np.arange(grid.shape[1]), max(size // length, 1), self.rng):
            steps = grid[:, chosen].ravel()
            if len(real := (rows[steps] == steps).nonzero()[0]):
                wanted = np.resize(real, len(steps))
                obs = samples.take(steps).obs
                yield samples.take(steps[wanted])._replace(
                    obs=obs, sequences=Sequences(length, wanted)
                )

    def entropy_bonus(self, entropy: Tensor) -> Tensor | float:
        """`ent_coef` × entropy. A constant 0 spares the backward pass through it."""
        return (
            self.ent_coef * entropy if isinstance(self.ent_coef, Tensor) or self.ent_coef else 0.0
        )

    def _log_fit(self, value: np.ndarray, target: np.ndarray) -> None:
        if len(target) and (spread := target.var()):
            explained = 1 - (target - value).var() / spread
            self.setup.means.add("diagnostics/explained_variance", float(explained))

    def _on_device(self, samples: Samples) -> Samples:
        """A rollout goes to a GPU once, and stays there for all its passes."""
        if (device := self.setup.accelerator.device) == "cpu":
            return samples
        if getattr(self, "_resident", (None,))[0] is not samples:
            moved = map_nest(lambda x: torch.as_tensor(x, device=device), samples[:6])
            self._resident: tuple[Samples, Samples] = samples, Samples(*moved)
        return self._resident[1]

    def _assess(self, obs: Obs, action: Tensor) -> tuple[Tensor, Tensor]:
        distribution, value = self.network(obs)
        if self.setup.behaviour is not None:
            distribution = self.setup.behaviour(obs)
        return distribution.log_prob(action), value

    def _value(self, obs: Obs) -> Tensor:
        return self.network(obs)[1]
