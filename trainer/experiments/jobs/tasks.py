"""What a job's process does. Each job has a new one, so no run sees anything of another."""

import contextlib
import logging
import os
import sys
import traceback

import torch
from absl import flags
from absl import logging as absl_logging

from trainer import training
from trainer.config import registry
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
from trainer.loop import opening
from trainer.loop.environments import training_factory
from trainer.loop.parts import Parts, algorithm_class
from trainer.loop.persistence import start_from
from trainer.loop.settings import Settings
from trainer.system.progress import PlainLines

# Weights times batch rows, from which an update is spread over threads.
_WORK_FOR_THREADS = 3_000_000


def perform(job: Job) -> Outcome:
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
    except Exception:
        outcome = Outcome(FAILED, traceback.format_exc().rstrip())
    if job.task == "train":
        print(f"error: {outcome.message}", file=sys.stderr)
    return outcome


def _describe(job: Job) -> Description:
    with applied(job.statements) as (s, _):
        algorithm_class(s)
        return _description(s)._replace(modules=own_modules(training_factory(s)))


def _description(s: Settings) -> Description:
    config = opening.effective_config(training.train_rl, s)
    owners = {name: name.rpartition(".")[0].split("/")[-1] for name in config.settings}
    users = [
        name for name, own in owners.items() if not registry.is_ours(registry.matching(own)[0])
    ]
    classes = {
        role: [base.__name__ for base in found.__mro__]
        for role in ("algorithm", "curiosity")
        if isinstance(found := getattr(s, role, None), type)
    }
    return Description(config.settings, users, list(s.import_paths), [], classes)


def _rehearse(job: Job) -> Rehearsal:
    with (
        applied(job.statements, find_modules=False) as (s, config),
        contextlib.ExitStack() as cleanup,
    ):
        parts = Parts(s, job.folder, cleanup)
        if s.init_from:
            start_from(parts, s.init_from)
        algorithm = parts.algorithm
        weights = sum(p.numel() for p in algorithm.parameters() if p.requires_grad)
        rows = getattr(algorithm, "batch_size", None) or parts.cycle_size
        is_eager_alone = torch.get_num_threads() == 1
        is_large = not is_eager_alone or weights * rows >= _WORK_FOR_THREADS
        return Rehearsal(
            _description(s),
            parts.clock.total_steps,
            s.num_threads or (ALL_THREADS if is_large else 1),
            is_large and is_eager_alone and not s.num_threads,
            algorithm.depends_on_length,
            tuple(unused_bindings(config, s)),
        )


def _train(job: Job) -> None:
    with applied(job.statements, find_modules=False) as (s, _):
        s.output_dir = job.folder
        training.train(s)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.lines[record.getMessage()] = None


def _redirect_output(job: Job, warnings: _Warnings) -> None:
    """At the level of descriptors, which simulators and worker processes write to as well."""
    path = job.folder / LOG_FILE if job.task == "train" else os.devnull
    try:
        if job.task == "train":
            job.folder.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    except OSError as error:
        raise ConfigError(f"Cannot write in {job.folder} ({error.strerror}).") from None
    flags.FLAGS.mark_as_parsed()
    absl_logging.use_absl_handler()
    absl_logging.get_absl_handler().setFormatter(PlainLines())
    absl_logging.get_absl_logger().setLevel(logging.INFO)
    absl_logging.get_absl_logger().addHandler(warnings)
