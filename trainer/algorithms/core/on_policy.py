"""What the on-policy algorithms share: an actor-critic, and rollouts turned into samples."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, NamedTuple

import numpy as np
from torch import Tensor

from trainer.accelerate.devices import to_device
from trainer.accelerate.nests import leaves
from trainer.algorithms.core.algorithm import Algorithm
from trainer.config.setting_types import FIXED, Count, Positive, Range, Scheduled
from trainer.envs.spec import Obs
from trainer.experience.batches import NO_EXTRAS, NO_INFO, Array
from trainer.experience.ring import Experience
from trainer.experience.samplers import shuffled
from trainer.networks.actions import choose_units, is_continuous
from trainer.networks.conventions import ActionUnits
from trainer.networks.critics import ActorCritic, ValueFunction
from trainer.networks.memory import Sequences


class Samples(NamedTuple, Generic[Array]):
    """Steps of a rollout, each [batch, ...]: arrays in `learn`, tensors in `update`.

    Attributes:
        obs: The observation, as a dict of leaves.
        action: The action, in the form of the policy's head.
        log_prob: Its log-probability under the policy that collected it.
        value: The observation's value before this rollout's updates.
        target: The λ-return.
        advantage: `target` − `value`.
        sequences: For a recurrent policy, what `network` needs beside `obs`.
        info: For each of `train_rl.info_keys`, the step's value.
        extras: What the policy's head stored when it chose `action`, by name.
    """

    obs: Obs
    action: Array
    log_prob: Array
    value: Array
    target: Array
    advantage: Array
    sequences: Sequences | None = None
    info: Mapping[str, Array] = NO_INFO
    extras: Mapping[str, Array] = NO_EXTRAS

    def take(self, rows: np.ndarray) -> "Samples[Array]":
        """These rows of every field."""
        if isinstance(self.action, Tensor):
            index = to_device(rows, self.action.device)
            return self.map(lambda x: x[index])
        return self.map(lambda x: x.take(rows, 0))

    def map(self, fn: Callable[[Any], Any]) -> "Samples[Any]":
        """The samples with `fn` applied to every array."""
        info, extras = self.info, self.extras
        return Samples(
            {name: fn(x) for name, x in self.obs.items()},
            fn(self.action),
            fn(self.log_prob),
            fn(self.value),
            fn(self.target),
            fn(self.advantage),
            None,
            info if info is NO_INFO else {key: fn(x) for key, x in info.items()},
            extras if extras is NO_EXTRAS else {name: fn(x) for name, x in extras.items()},
        )


class OnPolicy(Algorithm):
    """The base of algorithms that learn from their latest rollout, with an actor and a critic.

    A subclass defines `build`, which calls `make_network` and makes an optimiser; `learn`, which
    loops over the `minibatches` of the rollout's `samples`; and `update(batch)`, which takes one
    gradient step and returns what is logged. Annotated attributes of the subclass are settings, as
    those below are. docs/extending.md says more.
    """

    not_saved: ClassVar[Sequence[str]] = ("_resident", "_stand_ins")

    has_critic: ClassVar[bool] = True  # a value function, whose fit to the returns is logged

    _resident = None  # the latest samples, and their copy on the GPU
    _stand_ins = None  # the latest result of `rows_to_train_on` in a team, and its skipped rows

    n_steps: Annotated[Count, FIXED] = 2048
    normalize_advantage: bool = True
    ent_coef: Scheduled = 0.0
    vf_coef: Scheduled = 0.5
    max_grad_norm: Positive | None = 0.5
    log_std_init: float = 0.0
    rescale_actions: Annotated[bool, FIXED] = True
    ortho_init: bool = True
    use_sde: Annotated[bool, FIXED] = False
    sde_sample_freq: Annotated[int, Range(-1)] = -1  # steps; -1 draws once for each rollout

    @property
    def cycle_steps(self) -> int:
        return self.n_steps

    def make_network(self, memory: tuple[bool | str, int] | None = None) -> None:
        """Make `self.policy`, and `self.network` for it and its critic together."""
        if self.use_sde and not is_continuous(self.spec):
            self.refuse(
                f"takes use_sde only with Box actions, not {self.spec.action_space}", "use_sde"
            )
        options: dict[str, Any] = {}
        if self.head_class is None or self.log_std_init:
            options["log_std_init"] = self.log_std_init
        if self.use_sde:
            options["sample_freq"] = self.sde_sample_freq
        head = "state_dependent" if self.use_sde else "stochastic"
        self.policy = self.make_policy(head, memory, **options)
        self.network = self.make_actor_critic()

    def make_actor_critic(self) -> ActorCritic:
        """`self.policy` with a new value function. With `ortho_init`, both get new weights."""
        features = self.critic_features(actor_trains_shared=True)
        memory_size = self.policy.memory.size if self.policy.memory else 0
        critic = ValueFunction(features, self.critic_sizes, self.activation, extra=memory_size)
        network = ActorCritic(self.policy, critic)
        if self.ortho_init:
            network.init_orthogonal()
        return network

    def new_action_units(self) -> ActionUnits:
        return choose_units(self.spec, self.log_std_init) if self.rescale_actions else []

    def samples(self, experience: Experience, lam: float) -> tuple[Samples, np.ndarray]:
        """The latest rollout with its λ-returns, and for each row the row to train on in its place.

        That is the row itself, unless it is no transition: then another, so that shapes stay fixed.
        """
        rollout = experience.latest(self.n_steps)
        log_prob, value = self.infer(self.estimates_for_samples, rollout.obs, rollout.action)
        value_of = functools.partial(self.infer, self.value_for_returns)
        target = rollout.returns(value, value_of, self.gamma, lam)
        samples = Samples(
            rollout.obs,
            rollout.action,
            log_prob,
            value,
            target,
            advantage=target - value,
            info=rollout.info,
            extras=rollout.extras,
        )
        skipped = rollout.skipped.ravel()
        real = ~skipped if skipped.any() else slice(None)
        self._log_fit(value[real], target[real])
        return samples, self.rows_to_train_on(skipped)

    def rows_to_train_on(self, skipped: np.ndarray) -> np.ndarray:
        """Each row's own number, but for the `skipped` that of another one, drawn at random."""
        rows = np.arange(len(skipped))
        if not skipped.any():
            return rows
        real = rows[~skipped]
        if not len(real):
            return real
        rows[skipped] = self.rng.choice(real, skipped.sum())
        if self.spec.is_of_a_team:
            self._stand_ins = rows, skipped.nonzero()[0]
        return rows

    def estimates_for_samples(self, obs: Obs, action: Tensor) -> tuple[Tensor, Tensor]:
        """The `log_prob` and the `value` that `samples` gives these steps."""
        distribution, value = self.network(obs)
        if self.setup.behaviour is not None:
            distribution = self.setup.behaviour(obs)
        return distribution.log_prob(action), value

    def value_for_returns(self, obs: Obs) -> Tensor:
        """The value from which `samples` bootstraps at the end of a rollout, or at a time limit."""
        return self.network(obs)[1]

    def minibatches(
        self, samples: Samples, rows: np.ndarray, size: int, length: int | None = None
    ) -> Iterator[Samples]:
        """One pass of batches, in random order. With a `length`, they hold whole sequences.

        Sequences tile the rollout, so `length` is lowered until it divides `n_steps`.
        """
        if not len(rows):
            return iter(())
        samples = self._on_device(samples)
        if length is not None:
            length = max(n for n in range(1, min(length, self.n_steps) + 1) if not self.n_steps % n)
            return self._sequences(samples, rows, size, length)
        if self._stand_ins and rows is self._stand_ins[0]:
            # Absent agents can be most of a rollout, so whole batches of stand-ins are left out.
            skipped = self._stand_ins[1]
            rows = np.delete(rows, skipped[: len(skipped) // size * size])
        batches = shuffled(rows, size, self.rng, samples.take)
        if type(samples) is Samples and not any(isinstance(x, Tensor) for x in leaves(samples)):
            return batches
        return (batch for batch in batches)  # which `update_each` takes one at a time

    def _sequences(
        self, samples: Samples, rows: np.ndarray, size: int, length: int
    ) -> Iterator[Samples]:
        by_time = np.arange(len(rows)).reshape(self.n_steps // length, length, -1)
        grid = by_time.swapaxes(0, 1).reshape(length, -1)  # [step, sequence]
        sequences, each = np.arange(grid.shape[1]), max(size // length, 1)
        for steps in shuffled(sequences, each, self.rng, lambda chosen: grid[:, chosen].ravel()):
            real = (rows[steps] == steps).nonzero()[0]
            if len(real):
                wanted = np.resize(real, len(steps))
                batch = samples.take(steps[wanted])
                obs = samples.take(steps).obs  # The memory needs every step, wanted or not.
                yield batch._replace(obs=obs, sequences=Sequences(length, wanted))

    def entropy_bonus(self, entropy: Tensor) -> Tensor | float:
        """`ent_coef` × entropy. A constant 0 spares the backward pass through it."""
        if not isinstance(self.ent_coef, Tensor) and self.ent_coef == 0:
            return 0.0
        return self.ent_coef * entropy

    def _log_fit(self, value: np.ndarray, target: np.ndarray) -> None:
        if self.has_critic and len(target) and (spread := target.var()):
            explained = 1 - (target - value).var() / spread
            self.setup.means.add("diagnostics/explained_variance", float(explained))

    def _on_device(self, samples: Samples) -> Samples:
        """The samples on the learner's device. A rollout goes to a GPU once, for all its passes."""
        device = self.setup.accelerator.device
        if device == "cpu":
            return samples
        if self._resident is None or self._resident[0] is not samples:
            self._resident = samples, samples.map(lambda x: to_device(x, device))
        return self._resident[1]
