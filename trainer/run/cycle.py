"""The cycle, a run's unit of work: collect, then learn."""

import abc
import time
from collections.abc import Iterable
from typing import Any

from trainer.envs.spec import Obs
from trainer.envs.vector.base import VecEnv
from trainer.experience.ring import Experience
from trainer.networks.policy import Policy
from trainer.run.agent import Agent
from trainer.run.collector import Collector
from trainer.run.recording import Recorder
from trainer.system.signals import StopSignal


class Cycle(abc.ABC):
    """Feeds an agent and has it learn. It knows nothing of epochs or of a run's folder."""

    envs: VecEnv | None = None
    size = 1  # the steps of the run's clock that one cycle takes

    def __init__(self, agent: Agent, recorder: Recorder) -> None:
        self.agent = agent
        self.recorder = recorder
        self._collect_seconds = 0.0
        self._update_seconds = 0.0

    def run(self, stop: StopSignal) -> None:
        """Run one cycle, or the rest of one that `stop` interrupted."""
        started = time.perf_counter()
        self.agent.prepare()
        self.collect(stop)
        collected = time.perf_counter()
        self.learn(stop)
        self._collect_seconds += collected - started
        self._update_seconds += time.perf_counter() - collected

    @abc.abstractmethod
    def collect(self, stop: StopSignal) -> None:
        """Bring the cycle's steps into the agent's ring. Only here may `stop` interrupt."""

    def learn(self, stop: StopSignal) -> None:
        self.agent.before_learning()
        metrics = self.agent.learn()
        self.agent.after_learning(metrics)

    @property
    def position(self) -> int:
        """The vector steps that an unfinished cycle has collected."""
        return 0

    @property
    def steps_taken(self) -> int:
        """The clock's steps, and those of an unfinished cycle."""
        return self.agent.clock.steps

    @property
    def first_returns(self) -> list[float] | None:
        """The returns of the run's first episodes, if they are known."""
        return None

    def take_timings(self) -> dict[str, float]:
        """Where the time has gone since the last call, by tag."""
        timings = {
            "timing/collect_time": self._collect_seconds,
            "timing/update_time": self._update_seconds,
        }
        self._collect_seconds = self._update_seconds = 0.0
        return timings

    def segments(self, ring: Experience, since: int) -> Iterable[dict[str, Any]]:
        """The rows that collecting has put into a ring since that vector step."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        return {"collector": None, "overlap": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called after the ring and the recorder have been loaded."""
        return None

    def close(self) -> None:
        return None


class OfflineCycle(Cycle):
    """One update from a dataset that is already in the ring."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent, Recorder())

    def collect(self, stop: StopSignal) -> None:
        stop.check()


class OnlineCycle(Cycle):
    """The algorithm's `cycle_steps` in every environment, and then its `learn`."""

    envs: VecEnv

    def __init__(
        self,
        agent: Agent,
        envs: VecEnv,
        obs: Obs,
        recorder: Recorder,
        restore_envs: bool = True,
        policy: Policy | None = None,
    ) -> None:
        """`obs` is what the environments show now. `policy` acts in place of the agent's own."""
        super().__init__(agent, recorder)
        self.envs = envs
        self.size = agent.algorithm.cycle_steps * envs.n_envs
        policy = policy or agent.algorithm.collecting_policy
        self.collector = Collector(agent, policy, envs, obs, recorder)
        self._restore_envs = restore_envs

    def collect(self, stop: StopSignal) -> None:
        self.collector.collect(stop)

    @property
    def position(self) -> int:
        return self.collector.position

    @property
    def steps_taken(self) -> int:
        return self.agent.experience.collected

    @property
    def first_returns(self) -> list[float] | None:
        return self.collector.first_returns

    def segments(self, ring: Experience, since: int) -> Iterable[dict[str, Any]]:
        return ring.segments(since)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"collector": self.collector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collector.load_state_dict(state["collector"], self._restore_envs)


class PipelinedCycle(OnlineCycle):
    """An off-policy cycle that learns while the workers take its last step.

    A batch that holds that step waits for it, so the results are those of an `OnlineCycle`.
    """

    def collect(self, stop: StopSignal) -> None:
        has_learned = self.agent.clock.gradient_steps > 0
        self.collector.collect(stop, leaves_last_step=has_learned and self.envs.steps_meanwhile)

    def learn(self, stop: StopSignal) -> None:
        super().learn(stop)
        self.agent.experience.settle()
