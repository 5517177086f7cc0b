"""Add a curiosity bonus to each rollout's rewards, and save and load what computes it."""

import dataclasses
import inspect
import os
from typing import Any

import numpy as np
import torch
from absl import logging

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import OPTIMIZER_SETTINGS, Learner
from trainer.algorithms.core.on_policy import OnPolicy
from trainer.algorithms.core.state import AlgorithmState, weights_of, without_optimizers
from trainer.config.setting_types import FIXED, has_mark
from trainer.curiosity.base import Curiosity, Steps
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError, RunError
from trainer.experience.ring import Experience
from trainer.networks.observations import Normalizer
from trainer.run import fit, generators
from trainer.run.settings import Settings, without_arguments
from trainer.storage.archives import check_storable
from trainer.storage.checkpoints import Archives, find_checkpoint
from trainer.system.seeds import CURIOSITY, derive_seed

FORMAT_VERSION = 1


class Bonus:
    """What adds to an agent's rewards. This one, of a run without curiosity, adds nothing."""

    learners: tuple[Learner, ...] = ()

    def add_to_rewards(self) -> None:
        """Called after each rollout, before the algorithm learns from it."""

    def begin(self, init_from: str | os.PathLike | None, is_required: bool) -> None:
        """Called in a new run, to take any weights that come from another.

        Unless it `is_required`, a bonus in `init_from` that is missing or does not fit is left.
        """

    def state_dict(self) -> Archives:
        return {}

    def load_state_dict(self, archives: Archives) -> None:
        pass


def make_bonus(settings: Settings, algorithm: Algorithm, experience: Experience) -> Bonus:
    if settings.curiosity is None:
        return Bonus()
    kind = without_arguments(settings.curiosity)
    if not (inspect.isclass(kind) and issubclass(kind, Curiosity)):
        raise ConfigError(
            "train_rl.curiosity must be @EpisodicCuriosity, @ICM, @RND or a subclass of "
            f"trainer.Curiosity, not {getattr(kind, '__name__', kind)}.",
            "train_rl.curiosity",
        )
    if not isinstance(algorithm, OnPolicy):
        raise ConfigError(
            f"{type(algorithm).__name__} cannot take a curiosity bonus: it learns from stored "
            "rewards, and a bonus holds only for the rollout that earned it. Use an on-policy "
            "algorithm (@PPO, @A2C, @REINFORCE or @AWR), or set train_rl.curiosity = None.",
            "train_rl.curiosity",
        )
    seed = derive_seed(settings.seed, CURIOSITY)
    with generators.seeded(seed):  # so that only the bonus sets the run apart from one without
        setup = dataclasses.replace(algorithm.setup, seed=seed, clock=Clock())
        return CuriosityBonus(settings.curiosity(setup), algorithm, experience)


