"""What chooses the actions of some seats, and the lineup that fills all of a game's."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainer.accelerate.capture import Accelerator
from trainer.envs.games.layout import ACTS, TERMINATED, TRUNCATED, Game
from trainer.envs.spec import AGENT, Obs, take
from trainer.errors import RunError
from trainer.networks.policy import Policy
from trainer.run.actor import Actor


class Controller(abc.ABC):
    """Acts for some seats of equal spaces, in every environment.

    A lane is one of these seats in one environment. Lanes are numbered as [env, seat], flattened.
    """

    def __init__(self, game: Game, seats: list[int], n_envs: int) -> None:
        self.game = game
        self.seats = seats
        self.plays = np.ones((n_envs, len(seats)), bool)  # False where another has the seat

    @abc.abstractmethod
    def choose(self, obs: Obs, lanes: np.ndarray) -> np.ndarray:
        """A packed action for each of these lanes, whose observations are the rows of `obs`."""

    def observe(self, joint_obs: Obs) -> Obs:
        """Every lane's observation."""
        return self.game.observations(joint_obs, self.seats)

    def act(self, joint_obs: Obs, joint_action: np.ndarray) -> None:
        """Fill in the actions of the lanes whose turn it is."""
        table = self.game.table(joint_obs)[:, self.seats]
        self.restart(np.flatnonzero(table[:, :, TERMINATED] + table[:, :, TRUNCATED]))
        lanes = np.flatnonzero(table[:, :, ACTS] * self.plays)
        if len(lanes):
            packed = self.choose(take(self.observe(joint_obs), lanes), lanes)
            self.game.put_actions(joint_action, self.seats, lanes, packed)

    def lanes_of(self, envs: Sequence[int]) -> np.ndarray:
        return np.arange(self.plays.size).reshape(self.plays.shape)[list(envs)].ravel()

    def restart(self, lanes: np.ndarray) -> None:
        """These lanes' episodes have ended."""
        return None

    def refresh(self, step: int) -> None:
        """Redraw exploration that is held for a while. Called before each step."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class PolicyController(Controller):
    """Acts with a policy. Each lane has its own state, which moves only when that lane acts.

    Args:
        numbers: The number by which the policy knows each seat. None counts from 0.
        most_at_once: The most lanes that act in one step, if that is fewer than the game allows.
    """

    def __init__(
        self,
        game: Game,
        seats: list[int],
        n_envs: int,
        policy: Policy,
        accelerator: Accelerator,
        deterministic: bool,
        numbers: Sequence[int] | None = None,
        most_at_once: int | None = None,
    ) -> None:
        super().__init__(game, seats, n_envs)
        self.policy = policy
        self._numbers = np.tile(range(len(seats)) if numbers is None else numbers, n_envs)
        self._rows = most_at_once or (n_envs if game.is_turn_based else self.plays.size)
        self.actor = Actor(policy, self._rows, accelerator, deterministic)
        self.state = policy.initial_state(self.plays.size)

    def observe(self, joint_obs: Obs) -> Obs:
        obs = super().observe(joint_obs)
        return obs | {AGENT: self._numbers} if self.policy.spec.team_size > 1 else obs

    def choose(self, obs: Obs, lanes: np.ndarray, randomly: bool = False) -> np.ndarray:
        count = len(lanes)
        rows = np.arange(self._rows) % count  # The actor's batch has one size.
        self.actor.load_state({name: x[lanes[rows]] for name, x in self.state.items()})
        packed = self.actor(take(obs, rows), randomly)[:count]
        for name, values in self.actor.state.items():
            self.state[name][lanes] = values[:count]
        if np.isnan(packed).any():
            agent = self.game.agents[self.seats[0]]
            raise RunError(
                f"The action of {agent}'s policy became NaN: an update left NaN in its weights. "
                "Try a lower learning_rate or normalisation."
            )
        return packed

    def restart(self, lanes: np.ndarray) -> None:
        if self.state and len(lanes):
            for name, fresh in self.policy.initial_state(len(lanes)).items():
                self.state[name][lanes] = fresh

    def refresh(self, step: int) -> None:
        if self.state:
            self.policy.head.refresh(self.state, step)

    def state_dict(self) -> dict[str, Any]:
        return {"policy": self.state}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state["policy"].items():
            self.state[name].copy_(values)


class Lineup:
    """The controllers of all seats, which together act as an `Actor` for joint environments."""

    def __init__(self, game: Game, controllers: Sequence[Controller], n_envs: int) -> None:
        self.controllers = controllers
        self._shape = n_envs, game.joint.action_size

    def __call__(self, obs: Obs) -> np.ndarray:
        action = np.zeros(self._shape, np.float32)
        for controller in self.controllers:
            controller.act(obs, action)
        return action

    def restart(self, envs: Sequence[int]) -> None:
        """These environments begin new episodes."""
        for controller in self.controllers if len(envs) else ():
            controller.restart(controller.lanes_of(envs))

    def refresh(self, step: int) -> None:
        for controller in self.controllers:
            controller.refresh(step)
