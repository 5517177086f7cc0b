"""Train a config and keep its symptoms, from which the rules can be judged again and again."""

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from typing import NamedTuple

import gin

from trainer.advice.adviser import Advice, Adviser
from trainer.advice.symptoms import Symptoms, measure
from trainer.config.statements import Statements
from trainer.configuring import applied
from trainer.run.build import build_run
from trainer.run.stored_config import effective_config
from trainer.storage.archives import write_atomically
from trainer.system.signals import StopSignal
from trainer.training import train_rl

_ONE_CORE = """
train_rl.vec_env_class = @DummyVecEnv
train_rl.num_threads = 1
"""
_LAST_POLICY = "train_rl.eval_every = 1000000\ntrain_rl.eval_episodes = 30\n"


class History(NamedTuple):
    """A run's symptoms at its start and after each epoch, and the processor's seconds it took."""

    symptoms: list[Symptoms]
    seconds: float

    def advice(self) -> list[tuple[int, Advice]]:
        """What today's rules advise, each piece with its step."""
        adviser = Adviser({})
        return [(one.steps, advice) for one in self.symptoms for advice in adviser.consider(one)]


def history_of(config: str, path: Path) -> History:
    """The history that the file holds for this config, or else a new one, which is saved there."""
    if path.exists() and (saved := json.loads(path.read_text()))["config"] == config:
        return History([Symptoms(**fields) for fields in saved["symptoms"]], saved["seconds"])
    history = _train(config, path.with_suffix(""))
    symptoms = [dataclasses.asdict(one) for one in history.symptoms]
    saved = {"config": config, "seconds": history.seconds, "symptoms": symptoms}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(saved).encode())
    return history


def _train(config: str, folder: Path) -> History:
    started = time.process_time()
    statements = Statements()
    statements.add_text(_ONE_CORE + _LAST_POLICY + config, folder.name)
    gin.clear_config()
    with (
        applied(statements) as (settings, _),
        contextlib.closing(build_run(settings, folder)) as run,
        run.process_state,
    ):
        wrappers = effective_config(train_rl, settings).settings["train_rl.wrappers"]
        symptoms = [measure(run, {}, wrappers)]
        while not run.is_finished:
            report = run.train_epoch(StopSignal(), lambda steps: None)
            symptoms.append(measure(run, report.metrics, wrappers))
    return History(symptoms, time.process_time() - started)
