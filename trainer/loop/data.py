"""A run's dataset: what the algorithm does with it, loading it, and the held-out loss."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from absl import logging

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.off_policy import OffPolicy
from trainer.config import registry
from trainer.envs.differences import FROM_DATA
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError
from trainer.experience.datasets.formats import open_dataset, reading
from trainer.experience.datasets.loading import hold_out, load
from trainer.experience.ring import Experience
from trainer.loop import generators
from trainer.loop.settings import Settings

_HELD_OUT_SHARE = 0.1  # without an environment
_MOST_MEASURED = 50_000  # held-out rows, spread evenly
_ROWS_AT_ONCE = 2048
_LONG_EPISODE = 1000
_OFFLINE = "@BC, @CQL, @IQL, or @TD3 with TD3.bc_alpha = 2.5"


def learns_offline(s: Settings, algorithm: Any) -> bool:
    """Whether the run only learns, and never collects. Refuses settings that do not go together."""
    name, replays = algorithm.__name__, issubclass(algorithm, OffPolicy)
    offline = replays and algorithm.is_offline(_settings_of(s.algorithm))
    if offline and s.dataset is None:
        raise ConfigError(
            f"{name}{'' if algorithm.offline else ' with bc_alpha'} learns from recorded data. Set "
            "train_rl.dataset to a Minari id or folder, or an .npz or .hdf5 file. Any run records "
            "one with --trajectory_dump_dir.",
            "train_rl.algorithm",
        )
    if s.dataset is not None and not replays:
        raise ConfigError(
            f"{name} learns only from its own latest steps, so it cannot use a dataset. To learn "
            f"offline, set train_rl.algorithm to {_OFFLINE}. @DQN, @SAC and @TD3 put a dataset "
            "into their replay, and then train online.",
            "train_rl.dataset",
        )
    if s.has_only_data and not offline:
        raise ConfigError(
            f"{name} puts a dataset into its replay and then trains online, so it needs an "
            f"environment. Set train_rl.env_name, or learn from the data alone with {_OFFLINE}.",
            "train_rl.algorithm",
        )
    if s.held_out and not offline:
        raise ConfigError(f"train_rl.held_out is for {_OFFLINE}.", "train_rl.held_out")
    if offline and s.trajectory_dump_dir is not None:
        raise ConfigError(
            f"{name} collects no episodes here, so there are none for --trajectory_dump_dir. Give "
            "that flag to `evaluate` afterwards."
        )
    return offline


def _settings_of(algorithm: Callable[..., Any]) -> dict[str, Any]:
    """Those that it is going to be built with, from gin and from `functools.partial`."""
    if isinstance(algorithm, functools.partial):
        return _settings_of(algorithm.func) | algorithm.keywords
    reference = registry.scoped_references().get(id(algorithm))
    found = reference.configurable if reference else registry.configurable_of(algorithm)
    scopes, bindings, settings = reference.scopes if reference else [], registry.bindings(), {}
    for depth in range(len(scopes) + 1) if found else ():
        for name, value in bindings.get(("/".join(scopes[:depth]), found.selector), {}).items():
            while key := registry.macro_key(value):
                value = bindings[key]["value"]
            settings[name] = value
    return settings


class Data:
    """Opening it checks the names and lengths of the arrays, and `load` their values."""

    def __init__(self, s: Settings) -> None:
        assert s.dataset is not None
        self._name, self._files = s.dataset, contextlib.ExitStack()
        self._share = _HELD_OUT_SHARE * s.has_only_data if s.held_out is None else s.held_out
        self._held = np.zeros(0, np.int64)
        self.checksum = self.summary = ""

    def __enter__(self) -> Self:
        with reading(self._name), contextlib.ExitStack() as files:
            self._dataset = open_dataset(self._name, files)
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def spec(self) -> EnvSpec:
        with reading(self._name):
            spec = self._dataset.spec()
        spaces = (" ".join(str(x).split()) for x in (spec.observation_space, spec.action_space))
        logging.info("From the data, observations are %s and actions are %s.", *spaces)
        return EnvSpec(spec.description | {FROM_DATA: True})

    def load(self, algorithm: Algorithm) -> Experience:
        assert isinstance(algorithm, OffPolicy)
        dataset, spec = self._dataset, algorithm.spec
        self._algorithm, self._experience = algorithm, algorithm.make_experience(dataset.rows)
        experience = self._experience
        with reading(self._name), self._files:
            self.checksum = load(dataset, spec, experience, algorithm.policy.head.packed.inverse)
            usable = ~experience.flags("skipped")
            ends = (experience.flags("terminated") | experience.flags("truncated")) & usable
            if self._share:
                self._held = hold_out(experience, self._share)
        self.summary = f"{usable.sum():,} transitions"
        if algorithm.setup.clock.offline:
            self.summary += f" in {ends.sum():,} episode{'s' * int(ends.sum() > 1)}"
        self.summary += f", {len(self._held):,} transitions held out" * bool(self._share)
        self.summary += ", mapped to disk" * experience.on_disk
        logging.info("Read %s: %s.", self._name, self.summary)
        if ends.sum() <= experience.n_envs and usable.sum() > _LONG_EPISODE:
            logging.warning("No row ends an episode, so the data is read as a single one.")
        if spec.masked and not dataset.has_masks:
            logging.warning("The dataset has no action masks, so in it every action is legal.")
        return experience

    def held_out_losses(self, seed: int) -> dict[str, float]:
        if not len(self._held):
            return {}
        algorithm, rows = self._algorithm, self._held[:: -(-len(self._held) // _MOST_MEASURED)]
        sums: dict[str, float] = {}
        with generators.seeded(seed):
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                indices = rows[first : first + _ROWS_AT_ONCE]
                batch = self._experience.batch(indices, algorithm.gamma, algorithm.return_steps)
                for tag, losses in algorithm.infer(algorithm.held_out_losses, batch).items():
                    sums[tag] = sums.get(tag, 0) + float(losses.sum(dtype=np.float64))
        return {tag: total / len(rows) for tag, total in sums.items()}
