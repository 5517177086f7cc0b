"""Agents that do not learn: random ones, saved runs and users' functions."""

import inspect
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.accelerate.capture import Accelerator
from trainer.config.setting_types import Reference, convert
from trainer.envs.differences import spec_differences
from trainer.envs.games.layout import Game
from trainer.envs.spaces import leaves_of, nest_like
from trainer.envs.spec import MASK, Obs
from trainer.errors import ConfigError, RunError
from trainer.networks.actions import NO_REAL_LIMIT
from trainer.networks.policy import Policy
from trainer.run.games.controllers import Controller, PolicyController
from trainer.run.policy_inputs import packed_action
from trainer.run.process_modes import users_side
from trainer.run.settings import Settings
from trainer.run.stored_policy import named_makers, read_policy
from trainer.storage.checkpoints import Checkpoint, find_checkpoint
from trainer.storage.team_archives import of_agent

RANDOM = "random"


def resolved(source: Any, setting: str) -> str | Path | Callable[..., Any]:
    """What a value of `fixed_agents` stands for: `RANDOM`, a run's folder or a function."""
    if source == RANDOM:
        return RANDOM
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        return Path(source).expanduser().absolute()
    if callable(source) or (isinstance(source, str) and ":" in source):
        return convert(source, Reference, setting)
    raise ConfigError(
        f"{setting}: {source!r} is not '{RANDOM}', the folder of a run, or 'module:function'.",
        setting,
    )


def fixed_agents_as_stored(settings: Settings) -> dict[str, Any]:
    """Both settings for config.gin, with absolute folders. It imports the functions they name."""
    stored: dict[str, Any] = {"fixed_agents": {}}
    for name in ("fixed_agents", "eval_fixed_agents"):
        for agent, source in (getattr(settings, name) or {}).items():
            found = resolved(source, f"train_rl.{name}")
            stored.setdefault(name, {})[agent] = found if isinstance(found, Path) else source
    return stored


class RandomController(Controller):
    """Draws each entry of an action evenly from its legal options, or from between its limits."""

    def choose(self, obs: Obs, lanes: np.ndarray) -> np.ndarray:
        spec = self.game.specs[self.seats[0]]
        scores = 1 + torch.rand(len(lanes), sum(spec.choices)).numpy()
        by_entry = iter(np.split(scores * obs.get(MASK, 1), np.cumsum(spec.choices)[:-1], 1))
        entries = []
        for leaf in spec.actions:
            if leaf.kind == "discrete":
                entries += [next(by_entry).argmax(1) for _ in range(leaf.size)]
            else:
                entries += list(_within(leaf.low.ravel(), leaf.high.ravel(), len(lanes)).T)
        return np.stack(entries, 1)


