"""The epoch loop: `Run` steps through it, and `train_rl` goes through it whole."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self

import gin

from trainer.advice.adviser import Adviser
from trainer.advice.symptoms import measure
from trainer.algorithms.core.algorithm import Algorithm
from trainer.config.setting_types import Count, checked, convert
from trainer.deploy.game_scoring import score_teams
from trainer.deploy.scoring import Score, score_policy, video_path
from trainer.errors import RunError
from trainer.run.build import build_run
from trainer.run.games.game_run import GameRun, policies_of
from trainer.run.live_run import LiveRun
from trainer.run.process_modes import TrainersSide
from trainer.run.run_folder import RunFolder
from trainer.run.settings import Settings
from trainer.run.stored_config import effective_config
from trainer.run.terminal import Terminal
from trainer.run.trained_policy import TrainedPolicy
from trainer.system.progress import say
from trainer.system.shortages import explaining_shortages
from trainer.system.signals import StopRequested, StopSignal

_Parameters = ParamSpec("_Parameters")


class Result(NamedTuple):
    """What training returns."""

    output_dir: Path
    metrics: dict[str, float]  # of the last epoch


def _with_parameters_of(
    model: Callable[_Parameters, Settings],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Parameters], None]]:
    """Show a constructor to `help` and to type checkers as taking what `model` takes."""

    def decorate(method: Any) -> Any:
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        method.__signature__ = inspect.Signature(
            [own, *inspect.signature(model).parameters.values()]
        )
        return method

    return decorate


class Run:
    """A training run that you hold: step it, look at its model, change it and go on.

    It takes the parameters of `train_rl`, and gin's bindings for them. If `output_dir` holds a
    run, that resumes. Close it, or use it in a `with` block, to save it and end its workers:

        with trainer.Run("runs/a", env_name="CartPole-v1") as run:
            while not run.is_finished:
                metrics = run.train_epoch()

    A run has its own random generators and its own copy of gin's bindings, so nothing that you do
    between its epochs changes its results, unless you change the run itself.
    """

    _run: LiveRun
    _folder: RunFolder
    _terminal: Terminal
    _wrappers: str  # `train_rl.wrappers` as gin text, for advice that adds one
    _resources: contextlib.ExitStack  # which closes those three
    _trouble: str | None = None  # why the run can no longer be used

    @_with_parameters_of(Settings)
    def __init__(self, output_dir: str | os.PathLike | None = None, **settings: Any) -> None:
        with TrainersSide() as side:
            with side.users:  # Gin calls what is written as @name().
                arguments = gin.get_bindings(train_rl) | settings
            if output_dir is not None:
                arguments["output_dir"] = output_dir
            self._open(checked(Settings, "train_rl")(**arguments), load_if_finished=True)

    @property
    def settings(self) -> Settings:
        """The values of `train_rl`'s parameters, as attributes that cannot be assigned."""
        return self._run.settings

    @property
    def output_dir(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def algorithm(self) -> Algorithm:
        """The `nn.Module` that learns, to read or to change in place."""
        return self._run.agent.algorithm

    @property
    def policy(self) -> TrainedPolicy:
        """A policy such as `load_policy` gives, which always has the present weights."""
        return self._run.policy

    @property
    def algorithms(self) -> dict[str, Algorithm]:
        """With several agents, each team's algorithm. `algorithm` is the first of them."""
        return self._run.algorithms

    @property
    def policies(self) -> dict[str, TrainedPolicy]:
        """With several agents, each learning agent's policy. `policy` is the first of them."""
        return dict(self._run.policies)

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its length, or a callback has stopped it."""
        return self._run.is_finished

    def train_epoch(self) -> dict[str, Any]:
        """Train, evaluate and log one epoch, and return its line of metrics.jsonl.

        Ctrl-C saves and raises KeyboardInterrupt. The next call goes on from that step.
        """
        self._require_usable("train")
        if self.is_finished:
            raise RunError(self._finished_already())
        with self._training() as stop:
            return self._train_epoch(stop)

    def train(self) -> Result:
        """Train to the end, and return the folder and the last epoch's metrics."""
        self._require_usable("train")
        if self.is_finished:
            say(self._finished_already())
            with self._run.process_state:
                self._run.callbacks.catch_up(self._run.view())
        else:
            with self._training() as stop:
                while not self.is_finished:
                    self._train_epoch(stop)
        return Result(self.output_dir, self._run.metrics)

    def evaluate(
        self, episodes: int | None = None, *, video: str | os.PathLike | None = None
    ) -> Score:
        """Score the present policy in new environments, as the `evaluate` command would.

        Args:
            episodes: How many to play. The default is the run's `eval_episodes`.
            video: A .gif or .mp4 file, into which to film one episode.

        Returns:
            A dict of `mean_return`, `std_return`, `mean_length`, `returns` and `info`.
        """
        self._require_usable("evaluate")
        settings = dataclasses.replace(self.settings, trajectory_dump_dir=None)
        if episodes is not None:
            count = convert(episodes, Count, "episodes")
            settings = dataclasses.replace(settings, eval_episodes=count)
        # The run's own environments are alive, and may hold whatever their numbers stand for.
        first_index = self.settings.camera_index + 1
        policy, accelerator = self.algorithm.policy, self.algorithm.setup.accelerator
        file = video_path(video)
        file = file and file.absolute()  # The caller's working folder may not be the run's.
        with self._run.process_state:
            if isinstance(self._run, GameRun):
                teams = policies_of(self._run.cycle.teams)
                return score_teams(teams, settings, accelerator, first_index, file)
            return score_policy(policy, settings, accelerator, first_index, file)

    def save(self) -> None:
        """Write a checkpoint, if the run has moved or its algorithm was changed since the last."""
        self._require_usable("be saved")
        with self._run.process_state, explaining_shortages():
            self._folder.save(self._run)

    def close(self) -> None:
        """Save, end the environments and unlock the folder. Closing again does nothing."""
        try:
            if not self._trouble:
                self.save()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        clock = self._run.clock
        return (
            f"<trainer.Run of {type(self.algorithm).__name__} in {self.output_dir}, "
            f"at step {clock.steps:,} of {clock.total_steps:,}>"
        )

    def _train_epoch(self, stop: StopSignal) -> dict[str, Any]:
        run, folder, terminal = self._run, self._folder, self._terminal
        report = run.train_epoch(stop, terminal.advance)  # cycles, evaluation, callbacks
        line = folder.log(run, report)
        terminal.end_epoch()
        self._advise()
        folder.save_if_due(run)
        if not run.is_finished:
            stop.check()
        return line

    def _advise(self) -> None:
        run = self._run
        if run.clock.offline or not run.takes_advice:
            return
        for advice in Adviser(run.advice).consider(measure(run, run.metrics, self._wrappers)):
            self._terminal.advise(advice.text)
            self._folder.log_text(run, f"advice/{advice.name}", advice.text)

    @contextlib.contextmanager
    def _training(self) -> Iterator[StopSignal]:
        """What surrounds any epochs: the run's own generators, and the handling of signals."""
        run = self._run
        with run.process_state, explaining_shortages():
            # An error may leave half an update behind, which must be neither saved nor continued.
            self._trouble = "stopped with an error"
            self._terminal.start()
            if not run.cycle.steps_taken:
                self._advise()
            run.callbacks.start(run.view())
            with StopSignal() as stop:
                try:
                    yield stop
                except StopRequested:
                    self._folder.save(run)
                    self._terminal.say_stopped()
                    self._trouble = None
                    stop.exit()
            self._trouble = None
            if run.is_finished:
                self._terminal.say_finished()
                run.callbacks.end(run.view())

    def _open(
        self,
        settings: Settings,
        load_if_finished: bool,
        when_built: Callable[[], object] = lambda: None,
    ) -> None:
        with explaining_shortages(), contextlib.ExitStack() as resources:
            folder = resources.enter_context(contextlib.closing(RunFolder(settings)))
            if folder.holds_a_run:  # Refuse before building. A new folder is made only afterwards.
                folder.lock()
                folder.check_config(effective_config(train_rl, settings))
            run = resources.enter_context(contextlib.closing(build_run(settings, folder.path)))
            with run.process_state:
                when_built()
                if not folder.holds_a_run:
                    folder.check_data(run)
                    folder.lock()
                config = effective_config(train_rl, settings)
                folder.start_or_resume(run, config, load_if_finished)
            self._wrappers = config.settings["train_rl.wrappers"]
            self._run = run
            self._folder = folder
            self._terminal = resources.enter_context(contextlib.closing(Terminal(run)))
            self._resources = resources.pop_all()

    def _release(self) -> None:
        self._trouble = "is closed"
        with self._resources, self._run.process_state:
            self._run.callbacks.end(self._run.view())

    def _finished_already(self) -> str:
        return (
            f"The run in {self.output_dir} is finished, after {self._run.clock.steps:,} steps. To "
            "train further, raise train_rl.total_steps or train_rl.n_epochs."
        )

    def _require_usable(self, action: str) -> None:
        if self._trouble:
            raise RunError(
                f"The run in {self.output_dir} {self._trouble}, so it cannot {action}. To go on "
                "from its last checkpoint, close it and make a new trainer.Run on that folder."
            )


def train(settings: Settings, when_built: Callable[[], object] = lambda: None) -> Result:
    """`train_rl`, for settings that are already resolved."""
    run = Run.__new__(Run)
    run._open(settings, load_if_finished=False, when_built=when_built)
    try:
        return run.train()
    finally:
        run._release()  # Training has saved all that there is to save.


def _train_rl(*args: Any, **kwargs: Any) -> Result:
    """Train to the end, or resume the run that `output_dir` holds.

    Gin can bind each parameter, as in `train_rl.env_name = 'CartPole-v1'`, and an argument that is
    given wins over its binding. docs/configuration.md explains them all. To hold the run and its
    model instead, use `trainer.Run`.

    Returns:
        The run's `output_dir`, and the `metrics` of its last epoch.

    Raises:
        ConfigError: For a mistake in the settings or the data.
        RunError: For a failure while running.
        KeyboardInterrupt, SystemExit: After saving, on SIGINT or SIGTERM.
    """
    return train(Settings(*args, **kwargs))


def _as_train_rl(model: Callable[_Parameters, Settings]) -> Callable[_Parameters, Result]:
    """`_train_rl` under its public name, with the parameters of `model`, checked and in gin."""
    _train_rl.__signature__ = inspect.signature(model).replace(return_annotation=Result)  # type: ignore[attr-defined]
    _train_rl.__name__ = _train_rl.__qualname__ = "train_rl"
    checking = checked(_train_rl)

    @functools.wraps(checking)
    def on_trainers_side(*args: Any, **kwargs: Any) -> Result:
        with TrainersSide():  # already, since checking imports what the arguments name
            return checking(*args, **kwargs)

    return gin.configurable(module="trainer")(on_trainers_side)


train_rl = _as_train_rl(Settings)
