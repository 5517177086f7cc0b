"""`train_rl`: the epoch loop."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gin

from trainer.config.setting_types import checked
from trainer.run.build import build_run
from trainer.run.live_run import LiveRun
from trainer.run.run_folder import RunFolder
from trainer.run.settings import Settings
from trainer.run.stored_config import effective_config
from trainer.run.terminal import Terminal
from trainer.system.progress import say
from trainer.system.signals import StopRequested, StopSignal


class Result(NamedTuple):
    output_dir: Path
    metrics: dict[str, float]  # of the last epoch


def _train_rl(*args: Any, **kwargs: Any) -> Result:
    """Train, or resume the run in `output_dir`. docs/configuration.md lists the parameters."""
    return train(Settings(*args, **kwargs))


_train_rl.__signature__ = inspect.signature(Settings)  # type: ignore[attr-defined]
_train_rl.__name__ = _train_rl.__qualname__ = "train_rl"
train_rl = gin.configurable(module="trainer")(checked(_train_rl))


def train(settings: Settings, when_built: Callable[[], object] = lambda: None) -> Result:
    with contextlib.closing(RunFolder(settings)) as folder:
        if folder.holds_a_run:  # Refuse before building. A new folder is made only afterwards.
            folder.lock()
            folder.check_config(effective_config(train_rl, settings))
        with contextlib.closing(build_run(settings, folder.path)) as run, run.process_state:
            when_built()
            if not folder.holds_a_run:
                folder.check_data(run)
                folder.lock()
            folder.start_or_resume(run, effective_config(train_rl, settings))
            if run.is_finished:
                say(
                    f"The run in {folder.path} is finished, after {run.clock.steps:,} steps. To "
                    "train further, raise train_rl.total_steps or train_rl.n_epochs."
                )
            else:
                _train_to_the_end(run, folder)
            return Result(folder.path, run.metrics)


def _train_to_the_end(run: LiveRun, folder: RunFolder) -> None:
    with contextlib.closing(Terminal(run)) as terminal, StopSignal() as stop:
        try:
            while not run.is_finished:
                report = run.train_epoch(stop, terminal.progress.advance)
                folder.log(run, report)
                terminal.end_epoch()
                folder.save_if_due(run)
        except StopRequested:
            folder.save(run)
            say(f"Stopped and saved at step {run.cycle.steps_taken:,}. The same command resumes.")
            stop.exit()
    say(f"Finished after {run.clock.steps:,} steps. The policy is saved in {folder.path}")
    for line in run.cycle.recorder.summary():
        say(line)