def _within(low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    """[count, entry] even draws. Where there is no real limit, they stay within 1 of the least."""
    low, high = low.astype(np.float64), high.astype(np.float64)
    nearest = np.clip(0, low, high)
    low = np.where(low > -NO_REAL_LIMIT, low, nearest - 1)
    high = np.where(high < NO_REAL_LIMIT, high, nearest + 1)
    return low + (high - low) * torch.rand(count, len(low)).numpy()


class FunctionController(Controller):
    """Calls `function(observation)`, with `action_mask` and `agent` if it has those parameters."""

    def __init__(
        self, game: Game, seat: int, n_envs: int, function: Callable[..., Any], setting: str
    ) -> None:
        super().__init__(game, [seat], n_envs)
        self._function = function
        self._spec = game.specs[seat]
        self._leaves = leaves_of(self._spec.observation_space, "observation")
        self._agent = game.agents[seat]
        self._who = f"{getattr(function, '__name__', function)}, which plays {self._agent},"
        signature = inspect.signature(function)
        self._wanted = [name for name in (MASK, "agent") if name in signature.parameters]
        try:
            signature.bind(None, **dict.fromkeys(self._wanted))
        except TypeError as error:
            raise ConfigError(
                f"{self._who} must take an observation, and may take action_mask and agent: "
                f"{error}.",
                setting,
            ) from None

    def choose(self, obs: Obs, lanes: np.ndarray) -> np.ndarray:
        with users_side():
            return np.concatenate([self._choose_one(obs, row) for row in range(len(lanes))])

    def _choose_one(self, obs: Obs, row: int) -> np.ndarray:
        spec = self._spec
        parts = (obs[leaf.name][row] if leaf.name in obs else "" for leaf in self._leaves)
        mask = obs[MASK][row] if MASK in obs else np.ones(sum(spec.choices), bool)
        offered = {MASK: mask.copy(), "agent": self._agent}
        try:
            action = self._function(
                nest_like(spec.observation_space, parts), **{k: offered[k] for k in self._wanted}
            )
        except Exception:
            raise RunError(f"{self._who} raised an exception:\n{traceback.format_exc()}") from None
        try:
            packed = packed_action(action, spec)
        except ValueError:
            message = f"{self._who} chose {action!r}, which is not in {spec.action_space}."
            raise ConfigError(message) from None
        is_choice = np.concatenate([[x.kind == "discrete"] * x.size for x in spec.actions])
        options = packed.ravel()[is_choice].astype(int) + np.cumsum([0, *spec.choices])[:-1]
        if not mask[options].all():
            raise ConfigError(f"{self._who} chose {action!r}, which its action mask forbids.")
        return packed


class FixedAgents:
    """Makes the controllers of fixed agents, for so many environments of a game."""

    def __init__(
        self,
        game: Game,
        settings: Settings,
        n_envs: int,
        accelerator: Accelerator,
        deterministic: bool,
    ) -> None:
        self._game = game
        self._settings = settings
        self._n_envs = n_envs
        self._accelerator = accelerator
        self._deterministic = deterministic

    def controller(self, seat: int, source: Any, setting: str) -> Controller:
        """The controller for a value of that setting."""
        found = resolved(source, setting)
        if isinstance(found, str):
            return RandomController(self._game, [seat], self._n_envs)
        if isinstance(found, Path):
            return self._of_run(seat, found, setting)
        return FunctionController(self._game, seat, self._n_envs, found, setting)

    def _of_run(self, seat: int, folder: Path, setting: str) -> Controller:
        game = self._game
        agent = game.agents[seat]
        try:
            checkpoint = of_agent(find_checkpoint(folder, "last", ("policy",)), agent, or_only=True)
            policy = self._policy_in(checkpoint)
        except ConfigError as error:
            raise ConfigError(f"{setting}, for {agent}: {error.message}", setting) from None
        found = game.specs[seat]
        if found.masked and not policy.spec.masked:  # Masks change no weight.
            policy.spec = policy.spec.with_masks(True)
        differences = spec_differences(found, policy.spec)
        if policy.wrapper_statistics:
            differences.append("observations would need the statistics of that run's wrappers")
        if differences:
            message = f"The run in {folder} cannot play {agent}, whose {' and '.join(differences)}."
            raise ConfigError(message, setting)
        policy.to(self._accelerator.device)
        return PolicyController(
            game,
            [seat],
            self._n_envs,
            policy,
            self._accelerator,
            self._deterministic,
            numbers=[policy.agent_number],
        )

    def _policy_in(self, checkpoint: Checkpoint) -> Policy:
        """The saved policy. A user's encoder or head must be the one that this run has."""
        saved = checkpoint.read("policy")["description"]
        encoder, head = named_makers(self._settings)
        lacks_encoder = saved["encoder_arguments"] is None and encoder is None
        if not (lacks_encoder or (saved.get("has_own_head") and head is None)):
            policy = read_policy(checkpoint, encoder, head)
            built = policy.describe()
            if (built["encoder"], built["arguments"]["head"]) == (
                saved["encoder"],
                saved["arguments"]["head"],
            ):
                return policy
        raise ConfigError(
            "that run has an encoder or a head of its own, and this one does not have the same. "
            "Name a function instead, which acts with trainer.load_policy."
        )
