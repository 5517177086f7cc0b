"""A PettingZoo environment as one Gymnasium environment, which any backend can run and restore."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from trainer.envs.games.apis import Report, api_of
from trainer.envs.games.layout import (
    ACTS,
    AT_ONCE,
    FIRST_INFO,
    IN_TURNS,
    PRESENT,
    RESULTS,
    REWARD,
    STATE,
    TERMINATED,
    TRUNCATED,
)
from trainer.envs.info_keys import read_number
from trainer.envs.outputs import numbers_in
from trainer.envs.spaces import leaves_of, nest_like
from trainer.envs.spec import MASK, BadOutputError, EnvSpec, allows_an_action, as_mask, pick_leaf
from trainer.envs.taps import as_reward
from trainer.errors import ConfigError


class _Seat:
    """One possible agent: its spaces, and its totals in the episode under way."""

    def __init__(self, agent: Any, number: int, observations: Any, actions: Any) -> None:
        self.agent = agent
        self.number = number
        self.name = str(agent)
        try:
            self.spec = EnvSpec.of(observations, actions)
        except ConfigError as error:
            raise ConfigError(f"{agent}: {error.message}") from None
        self.kind = repr(self.spec.description["observation"])
        self.has_mask_in_observation = self.spec.has_room_for_mask
        leaves = leaves_of(observations, "observation")
        zeros = (np.clip(0, leaf.low, leaf.high).astype(leaf.dtype) for leaf in leaves)
        self.blank = nest_like(observations, zeros)  # stands in until the agent has observed
        self.mask = np.ones(0, bool)  # its part of the joint mask
        self.has_had_a_mask = False

    def begin(self, info_keys: Sequence[str]) -> None:
        self.is_present = False
        self.lives = 0  # `Seats` gives a seat to one agent after another.
        self.reward = 0.0
        self.info: Any = None
        self.info_totals = dict.fromkeys(info_keys, 0.0)

    def result(self) -> dict[str, Any]:
        """The fields of a `SeatResult`."""
        totals = {key: total / self.lives for key, total in self.info_totals.items()}
        reward = self.reward / self.lives
        return {"reward": reward, "info": numbers_in(self.info), "info_totals": totals}

    def mask_in(self, report: Report) -> np.ndarray | None:
        if not self.spec.choices:
            return None
        if report.info and report.info.get(MASK) is not None:
            return as_mask(report.info[MASK], self.spec.choices)
        if self.has_mask_in_observation and report.observation is not None:
            parts = [pick_leaf(report.observation, leaf).ravel() for leaf in self.spec.mask_leaves]
            return as_mask(parts if len(parts) > 1 else parts[0], self.spec.choices)
        return None


class JointEnv:
    """A game whose observation and action hold those of all its possible agents.

    A table in the observation says who must act, and what each agent has just been told. The other
    agents' actions are ignored. An episode lasts until nobody is left. `layout.py` reads it.

    Args:
        env: The PettingZoo environment.
        name: What errors call it.
        with_state: Whether the observation holds its `state()` too, if it has one.
        info_keys: The numbers that the table takes from each agent's `info`.
    """

    def __init__(self, env: Any, name: str, with_state: bool, info_keys: Sequence[str]) -> None:
        self._api = api = api_of(env)
        self.env = api.env
        self._name = name
        self._info_keys = info_keys
        agents = _checked_agents(api.possible_agents, name)
        parts = {str(agent): api.observation_space(agent) for agent in agents}
        self.action_space = spaces.Tuple([api.action_space(agent) for agent in agents])
        self._seats = {
            agent: _Seat(agent, number, parts[str(agent)], self.action_space[number])
            for number, agent in enumerate(agents)
        }

        options = [sum(seat.spec.choices) for seat in self._seats.values()]
        self._mask = np.ones(sum(options), bool)
        own_masks = np.split(self._mask, np.cumsum(options)[:-1])
        for seat, own in zip(self._seats.values(), own_masks, strict=True):
            seat.mask = own
        self._gives_masks = any(seat.has_mask_in_observation for seat in self._seats.values())

        self._table = np.zeros((len(agents), FIRST_INFO + len(info_keys)))
        self._table_key = IN_TURNS if api.is_turn_based else AT_ONCE
        parts[self._table_key] = spaces.Box(-np.inf, np.inf, self._table.shape, np.float64)
        if with_state and (state_space := self._state_space()) is not None:
            parts[STATE] = state_space
        self.observation_space = spaces.Dict(list(parts.items()))

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._obs = {seat.name: seat.blank for seat in self._seats.values()}
        self._obs[self._table_key] = self._table
        self._table.fill(0)
        self._mask.fill(True)
        for seat in self._seats.values():
            seat.begin(self._info_keys)
        reports = self._api.reset(seed)
        self._gives_masks |= any(info and MASK in info for info in self._api.infos())
        info = self._take(reports)
        if not self._acting:
            raise BadOutputError("no agent is in the game after a reset")
        # The first observation shows the true type of a Box, so it stands in for equal spaces.
        by_kind = {seat.kind: self._obs[seat.name] for seat in self._acting}
        for seat in self._seats.values():
            if not seat.lives:
                self._obs[seat.name] = by_kind.get(seat.kind, seat.blank)
        return self._obs, info

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        reports = self._api.step({seat.agent: action[seat.number] for seat in self._acting})
        self._table.fill(0)
        info = self._take(reports)
        info |= dict.fromkeys(self._info_keys, 0.0)  # The backend asks, but the table has them.
        if is_over := not self._acting:
            info[RESULTS] = self._results()
        return self._obs, sum(self._table[:, REWARD].tolist()), is_over, False, info

    def results_so_far(self) -> dict[str, float]:
        """The numbers that the last info would hold, if the episode ended now."""
        return numbers_in({RESULTS: self._results()})

    def close(self) -> None:
        self.env.close()

    def _results(self) -> dict[int, Any]:
        return {seat.number: seat.result() for seat in self._seats.values() if seat.lives}

    def _take(self, reports: list[Report]) -> dict[str, Any]:
        """Write the reports into the observation, and return the info that goes with it."""
        self._acting: list[_Seat] = []
        for report in reports:
            if report.agent not in self._seats:
                raise BadOutputError(f"{report.agent} is not one of its possible_agents")
            try:
                self._take_one(self._seats[report.agent], report)
            except BadOutputError as error:
                raise BadOutputError(f"for {report.agent}, {error}") from None
        for seat in self._seats.values():
            if seat.is_present:
                self._table[seat.number, PRESENT] = 1
                if not self._acting:
                    raise BadOutputError(f"the game is over, and {seat.agent} was never told so")
        is_needed = self._acting or self._table[:, TRUNCATED].any()
        if is_needed and STATE in self.observation_space.spaces:
            self._obs[STATE] = self.env.state()
        return {MASK: self._mask} if self._gives_masks else {}

    def _take_one(self, seat: _Seat, report: Report) -> None:
        has_ended = report.terminated or report.truncated
        if has_ended and not seat.is_present and seat.lives:  # It is told of its end again.
            return
        row = self._table[seat.number]
        row[REWARD] = reward = _as_finite_reward(report.reward)
        seat.reward += reward
        seat.info = report.info
        if seat.is_present:
            for column, key in enumerate(self._info_keys, FIRST_INFO):
                row[column] = value = read_number(report.info, key, f"{seat.agent} of {self._name}")
                seat.info_totals[key] += value
        else:
            seat.lives += 1
        seat.is_present = not has_ended

        if report.observation is not None:
            self._obs[seat.name] = report.observation
        elif not has_ended:
            raise BadOutputError("there is no observation")
        if report.info or seat.has_mask_in_observation or seat.has_had_a_mask:
            self._take_mask(seat, report, has_ended)
        if has_ended:
            row[PRESENT] = 1  # for its final observation
            row[TERMINATED if report.terminated else TRUNCATED] = 1
        else:
            row[ACTS] = 1
            self._acting.append(seat)

    def _take_mask(self, seat: _Seat, report: Report, has_ended: bool) -> None:
        mask = seat.mask_in(report)
        if mask is not None:
            self._gives_masks = seat.has_had_a_mask = True
        elif seat.has_had_a_mask and not has_ended:
            raise BadOutputError(f"info has no '{MASK}', although an earlier one had")
        if mask is not None and allows_an_action(mask, seat.spec.choices):
            seat.mask[:] = mask
        elif mask is None or has_ended:
            seat.mask.fill(True)
        else:
            raise BadOutputError(
                "the action mask allows no action, and its episode has not ended. End it there, "
                "or always allow one action, such as a pass"
            )

    def _state_space(self) -> Any:
        """The space of `state()`, or None if there is none. Only a reset shows which."""
        self._api.reset(seed=0)
        if not callable(getattr(getattr(self.env, "unwrapped", self.env), "state", None)):
            return None  # Some environments keep their own data under that name.
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        declared = getattr(self.env, "state_space", None)
        return spaces.Box(-np.inf, np.inf, np.shape(state)) if declared is None else declared


def _checked_agents(agents: list[Any] | None, name: str) -> list[Any]:
    if not agents:
        raise ConfigError(
            f"{name} has no possible_agents, the list of every agent that can take part. Give it "
            "one, or if it makes up its agents as it goes, add train_rl.wrappers = [@Seats]."
        )
    names = [str(agent) for agent in agents]
    if repeated := [one for one in names if names.count(one) > 1]:
        raise ConfigError(f"{name} has {repeated[0]} twice in its possible_agents.")
    return agents


def _as_finite_reward(given: Any) -> float:
    try:
        reward = given if type(given) is float else as_reward(given)
    except (TypeError, ValueError):
        raise BadOutputError(f"the reward is {given!r}, not one number") from None
    if not math.isfinite(reward):
        raise BadOutputError(f"the reward is {reward}")
    return reward
