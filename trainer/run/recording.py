"""`--trajectory_dump_dir`: the episodes of training or of `evaluate`, as a Minari dataset."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from absl import logging

from trainer.envs.factory import EnvFactory, Registration
from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.vector.base import Step
from trainer.experience.datasets.episodes import EpisodeGatherer, RecordedEpisode
from trainer.experience.datasets.minari_writer import MinariWriter, Origin
from trainer.run.settings import Settings
from trainer.storage.checkpoints import Archives


class SavedRecording(NamedTuple):
    """What the checkpoint that a run resumes holds of its recording."""

    dataset: dict[str, Any]  # the writer's state
    unfinished: Any  # the episodes under way
    is_fallback: bool  # the run has a later checkpoint, which is damaged


class Recorder:
    """What a training run's steps are shown to. This one, for a run that records none, is idle."""

    needs_steps = False  # whether it must be shown every step as it is taken

    def check(self, saved: SavedRecording | None) -> None:
        """Refuse a folder that is not this run's to write in. Writes nothing."""

    def open(self, saved: SavedRecording | None) -> None:
        if saved:
            logging.warning("This run was recording. Without --trajectory_dump_dir, it stops.")

    def begin(self, obs: Obs, envs: Iterable[int]) -> None:
        """These environments begin episodes."""

    def carry_on(self, obs: Obs, n_envs: int, restarted: Collection[int]) -> None:
        """The run has resumed, and its `restarted` environments have left their episodes."""

    def add(self, action: np.ndarray, step: Step) -> None:
        pass

    def seal(self) -> Archives:
        """Make what is written so far durable, and return what a checkpoint must hold of it."""
        return {}

    def publish(self) -> None:
        """Let readers see what was sealed. A resumed run will not play it again."""

    def summary(self) -> list[str]:
        """Lines for the terminal, at the end of the run."""
        return []

    def close(self) -> None:
        pass


class MinariRecorder(Recorder):
    """Writes a training run's episodes. A checkpoint holds those that are unfinished."""

    needs_steps = True

    def __init__(self, settings: Settings, spec: EnvSpec, factory: EnvFactory, run: Path) -> None:
        self._writer = _writer(settings, spec, factory)
        self._run = run
        self._gatherer = EpisodeGatherer(spec)
        self._joins_late = False

    def check(self, saved: SavedRecording | None) -> None:
        self._writer.continues(self._origin(saved))

    def open(self, saved: SavedRecording | None) -> None:
        resumed = self._writer.open(self._origin(saved))
        if saved and not resumed:
            logging.warning(
                "%s does not hold this run's earlier episodes. It gets those from here on.",
                self._writer.folder,
            )
        self._joins_late = not saved
        if saved:
            self._gatherer.load_state_dict(saved.unfinished)

    def begin(self, obs: Obs, envs: Iterable[int]) -> None:
        self._gatherer.begin(obs, envs)

    def carry_on(self, obs: Obs, n_envs: int, restarted: Collection[int]) -> None:
        if self._joins_late:
            self._gatherer.wait(range(n_envs))
        self.begin(obs, sorted(restarted))
        self._write_finished()

    def add(self, action: np.ndarray, step: Step) -> None:
        self._gatherer.add(action, step)
        self._write_finished()

    def seal(self) -> Archives:
        archive = {"dataset": self._writer.seal(), "unfinished": self._gatherer.state_dict()}
        return {"recording": archive}

    def publish(self) -> None:
        self._writer.publish()

    def summary(self) -> list[str]:
        return [_summary(self._writer)]

    def close(self) -> None:
        self._writer.close()

    def _origin(self, saved: SavedRecording | None) -> Origin:
        return Origin(self._run, saved.dataset, saved.is_fallback) if saved else Origin(self._run)

    def _write_finished(self) -> None:
        for episode in self._gatherer.take():
            self._writer.add(episode)


@contextlib.contextmanager
def recorded_once(
    settings: Settings, spec: EnvSpec, factory: EnvFactory
) -> Iterator[Callable[[RecordedEpisode], None] | None]:
    """What to hand episodes to, if any are wanted. The dataset gets them all, or none."""
    if settings.trajectory_dump_dir is None:
        yield None
        return
    with contextlib.closing(_writer(settings, spec, factory)) as writer:
        writer.open()
        yield writer.add
        writer.seal()
        writer.publish()
    logging.info(_summary(writer))


def _writer(settings: Settings, spec: EnvSpec, factory: EnvFactory) -> MinariWriter:
    assert settings.trajectory_dump_dir is not None
    algorithm = settings.algorithm_class.__name__
    facts = {"algorithm_name": algorithm, "description": f"{algorithm} on {factory.name}"}
    return MinariWriter(settings.trajectory_dump_dir, spec, facts | _registration(factory))


def _registration(factory: EnvFactory) -> dict[str, str]:
    """For Minari's `recover_environment`, where that would give this very environment."""
    source, kwargs = factory.source, dict(factory.kwargs)
    if isinstance(source, Registration) and not factory.wrappers and not factory.index_kwarg:
        limit = kwargs.pop("max_episode_steps", source.max_episode_steps)
        if not kwargs.keys() & inspect.signature(gym.make).parameters:
            same = dataclasses.replace(
                source, max_episode_steps=limit, kwargs=source.kwargs | kwargs
            )
            with contextlib.suppress(TypeError, ValueError):  # it holds more than plain data
                return {"env_spec": same.to_json()}
    return {}


def _summary(writer: MinariWriter) -> str:
    return (
        f"{writer.folder} holds {writer.episodes:,} finished episodes, of {writer.steps:,} steps."
    )
