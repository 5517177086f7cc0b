"""What a job's process does. Each job has a new one, so no run sees anything of another."""

import contextlib
import dataclasses
import logging
import os
import sys
import traceback

import torch
from absl import flags
from absl import logging as absl_logging

from trainer import training
from trainer.configuring import applied, unused_bindings
from trainer.envs.vector.ray_code import own_modules
from trainer.errors import ConfigError, RunError
from trainer.experiments.jobs.job import (
    ALL_THREADS,
    DONE,
    FAILED,
    LOG_FILE,
    REFUSED,
    STOPPED,
    Description,
    Job,
    Outcome,
    Rehearsal,
)
from trainer.run.build import build_run
from trainer.run.environments import training_factory
from trainer.run.hardware import limit_threads, prefers_gpu, put_gpu_first
from trainer.run.settings import Settings
from trainer.run.stored_config import effective_config, is_users_setting
from trainer.system.machine import DEFAULT_THREAD_LIMIT
from trainer.system.progress import PlainLines
from trainer.system.shortages import shortage
from trainer.trackers.callbacks import set_default_group
from trainer.trackers.tracker import incomplete_records

# Weights times batch rows, from which an update is spread over threads.
_WORK_FOR_THREADS = 3_000_000


def perform(job: Job) -> Outcome:
    """Do a job's task in this process. Whatever goes wrong becomes its outcome."""
    warnings = _Warnings()
    try:
        _redirect_output(job, warnings)
        value = {"describe": _describe, "rehearse": _rehearse, "train": _train}[job.task](job)
        return Outcome(DONE, value=value, warnings=tuple(warnings.lines))
    except ConfigError as error:
        outcome = Outcome(REFUSED, error.message)
    except RunError as error:
        outcome = Outcome(FAILED, error.message.rstrip())
    except KeyboardInterrupt:
        return Outcome(STOPPED, "It was stopped by a signal.")
    except SystemExit as error:
        if error.code == STOPPED:
            return Outcome(STOPPED, "It was stopped by a signal.")
        outcome = Outcome(FAILED, traceback.format_exc().rstrip())
    except Exception as error:
        outcome = Outcome(FAILED, shortage(error) or traceback.format_exc().rstrip())
    if job.task == "train":
        with contextlib.suppress(OSError):  # The log's disk may be what is full.
            print(f"error: {outcome.message}", file=sys.stderr)
    return outcome


def _describe(job: Job) -> Description:
    with applied(job.statements) as (settings, _):
        return _description(settings)._replace(modules=own_modules(training_factory(settings)))


def _description(settings: Settings) -> Description:
    classes = {"algorithm": [base.__name__ for base in settings.algorithm_class.__mro__]}
    if isinstance(settings.curiosity, type):
        classes["curiosity"] = [base.__name__ for base in settings.curiosity.__mro__]
    config = effective_config(training.train_rl, settings)
    users = [name for name in config.settings if is_users_setting(name)]
    return Description(config.settings, users, list(settings.import_paths), [], classes)


def _rehearse(job: Job) -> Rehearsal:
    with (
        applied(job.statements, find_modules=False) as (settings, config),
        contextlib.closing(build_run(settings, job.folder)) as run,
        run.process_state,
    ):
        algorithm = run.agent.algorithm
        rows = getattr(algorithm, "batch_size", None) or run.cycle.size
        is_eager_alone = torch.get_num_threads() == 1
        is_large = not is_eager_alone or run.agent.weight_count * rows >= _WORK_FOR_THREADS
        return Rehearsal(
            _description(settings),
            run.clock.total_steps,
            settings.num_threads or (ALL_THREADS if is_large else 1),
            is_large and is_eager_alone and not settings.num_threads,
            algorithm.depends_on_length,
            tuple(unused_bindings(config, settings)),
            any(prefers_gpu(agent.algorithm.spec) for agent in run.agents),
        )


def _train(job: Job) -> None:
    limit_threads(job.threads or DEFAULT_THREAD_LIMIT)  # the cores that its pool counts it for
    set_default_group(job.experiment)
    put_gpu_first(job.slot, job.device)  # before the user's modules, which may start CUDA
    with applied(job.statements, find_modules=False) as (settings, _):
        training.train(dataclasses.replace(settings, output_dir=job.folder))
    for package in incomplete_records(job.folder):
        absl_logging.warning("%s lacks part of this run. %s has the cause.", package, LOG_FILE)


class _Warnings(logging.Handler):
    """Keeps each distinct warning of a job, for the command to show."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.lines[record.getMessage()] = None


def _redirect_output(job: Job, warnings: _Warnings) -> None:
    """Send the job's output to its log, by descriptor, as simulators and workers write too."""
    path = job.folder / LOG_FILE if job.task == "train" else os.devnull
    try:
        if job.task == "train":
            job.folder.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    except OSError as error:
        raise ConfigError(f"Cannot write in {job.folder} ({error.strerror}).") from None
    # The streams of a Windows console cannot write to a file.
    sys.stdout, sys.stderr = (
        open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    absl_logging.get_absl_handler().python_handler.stream = sys.stderr
    flags.FLAGS.mark_as_parsed()
    absl_logging.use_absl_handler()
    absl_logging.get_absl_handler().setFormatter(PlainLines())
    absl_logging.get_absl_logger().setLevel(logging.INFO)
    absl_logging.get_absl_logger().addHandler(warnings)
