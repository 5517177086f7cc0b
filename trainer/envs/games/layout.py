"""How a game's agents lie in the observations, actions and infos of its `JointEnv`.

An agent's place in `possible_agents` is its seat.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trainer.envs.spec import MASK, EnvSpec, Obs

# Keys of the joint observation, beside each agent's name. The first two are the table of seats.
AT_ONCE, IN_TURNS, STATE = "<at once>", "<in turns>", "<state>"
# The table's columns. Those from FIRST_INFO on hold the numbers of `train_rl.info_keys`.
ACTS, PRESENT, REWARD, TERMINATED, TRUNCATED, FIRST_INFO = range(6)
RESULTS = "<results>"  # the key of every seat's totals, in an episode's last info


class SeatResult(NamedTuple):
    """One agent's episode."""

    reward: float
    info: dict[str, float]  # the numbers in its last `info`
    info_totals: dict[str, float]


def is_joint(spec: EnvSpec) -> bool:
    """Whether it is the spec of a `JointEnv`."""
    return any(leaf.path[:1] in ((AT_ONCE,), (IN_TURNS,)) for leaf in spec.observations)


def results_in(numbers: dict[str, float]) -> dict[int, SeatResult]:
    """By seat, the results in the numbers of a last info. An agent that never joined has none."""
    parts: dict[int, dict[str, Any]] = {}
    for name, value in numbers.items():
        if name.startswith(RESULTS):
            _, seat, field, *key = name.split("/", 3)
            own = parts.setdefault(int(seat), {"info": {}, "info_totals": {}})
            if key:
                own[field][key[0]] = value
            else:
                own[field] = value
    return {seat: SeatResult(**own) for seat, own in parts.items()}


class Game:
    """Takes the arrays of joint environments apart by seat, and puts their actions together."""

    def __init__(self, joint: EnvSpec) -> None:
        self.joint = joint
        described = dict(joint.description["observation"]["Dict"])
        self.is_turn_based = IN_TURNS in described
        self._has_state = STATE in described
        self.agents = [name for name in described if name not in (AT_ONCE, IN_TURNS, STATE)]
        self._table_name = self._leaf_names(IN_TURNS if self.is_turn_based else AT_ONCE)[0]
        self._state_names = self._leaf_names(STATE)
        self._names = [self._leaf_names(agent) for agent in self.agents]

        self.specs: list[EnvSpec] = []  # by seat
        for agent, action in zip(self.agents, joint.description["action"]["Tuple"], strict=True):
            self.specs.append(joint.part(agent, described[agent], action))
        self._first_entries = np.cumsum([0, *(spec.action_size for spec in self.specs)])
        self._options = _consecutive([sum(spec.choices) for spec in self.specs])

    def table(self, obs: Obs) -> np.ndarray:
        """[env, seat, column]."""
        return obs[self._table_name]

    def observations(self, obs: Obs, seats: list[int]) -> Obs:
        """What these seats of equal spaces observe, as [env * seat, ...], with any masks."""
        spec = self.specs[seats[0]]
        found = {}
        for number, leaf in enumerate(spec.observations):
            found[leaf.name] = _by_lane([obs[self._names[seat][number]] for seat in seats])
        if spec.masked:
            found[MASK] = _by_lane([obs[MASK][:, self._options[seat]] for seat in seats])
        return found

    def state_space(self, seats: list[int]) -> spaces.Space:
        """The space whose leaves `state` gives."""
        parts = self.joint.observation_space
        if self._has_state:
            return parts[STATE]
        return spaces.Tuple([parts[self.agents[seat]] for seat in seats])

    def state(self, obs: Obs, seats: list[int]) -> list[np.ndarray]:
        """The leaves of `state()`, or else of these seats' observations, each as [env, ...].

        The observation of an agent that is not in the game is zero.
        """
        if self._has_state:
            return [obs[name] for name in self._state_names]
        is_absent = self.table(obs)[:, :, PRESENT] == 0
        leaves = []
        for seat in seats:
            for name in self._names[seat]:
                leaves.append(obs[name].copy())
                leaves[-1][is_absent[:, seat]] = 0
        return leaves

    def put_actions(
        self, joint_action: np.ndarray, seats: list[int], lanes: np.ndarray, packed: np.ndarray
    ) -> None:
        """Write packed actions into the joint ones, at these places of [env * seat]."""
        envs, numbers = np.divmod(lanes, len(seats))
        entries = packed.reshape(len(lanes), -1)
        firsts = self._first_entries[seats][numbers]
        joint_action[envs[:, None], firsts[:, None] + np.arange(entries.shape[1])] = entries

    def _leaf_names(self, key: str) -> list[str]:
        return [leaf.name for leaf in self.joint.observations if leaf.path[0] == key]


def _by_lane(by_seat: list[np.ndarray]) -> np.ndarray:
    return np.stack(by_seat, 1).reshape(len(by_seat[0]) * len(by_seat), *by_seat[0].shape[1:])


def _consecutive(sizes: list[int]) -> list[slice]:
    ends = np.cumsum(sizes).tolist()
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