class CuriosityBonus(Bonus):
    """Pays what a `Curiosity` finds new in each rollout, and then lets it learn from that."""

    def __init__(self, curiosity: Curiosity, algorithm: Algorithm, experience: Experience) -> None:
        self.learners = (curiosity,)
        self._curiosity = curiosity
        self._algorithm = algorithm
        self._experience = experience
        self._clock = curiosity.setup.clock  # its own, which counts its own gradient steps
        self._state = AlgorithmState(curiosity)
        self._name = type(curiosity).__name__
        self._is_frozen = curiosity.load_from is not None
        self._normalizers = [part for part in curiosity.modules() if isinstance(part, Normalizer)]
        if type(curiosity).bonus is Curiosity.bonus:
            curiosity.refuse("needs a method bonus(self, steps)")
        try:
            check_storable(self._state.state_dict())
        except TypeError as error:
            raise ConfigError(f"{self._name}: {error}", "train_rl.curiosity") from None

    def add_to_rewards(self) -> None:
        """The bonus comes before the lesson, so what is new is judged before it is learned."""
        steps = self._latest_steps()
        self._clock.total_steps = self._algorithm.setup.clock.total_steps
        self._clock.env_steps = self._experience.end - len(steps.last)
        self._pay(steps)
        self._clock.env_steps = self._experience.end
        if not self._is_frozen:
            self._learn(steps)

    def begin(self, init_from: str | os.PathLike | None, is_required: bool) -> None:
        if self._curiosity.load_from is not None:
            self._freeze_as_in(self._curiosity.load_from)
        elif init_from:
            self._start_from(init_from, is_required)

    def state_dict(self) -> Archives:
        archive = {
            "format_version": FORMAT_VERSION,
            "description": self._description(),
            "spec": self._curiosity.spec.description,
            "gradient_steps": self._clock.gradient_steps,
            "state": self._state.state_dict(),
        }
        return {"curiosity": archive}

    def load_state_dict(self, archives: Archives) -> None:
        if (saved := archives.get("curiosity")) is None:
            return
        heading = f"The run in {self._curiosity.setup.folder} cannot resume"
        fit.require_fit(self._differences(saved), heading)
        self._state.load_state_dict(saved["state"])
        self._clock.gradient_steps = saved["gradient_steps"]

    def _pay(self, steps: Steps) -> None:
        curiosity = self._curiosity
        for name, value in curiosity.set_schedules(self._clock).items():
            curiosity.log(name, value)
        is_paid = ~steps.last
        if not self._is_frozen:
            warmup_left = max(curiosity.warmup_steps - self._clock.env_steps, 0)
            is_paid[:warmup_left] = False
        bonus = np.where(is_paid, float(curiosity.scale) * self._unscaled_bonus(steps), 0)
        if not np.isfinite(bonus).all():
            raise RunError(
                f"{self._name}'s bonus is NaN or infinite at environment step "
                f"{self._experience.end:,}."
            )
        self._experience.add_to_rewards(bonus.reshape(-1, curiosity.n_envs))
        curiosity.log("bonus", bonus.mean())

    def _learn(self, steps: Steps) -> None:
        for normalizer in self._normalizers:
            normalizer.load_state_dict(self._algorithm.policy.normalizer.state_dict())
        metrics = self._curiosity.learn(steps) or {}
        for tag, value in metrics.items():
            self._curiosity.setup.means.add(tag, float(value))

    def _latest_steps(self) -> Steps:
        experience, n_envs = self._experience, self._experience.n_envs
        # With the row before, whose flags outlast its observations in the ring.
        first = experience.end - (self._algorithm.cycle_steps + 1) * n_envs
        indices = np.arange(first, experience.end)
        ended = experience.column("terminated", indices) | experience.column("truncated", indices)
        ended |= indices < 0
        rows = indices[n_envs:]
        return Steps(
            obs=experience.obs(rows),
            action=experience.column("action", rows),
            next_obs=experience.next_obs(rows),
            first=ended[:-n_envs],
            last=ended[n_envs:],
            skipped=experience.column("skipped", rows),
        )

    def _unscaled_bonus(self, steps: Steps) -> np.ndarray:
        given = self._curiosity.bonus(steps)
        bonus = np.asarray(given.detach().cpu() if isinstance(given, torch.Tensor) else given)
        if bonus.shape != steps.last.shape:
            self._curiosity.refuse(
                f"must give one bonus for each step, shape {steps.last.shape}, not {bonus.shape}"
            )
        return bonus

    def _freeze_as_in(self, run: str | os.PathLike) -> None:
        setting = f"{self._name}.load_from"
        heading = f"{setting} = '{run}'"
        try:
            saved = _saved_bonus(run)
        except ConfigError as error:
            raise ConfigError(f"{heading}: {error.message}", setting) from None
        if saved is None:
            raise ConfigError(f"{heading}: that run had no curiosity.", setting)
        fit.require_fit(self._differences(saved), f"{heading} does not fit", setting)
        if not saved["gradient_steps"]:
            raise ConfigError(f"{heading}: that run never trained its bonus.", setting)
        self._state.load_weights(saved["state"])  # with any modules in a list or a helper
        self._curiosity.load_state_dict(self._weights_in(saved), strict=False)
        self._clock.gradient_steps = saved["gradient_steps"]

    def _start_from(self, run: str | os.PathLike, is_required: bool) -> None:
        saved = _saved_bonus(run)
        differences = self._differences(saved) if saved else ["there is a bonus, and there none"]
        if is_required:
            heading = f"The curiosity of --init_from={run} does not fit"
            fit.require_fit(differences, heading, "train_rl.init_parts")
        if saved and differences:
            logging.info("The bonus starts afresh: here, %s.", "; ".join(differences))
        elif saved:
            self._state.load_weights(saved["state"])

    def _description(self) -> dict[str, Any]:
        """What decides the meaning of the weights, beyond their shapes."""
        curiosity = self._curiosity
        found = {"kind": self._name, "normalisation": curiosity.setup.normalize_observations}
        for field in dataclasses.fields(curiosity):
            value = getattr(curiosity, field.name)
            if field.name in OPTIMIZER_SETTINGS:
                continue
            if has_mark(field.type, FIXED) and not callable(value):
                found[field.name] = list(value) if isinstance(value, tuple) else value
        return found

    def _differences(self, saved: dict[str, Any]) -> list[str]:
        if saved["format_version"] > FORMAT_VERSION:
            return [f"the format is {FORMAT_VERSION}, not the newer one. Upgrade rl-trainer"]
        description = self._description()
        labels = {name: f"the bonus's {name}" for name in description}
        differences = fit.value_differences(description, saved["description"], labels)
        differences += fit.observation_differences(self._curiosity.spec, EnvSpec(saved["spec"]))
        weights, saved_weights = weights_of(self._curiosity), self._weights_in(saved)
        return differences or fit.shape_differences(weights, saved_weights, "the bonus's")

    def _weights_in(self, saved: dict[str, Any]) -> dict[str, torch.Tensor]:
        return without_optimizers(saved["state"]["modules"], self._curiosity)


def _saved_bonus(run: str | os.PathLike) -> dict[str, Any] | None:
    return find_checkpoint(run, "last", ("curiosity",)).read_if_any("curiosity")
