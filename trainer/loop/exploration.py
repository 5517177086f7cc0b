"""Add a curiosity bonus to each rollout's rewards, and save and load what computes it."""

import dataclasses
import functools
import inspect
from typing import Any

import numpy as np
from absl import logging

from trainer.algorithms.core.algorithm import Algorithm, Clock
from trainer.algorithms.core.on_policy import OnPolicy
from trainer.algorithms.core.state import AlgorithmState
from trainer.config.setting_types import FIXED, has_mark
from trainer.curiosity.base import Curiosity, Steps
from trainer.envs.differences import spec_differences
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError, RunError
from trainer.experience.ring import Experience
from trainer.loop import generators
from trainer.loop.saved_policy import find_checkpoint
from trainer.loop.settings import Settings
from trainer.networks.observations import Normalizer
from trainer.storage.archives import check_storable
from trainer.storage.checkpoints import Checkpoints
from trainer.system.seeds import CURIOSITY, derive_seed

FORMAT_VERSION = 1


def make_exploration(
    s: Settings, algorithm: Algorithm, experience: Experience
) -> "Exploration | None":
    if s.curiosity is None:
        return None
    kind = s.curiosity.func if isinstance(s.curiosity, functools.partial) else s.curiosity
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
    seed = derive_seed(s.seed, CURIOSITY)
    with generators.seeded(seed):  # so that only the bonus sets the run apart from one without
        setup = dataclasses.replace(algorithm.setup, seed=seed, clock=Clock())
        exploration = Exploration(s.curiosity(setup), algorithm, experience)
    if not Checkpoints(setup.folder).names():  # a run that resumes has its own copy
        if (run := exploration.curiosity.load_from) is not None:
            exploration.freeze_as_in(run)
        elif s.init_from:
            exploration.start_from(s.init_from)
    return exploration


