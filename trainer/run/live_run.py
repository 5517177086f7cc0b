"""A run in memory. `RunFolder` is its counterpart on disk, and `trainer.Run` joins the two."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Learner
from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError
from trainer.run import generators
from trainer.run.agent import Agent
from trainer.run.callbacks import Callbacks
from trainer.run.cycle import Cycle
from trainer.run.evaluators import EpochReport, Evaluator
from trainer.run.process_state import ProcessState
from trainer.run.run_view import RunView
from trainer.run.settings import Settings
from trainer.run.trained_policy import TrainedPolicy
from trainer.run.training_data import TrainingData
from trainer.storage.checkpoints import Archives
from trainer.system.signals import StopSignal

_SAVED_COUNTERS = ("total_steps", "epoch", "env_steps", "gradient_steps", "offline")


@dataclasses.dataclass
class LiveRun:
    """An agent, the cycle that feeds it, and what follows each epoch. `build_run` makes one.

    It opens no checkpoint or log, handles no signal and draws no progress bar. Whatever may draw
    random numbers or read gin must be called inside `with run.process_state`.
    """

    settings: Settings
    output_dir: Path
    process_state: ProcessState
    agent: Agent
    policy: TrainedPolicy  # the agent's, as users see it
    cycle: Cycle
    evaluators: Sequence[Evaluator]
    eval_envs: VecEnv | None
    data: TrainingData | None
    callbacks: Callbacks
    resources: contextlib.ExitStack  # what `close` closes

    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # of the latest epoch
    stopped: bool = False  # by a callback
    advice: dict[str, Any] = dataclasses.field(default_factory=dict)  # its adviser's memory
    policies: dict[str, TrainedPolicy] = dataclasses.field(
        default_factory=dict
    )  # of a game's agents
    takes_advice: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._note_wrapper_statistics()

    @property
    def clock(self) -> Clock:
        return self.agent.clock

    @property
    def agents(self) -> Sequence[Agent]:
        """All that learn: one, or in a game one for each team."""
        return [self.agent]

    @property
    def algorithms(self) -> dict[str, Algorithm]:
        """In a game, each team's."""
        return {}

    @property
    def learners(self) -> list[Learner]:
        return [learner for agent in self.agents for learner in agent.learners]

    @property
    def is_finished(self) -> bool:
        return self.stopped or self.clock.epoch_start >= self.clock.total_steps

    def train_epoch(self, stop: StopSignal, after_cycle: Callable[[int], object]) -> EpochReport:
        """Run the epoch's cycles, then its evaluations, then the callbacks.

        If `stop` interrupts it, the next call goes on from there. `after_cycle` is told the step.
        """
        clock = self.clock
        timings = self._run_cycles(stop, after_cycle)
        self._note_wrapper_statistics()

        is_last = clock.steps >= clock.total_steps
        due = [one for one in self.evaluators if is_last or (clock.epoch + 1) % one.every == 0]
        report = EpochReport()
        eval_seconds = _measure(due, report, stop.check)
        report.metrics |= self._take_means() | timings
        clock.end_epoch()
        self.metrics = report.metrics

        view = self.view(ends_an_epoch=True)
        self.callbacks.after_epoch(view)
        self.stopped = view.stopped
        if self.stopped:  # That makes it the last epoch, which every evaluator measures.
            others = [one for one in self.evaluators if one not in due]
            eval_seconds += _measure(others, report, lambda: None)

        report.metrics |= self.cycle.take_timings() | {"timing/eval_time": eval_seconds}
        return report

    def view(self, ends_an_epoch: bool = False) -> RunView:
        """The run as a callback sees it."""
        return RunView(
            epoch=self.clock.epoch,
            env_steps=self.clock.env_steps,
            gradient_steps=self.clock.gradient_steps,
            metrics=self.metrics,
            output_dir=self.output_dir.absolute(),  # A callback may have another working folder.
            settings=self.settings,
            algorithm=self.agent.algorithm,
            policy=self.policy,
            algorithms=self.algorithms,
            policies=self.policies,
            envs=self.cycle.envs,
            eval_envs=self.eval_envs,
            ends_an_epoch=ends_an_epoch,
            stopped=self.stopped,
        )

    def facts(self) -> dict[str, Any]:
        """Where the run stands, as plain data that a checkpoint's manifest keeps readable."""
        return {
            "clock": {name: getattr(self.clock, name) for name in _SAVED_COUNTERS},
            "epoch_start": self.clock.epoch_start,
            "stopped": self.stopped,
            "metrics": self.metrics,
            "advice": self.advice,
            "dataset": self.data.checksum if self.data else None,
        }

    def check_facts(self, facts: dict[str, Any]) -> None:
        """Refuse the facts of a run that began on other data."""
        saved, own = facts.get("dataset"), self.facts()["dataset"]
        if saved == own:
            return
        if not saved:
            problem = "began without a dataset, and this config has one"
        elif not own:
            problem = "began on a dataset, and this config has none"
        else:
            problem = f"began on a dataset, and {self.settings.dataset} holds other data"
        raise ConfigError(
            f"The run in {self.output_dir} {problem}. Nothing was changed. Choose another "
            f"--output_dir; add --init_from={self.output_dir} to start from its weights.",
            "train_rl.dataset",
        )

    def load_facts(self, facts: dict[str, Any]) -> None:
        """Go to where a saved run stood. The length is the one that the present settings give."""
        self.check_facts(facts)
        vars(self.clock).update(facts["clock"])
        self.clock.epoch_start = facts["epoch_start"]
        self.clock.total_steps = self.settings.last_step(self.clock)
        self.stopped = facts["stopped"]
        self.metrics = facts["metrics"]
        self.advice = facts.get("advice", {})

    def state_dict(self) -> Archives:
        """All state but the `facts` and the ring's rows, by the archive that it is saved in."""
        for agent in self.agents:
            agent.require_finite_weights(self.cycle.steps_taken)
        self._note_wrapper_statistics()
        archives = self._agent_archives()
        archives["training"] |= self.cycle.state_dict() | {
            "eval_envs": self.eval_envs.own_states() if self.eval_envs else [],
            "callbacks": self.callbacks.state_dict(),
            "generators": generators.state_dict(),
        }
        return archives | self.cycle.recorder.seal()

    def load_state_dict(self, archives: Archives, segments: Iterable[dict[str, Any]]) -> None:
        """Called after `load_facts`, and after the recorder has been opened.

        The order matters. The cycle carries on from the ring's last row, and restoring its
        environments may draw random numbers.
        """
        training = archives["training"]
        self._load_agents(archives)
        for segment in segments:
            self.agents[segment["ring"]].experience.load_segment(segment)
        self.callbacks.load_state_dict(training["callbacks"])
        self.cycle.load_state_dict(training)
        self._note_wrapper_statistics()
        if self.eval_envs:
            self.eval_envs.load_own_states(training["eval_envs"])
        generators.load_state_dict(training["generators"])

    def differs_from(self, archives: Archives) -> bool:
        """Whether an algorithm is not as it was saved."""
        return self.agent.differs_from(archives)

    def close(self) -> None:
        with self.process_state:
            self.resources.close()

    def _take_means(self) -> dict[str, float]:
        return self.agent.means.take()

    def _agent_archives(self) -> Archives:
        return self.agent.state_dict()

    def _load_agents(self, archives: Archives) -> None:
        self.agent.load_state_dict(archives)

    def _note_wrapper_statistics(self) -> None:
        """Tell the policy what the training environments' wrappers have measured by now."""
        if self.cycle.envs and (statistics := self.cycle.envs.statistics()):
            for agent in self.agents:
                agent.algorithm.policy.wrapper_statistics = statistics

    def _run_cycles(
        self, stop: StopSignal, after_cycle: Callable[[int], object]
    ) -> dict[str, float]:
        """Run cycles to the end of the epoch, and return how fast they went."""
        clock, cycle = self.clock, self.cycle
        first_step, end = cycle.steps_taken, clock.epoch_end
        started = time.perf_counter()
        while clock.steps < end or cycle.position:
            cycle.run(stop)
            after_cycle(clock.steps)
        seconds = time.perf_counter() - started
        return {"timing/epoch_time": seconds, "timing/fps": (clock.steps - first_step) / seconds}


def _measure(
    evaluators: Sequence[Evaluator], report: EpochReport, each_step: Callable[[], object]
) -> float:
    """Have the evaluators add to the report, and return the seconds that they took."""
    seconds = 0.0
    for evaluator in evaluators:
        started = time.perf_counter()
        evaluator.measure(report, each_step)
        seconds += time.perf_counter() - started
    return seconds
