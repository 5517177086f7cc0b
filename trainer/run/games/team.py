"""A team: the agents that share a policy, and all that learns it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.algorithms.core.clock import Clock
from trainer.envs.games.layout import ACTS, FIRST_INFO, REWARD, TERMINATED, TRUNCATED, Game
from trainer.envs.spec import Obs, take
from trainer.experience.lanes import LONGEST_WAIT, Lanes
from trainer.experience.ring import extra_key
from trainer.networks.memory import MEMORY
from trainer.run.agent import Agent
from trainer.run.games.controllers import PolicyController

_FLOAT = np.dtype(np.float32)
_SAVED_COUNTERS = ("env_steps", "gradient_steps", "run_steps")


@dataclasses.dataclass
class TeamClock(Clock):
    """A team's counters. `env_steps` are its agents' steps, and `steps` are the run's.

    So schedules follow the run, and settings such as `learning_starts` count what the ring holds.
    """

    run_steps: int = 0  # when the team last learned

    @property
    def steps(self) -> int:
        return self.run_steps


class Team(PolicyController):
    """Acts for its seats in training, stores their transitions, and has its agent learn from them.

    It learns whenever its ring has gained a cycle's rows, whatever other teams do.
    """

    def __init__(self, name: str, game: Game, seats: list[int], agent: Agent) -> None:
        algorithm = agent.algorithm
        setup, policy = algorithm.setup, algorithm.collecting_policy
        n_envs = setup.n_envs // len(seats)
        super().__init__(game, seats, n_envs, policy, setup.accelerator, deterministic=False)
        assert isinstance(agent.clock, TeamClock)
        self.name = name
        self.agent = agent
        self.clock = agent.clock
        self._extras = {name: f"info/{extra_key(name)}" for name in policy.head.extras}
        others = {"action": policy.head.packed.layout}
        others |= {f"info/{key}": ((), _FLOAT) for key in setup.info_keys}
        others |= {self._extras[k]: (shape, _FLOAT) for k, shape in policy.head.extras.items()}
        depth = LONGEST_WAIT if game.is_turn_based else 1
        self._lanes = Lanes(agent.experience, policy.stored_layout(), others, depth)
        self._is_prepared = False
        self._steps_since_learning = 0

    @property
    def agents(self) -> list[str]:
        return [self.game.agents[seat] for seat in self.seats]

    def seats_played(self, env: int) -> list[int]:
        """Its seats in that environment, without any that an opponent has."""
        return [seat for seat, plays in zip(self.seats, self.plays[env], strict=True) if plays]

    def prepare(self, run: Clock) -> None:
        """Called before each vector step."""
        if not self._is_prepared:
            self.clock.total_steps = run.total_steps
            self.clock.epoch_size = run.epoch_size
            self.agent.prepare()
            self._is_prepared = True

    def refresh(self, step: int) -> None:
        super().refresh(self._steps_since_learning)
        self._steps_since_learning += 1

    def observe(self, joint_obs: Obs) -> Obs:
        obs = super().observe(joint_obs)
        if leaves := self.policy.spec.states:
            for leaf, values in zip(leaves, self.game.state(joint_obs, self.seats), strict=True):
                obs[leaf.name] = values.repeat(len(self.seats), 0)
        return obs

    def choose(self, obs: Obs, lanes: np.ndarray, randomly: bool = False) -> np.ndarray:
        stored = self._with_memory(obs, lanes)
        is_warming_up = self.agent.experience.collected < self.agent.algorithm.random_steps
        packed = super().choose(obs, lanes, randomly or is_warming_up)
        known = {key: self._of_state(name, lanes) for name, key in self._extras.items()}
        self._lanes.open(lanes, stored, known | {"action": self.actor.action[: len(lanes)]})
        return packed

    def take(self, joint_obs: Obs) -> None:
        """Complete the transitions of the agents that a step has told anything."""
        table = self.game.table(joint_obs)[:, self.seats].reshape(self.plays.size, -1)
        is_told = table[:, [ACTS, TERMINATED, TRUNCATED]].any(1)
        lanes = np.flatnonzero(is_told & self._lanes.is_open)
        if not len(lanes):
            return
        rows = table[lanes]
        values = {
            "reward": rows[:, REWARD],
            "terminated": rows[:, TERMINATED] > 0,
            "truncated": rows[:, TRUNCATED] > 0,
        }
        for column, key in enumerate(self.agent.algorithm.setup.info_keys, FIRST_INFO):
            values[f"info/{key}"] = rows[:, column]
        next_obs = self._with_memory(take(self.observe(joint_obs), lanes), lanes)
        self._lanes.close(lanes, next_obs, values)

    def abandon(self, envs: Sequence[int]) -> None:
        """These environments have begun new episodes without ending the old ones."""
        self._lanes.abandon(self.lanes_of(envs))

    def learn_if_due(self, run: Clock, run_steps: int) -> None:
        """Move the rows that are ready into the ring, and learn after each cycle of them."""
        agent = self.agent
        while self._lanes.release():
            if agent.experience.time % agent.algorithm.cycle_steps == 0:
                self.prepare(run)
                self.clock.epoch = run.epoch
                self.clock.run_steps = run_steps
                agent.before_learning()
                agent.after_learning(agent.learn())
                self._is_prepared = False
                self._steps_since_learning = 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "lanes": self._lanes.state_dict(),
            "clock": {name: getattr(self.clock, name) for name in _SAVED_COUNTERS},
            "steps_since_learning": self._steps_since_learning,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._lanes.load_state_dict(state["lanes"])
        vars(self.clock).update(state["clock"])
        self._steps_since_learning = state["steps_since_learning"]

    def _with_memory(self, obs: Obs, lanes: np.ndarray) -> Obs:
        return obs | {MEMORY: self._of_state(MEMORY, lanes)} if MEMORY in self.state else obs

    def _of_state(self, name: str, lanes: np.ndarray) -> np.ndarray:
        return self.state[name][lanes].cpu().numpy()