class Exploration:
    def __init__(self, curiosity: Curiosity, algorithm: Algorithm, experience: Experience) -> None:
        self.curiosity, self._algorithm, self._experience = curiosity, algorithm, experience
        self._clock, self._state = curiosity.setup.clock, AlgorithmState(curiosity)
        self._name, self._is_frozen = type(curiosity).__name__, curiosity.load_from is not None
        self._normalizers = [part for part in curiosity.modules() if isinstance(part, Normalizer)]
        if type(curiosity).bonus is Curiosity.bonus:
            curiosity.refuse("needs a method bonus(self, steps)")
        try:
            check_storable(self._state.state_dict())
        except TypeError as error:
            raise ConfigError(f"{self._name}: {error}", "train_rl.curiosity") from None

    def add_bonus(self) -> None:
        """The bonus comes before the lesson, so what is new is judged before it is learned."""
        curiosity, clock, steps = self.curiosity, self._clock, self._latest()
        clock.env_steps = self._experience.end - len(steps.last)
        clock.total_steps = self._algorithm.setup.clock.total_steps
        for name, value in curiosity.set_schedules(clock).items():
            curiosity.log(name, value)
        is_paid = ~steps.last
        if not self._is_frozen:
            is_paid[: max(curiosity.warmup_steps - clock.env_steps, 0)] = False
        bonus = np.where(is_paid, float(curiosity.scale) * self._bonus(steps), 0)
        if not np.isfinite(bonus).all():
            raise RunError(
                f"{self._name}'s bonus is NaN or infinite at environment step "
                f"{self._experience.end:,}."
            )
        self._experience.add_to_rewards(bonus.reshape(-1, curiosity.n_envs))
        curiosity.log("bonus", bonus.mean())

        clock.env_steps = self._experience.end
        if not self._is_frozen:
            for normalizer in self._normalizers:
                normalizer.load_state_dict(self._algorithm.policy.normalizer.state_dict())
            for tag, value in (curiosity.learn(steps) or {}).items():
                curiosity.setup.means.add(tag, float(value))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "description": self._description(),
            "spec": self.curiosity.spec.description,
            "gradient_steps": self._clock.gradient_steps,
            "state": self._state.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._require_fit(state, f"The run in {self.curiosity.setup.folder} cannot resume")
        self._state.load_state_dict(state["state"])
        self._clock.gradient_steps = state["gradient_steps"]

    def freeze_as_in(self, run: Any) -> None:
        heading, setting = f"{self._name}.load_from = '{run}'", f"{self._name}.load_from"
        try:
            saved = _read(run)
        except ConfigError as error:
            raise ConfigError(f"{heading}: {error.message}", setting) from None
        if saved is None:
            raise ConfigError(f"{heading}: that run had no curiosity.", setting)
        self._require_fit(saved, f"{heading} does not fit", setting)
        if not saved["gradient_steps"]:
            raise ConfigError(f"{heading}: that run never trained its bonus.", setting)
        self.curiosity.load_state_dict(saved["state"]["modules"])
        self._clock.gradient_steps = saved["gradient_steps"]

    def start_from(self, run: Any) -> None:
        if (saved := _read(run)) is None:
            return
        if differences := self._differences(saved):
            logging.info("The bonus starts afresh: here, %s.", "; ".join(differences))
        else:
            self._state.load_weights(saved["state"])

    def _latest(self) -> Steps:
        experience, n_envs = self._experience, self._experience.n_envs
        # With the row before, whose flags outlast its observations in the ring.
        indices = np.arange(
            experience.end - (self._algorithm.cycle_steps + 1) * n_envs, experience.end
        )
        last = experience.column("terminated", indices) | experience.column("truncated", indices)
        last, rows = last | (indices < 0), indices[n_envs:]
        action, skipped = experience.column("action", rows), experience.column("skipped", rows)
        obs, next_obs = experience.obs(rows), experience.next_obs(rows)
        return Steps(obs, action, next_obs, last[:-n_envs], last[n_envs:], skipped)

    def _bonus(self, steps: Steps) -> np.ndarray:
        bonus: Any = self.curiosity.bonus(steps)
        bonus = np.asarray(bonus.detach().cpu() if hasattr(bonus, "detach") else bonus)
        if bonus.shape != steps.last.shape:
            self.curiosity.refuse(
                f"must give one bonus for each step, shape {steps.last.shape}, not {bonus.shape}"
            )
        return bonus

    def _description(self) -> dict[str, Any]:
        """What decides the meaning of the weights, beyond their shapes."""
        found = {"kind": self._name, "normalisation": self.curiosity.setup.normalize_observations}
        for field in dataclasses.fields(self.curiosity):
            value = getattr(self.curiosity, field.name)
            if has_mark(field.type, FIXED) and not callable(value):
                found[field.name] = list(value) if isinstance(value, tuple) else value
        return found

    def _differences(self, saved: dict[str, Any]) -> list[str]:
        if saved["format_version"] > FORMAT_VERSION:
            return [f"the format is {FORMAT_VERSION}, not the newer one. Upgrade rl-trainer"]
        ours, theirs = self._description(), saved["description"]
        differences = [
            f"the bonus's {name} is {value}, not {theirs[name]}"
            for name, value in ours.items()
            if theirs.get(name, value) != value
        ]
        spaces = spec_differences(self.curiosity.spec, EnvSpec(saved["spec"]))
        differences += [text for text in spaces if text.startswith("observations")]
        own, found = (
            {name: tensor.shape for name, tensor in weights.items()}
            for weights in (self.curiosity.state_dict(), saved["state"]["modules"])
        )
        other = [name for name in own | found if own.get(name) != found.get(name)]
        return differences or [f"the bonus's {name} has another shape" for name in other[:1]]

    def _require_fit(self, saved: dict[str, Any], heading: str, setting: str | None = None) -> None:
        if differences := self._differences(saved):
            raise ConfigError(f"{heading}: here, {'; '.join(differences)}.", setting)


def _read(run: Any) -> dict[str, Any] | None:
    checkpoint = find_checkpoint(run, "last", ("curiosity",))
    return checkpoint.read("curiosity") if checkpoint.has("curiosity") else None
