"""`--trajectory_dump_dir`: the episodes of training or of `evaluate`, as a Minari dataset."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from absl import logging

from trainer.envs.factory import EnvFactory, Registration
from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.vector.base import Step
from trainer.experience.datasets.episodes import EpisodeGatherer, RecordedEpisode
from trainer.experience.datasets.minari_writer import MinariWriter
from trainer.loop.settings import Settings


class Recording:
    """Of a training run. A checkpoint holds its unfinished episodes and its dataset's extent."""

    def __init__(
        self, s: Settings, spec: EnvSpec, factory: EnvFactory, algorithm: str, run: Path
    ) -> None:
        self._writer, self._run = _writer(s, spec, factory, algorithm), run
        self._gatherer, self._joins_late = EpisodeGatherer(spec), False
        self.publish, self.close = self._writer.publish, self._writer.close

    def check(self, state: dict[str, Any] | None) -> None:
        self._writer.continues(state and state["dataset"], self._run)

    def open(self, state: dict[str, Any] | None) -> None:
        """`state` is from the checkpoint that the run resumes, if that was recording."""
        resumed = self._writer.open(state and state["dataset"], self._run)
        if state and not resumed:
            logging.warning(
                "%s does not hold this run's earlier episodes. It gets those from here on.",
                self._writer.folder,
            )
        self._joins_late = not state
        if state:
            self._gatherer.load_state_dict(state["unfinished"])

    def begin(self, obs: Obs, envs: Iterable[int]) -> None:
        self._gatherer.begin(obs, envs)

    def carry_on(self, obs: Obs, n_envs: int, restarted: Collection[int]) -> None:
        """In a resumed run, whose `restarted` environments have left their episodes."""
        if self._joins_late:
            self._gatherer.wait(range(n_envs))
        self.begin(obs, sorted(restarted))
        self._write_finished()

    def add(self, action: np.ndarray, step: Step) -> None:
        self._gatherer.add(action, step)
        self._write_finished()

    def seal(self) -> dict[str, Any]:
        return {"dataset": self._writer.seal(), "unfinished": self._gatherer.state_dict()}

    def summary(self) -> str:
        return _summary(self._writer)

    def _write_finished(self) -> None:
        for episode in self._gatherer.take():
            self._writer.add(episode)


@contextlib.contextmanager
def recorded_once(
    s: Settings, spec: EnvSpec, factory: EnvFactory, algorithm: str
) -> Iterator[Callable[[RecordedEpisode], None] | None]:
    """What to hand episodes to, if any are wanted. The dataset gets them all, or none."""
    if s.trajectory_dump_dir is None:
        yield None
        return
    with contextlib.closing(_writer(s, spec, factory, algorithm)) as writer:
        writer.open()
        yield writer.add
        writer.seal()
        writer.publish()
    logging.info(_summary(writer))


def _writer(s: Settings, spec: EnvSpec, factory: EnvFactory, algorithm: str) -> MinariWriter:
    assert s.trajectory_dump_dir is not None
    facts = {"algorithm_name": algorithm, "description": f"{algorithm} on {factory.name}"}
    return MinariWriter(s.trajectory_dump_dir, spec, facts | _registration(factory))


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
