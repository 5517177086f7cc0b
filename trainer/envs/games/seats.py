"""A fixed list of agents, for a PettingZoo environment that generates its own."""

import collections
from typing import Any

import gin
import numpy as np
from absl import logging
from gymnasium import spaces

from trainer.config.setting_types import Count, checked
from trainer.envs.games.apis import GameApi, Report, api_of, is_game
from trainer.envs.spec import MASK
from trainer.errors import ConfigError

_EMPTY_MASK = "%s must act, and its mask allows no action. Seats then allows them all."


@gin.configurable(module="trainer", denylist=["env"])
class Seats(GameApi):
    """A wrapper for a PettingZoo environment without `possible_agents`. It must be the last one.

    Each agent takes a free seat, 'seat_0' and so on, and keeps it until its episode ends. All seats
    have the spaces of the first agent, unless the two sizes make different spaces alike.

    Args:
        count: The most agents that are present at once.
        observation_size: Observations are flattened, and filled up with zeros to this size.
        n_actions: Discrete actions are filled up to this number, with ones that are masked.
    """

    @checked
    def __init__(
        self,
        env: Any,
        count: Count = 32,
        observation_size: Count | None = None,
        n_actions: Count | None = None,
    ) -> None:
        if not is_game(env):
            raise ConfigError("Seats wraps a PettingZoo environment.", "train_rl.wrappers")
        super().__init__(env)
        self._api = api_of(env)
        self.is_turn_based = self._api.is_turn_based
        self._names = [f"seat_{number}" for number in range(count)]
        self._observation_size = observation_size
        self._n_actions = n_actions

        first = self._api.reset(seed=0)[0].agent
        self._observation_space = env.observation_space(first)
        self._action_space = env.action_space(first)
        if observation_size:
            self._observation_space = spaces.Box(-np.inf, np.inf, (observation_size,))
        if n_actions:
            self._action_space = spaces.Discrete(n_actions)

    @property
    def possible_agents(self) -> list[str]:
        return self._names

    def observation_space(self, agent: Any) -> Any:
        return self._observation_space

    def action_space(self, agent: Any) -> Any:
        return self._action_space

    def reset(self, seed: int | None) -> list[Report]:
        self._free = collections.deque(self._names)
        self._seat_of: dict[Any, str] = {}
        return self._seated(self._api.reset(seed))

    def step(self, actions: dict[Any, Any]) -> list[Report]:
        seated = self._seat_of.items()
        by_agent = {agent: actions[seat] for agent, seat in seated if seat in actions}
        return self._seated(self._api.step(by_agent))

    def infos(self) -> list[Any]:
        return self._api.infos()

    def _seated(self, reports: list[Report]) -> list[Report]:
        """The reports under the names of seats. One that is left is free from the next step."""
        seated, left = [], []
        for report in reports:
            has_ended = report.terminated or report.truncated
            if report.agent not in self._seat_of:
                if has_ended:  # before it ever acted
                    continue
                self._seat(report.agent)
            seat = self._seat_of[report.agent]
            seated.append(self._padded(report)._replace(agent=seat))
            if has_ended:
                left.append(self._seat_of.pop(report.agent))
        self._free += left
        return seated

    def _seat(self, agent: Any) -> None:
        if not self._free:
            raise ConfigError(
                f"All {len(self._names)} seats are taken, and {agent} joins. Raise Seats.count.",
                "Seats.count",
            )
        observations, actions = self.env.observation_space(agent), self.env.action_space(agent)
        if self._observation_size:
            fits = spaces.flatdim(observations) <= self._observation_size
        else:
            fits = observations == self._observation_space
        self._require(fits, agent, observations, "observation_size")
        if self._n_actions and isinstance(actions, spaces.Discrete):
            fits = bool(actions.start == 0 and actions.n <= self._n_actions)
        else:
            fits = actions == self._action_space
        self._require(fits, agent, actions, "n_actions")
        self._seat_of[agent] = self._free.popleft()

    def _require(self, fits: bool, agent: Any, space: Any, setting: str) -> None:
        if not fits:
            raise ConfigError(
                f"{agent} has the space {space}, which does not fit a seat. Set or raise "
                f"Seats.{setting}.",
                f"Seats.{setting}",
            )

    def _padded(self, report: Report) -> Report:
        observation, info = report.observation, dict(report.info or {})
        if observation is None:
            return report
        if info.get(MASK) is None:
            info.pop(MASK, None)
        if isinstance(observation, dict) and MASK in observation:
            info.setdefault(MASK, observation[MASK])
        if MASK in info and not np.any(info[MASK]):
            if not (report.terminated or report.truncated):
                logging.log_first_n(logging.WARNING, _EMPTY_MASK, 1, report.agent)
            info[MASK] = np.ones_like(info[MASK])
        if self._n_actions:
            own = info.get(MASK, np.ones(self.env.action_space(report.agent).n))
            info[MASK] = np.pad(own, (0, self._n_actions - len(own)))
        if self._observation_size:
            flat: Any = spaces.flatten(self.env.observation_space(report.agent), observation)
            observation = np.pad(flat, (0, self._observation_size - len(flat))).astype(np.float32)
        return report._replace(observation=observation, info=info)
