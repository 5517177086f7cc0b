"""PettingZoo's parallel and turn-based APIs behind one interface. It does not import PettingZoo."""

import abc
from typing import Any, NamedTuple

from trainer.envs.spec import BadOutputError
from trainer.envs.taps import with_own_arrays


class Report(NamedTuple):
    """What one agent is told. Unless its episode has ended, it must now act."""

    agent: Any
    observation: Any  # None where an agent that has ended is given none
    info: Any
    reward: Any = 0.0  # since its previous report
    terminated: bool = False
    truncated: bool = False


class GameApi(abc.ABC):
    """A PettingZoo environment, as a source of reports. The game is over when nobody must act."""

    is_turn_based: bool

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def possible_agents(self) -> list[Any] | None:
        agents = getattr(self.env, "possible_agents", None)
        return None if agents is None else list(agents)

    def observation_space(self, agent: Any) -> Any:
        return self.env.observation_space(agent)

    def action_space(self, agent: Any) -> Any:
        return self.env.action_space(agent)

    @abc.abstractmethod
    def reset(self, seed: int | None) -> list[Report]:
        """Begin an episode."""

    @abc.abstractmethod
    def step(self, actions: dict[Any, Any]) -> list[Report]:
        """Take the action of each agent that had to act."""

    @abc.abstractmethod
    def infos(self) -> list[Any]:
        """After a reset, the infos of agents that wait for their turn."""


class Parallel(GameApi):
    """A `ParallelEnv`, whose agents all act at once."""

    is_turn_based = False

    def reset(self, seed: int | None) -> list[Report]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise BadOutputError("a ParallelEnv's reset must return observations and infos")
        observations, infos = result
        return [
            Report(agent, observations.get(agent), infos.get(agent)) for agent in self.env.agents
        ]

    def step(self, actions: dict[Any, Any]) -> list[Report]:
        acted = dict.fromkeys(actions)  # The environment may change the dict.
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        present = dict.fromkeys(self.env.agents)
        reports = []
        for agent in acted | present:
            terminated = bool(terminations.get(agent, False))
            truncated = bool(truncations.get(agent, False))
            if not (terminated or truncated or agent in present):
                raise BadOutputError(f"{agent} has left `agents`, neither terminated nor truncated")
            observation, reward = observations.get(agent), rewards.get(agent, 0.0)
            reports.append(
                Report(agent, observation, infos.get(agent), reward, terminated, truncated)
            )
        return reports

    def infos(self) -> list[Any]:
        return []


class TurnBased(GameApi):
    """An `AECEnv`. An agent is told of its rewards when its turn comes, or its episode ends."""

    is_turn_based = True

    def reset(self, seed: int | None) -> list[Report]:
        self.env.reset(seed=seed)
        return self._up_to_next_turn()

    def step(self, actions: dict[Any, Any]) -> list[Report]:
        (action,) = actions.values()
        self.env.step(action)
        return self._up_to_next_turn()

    def infos(self) -> list[Any]:
        return list(self.env.infos.values())

    def _up_to_next_turn(self) -> list[Report]:
        """Step the agents that have ended with None, until one is selected that has not."""
        env = self.env
        reports: list[Report] = []
        while env.agents:
            agent = env.agent_selection
            if any(report.agent == agent for report in reports):
                raise BadOutputError(f"{agent} is selected again, after its end and step(None)")
            observation, reward, terminated, truncated, info = env.last()
            own = with_own_arrays(observation)  # The next agent's may be the same array.
            reports.append(Report(agent, own, info, reward, bool(terminated), bool(truncated)))
            if not (terminated or truncated):
                break
            env.step(None)
        return reports


def is_game(env: Any) -> bool:
    """Whether it is a PettingZoo environment, whose spaces are methods that take an agent."""
    return callable(getattr(env, "action_space", None))


def api_of(env: Any) -> GameApi:
    if isinstance(env, GameApi):
        return env
    return TurnBased(env) if callable(getattr(env, "last", None)) else Parallel(env)
