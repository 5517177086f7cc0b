"""A run's dataset: opening it, and loading it into the algorithm's ring."""

import contextlib
from typing import Any, Self

import numpy as np
from absl import logging

from trainer.algorithms.core.off_policy import OffPolicy
from trainer.envs.differences import FROM_DATA
from trainer.envs.spec import EnvSpec
from trainer.experience.datasets.formats import open_dataset, reading
from trainer.experience.datasets.loading import hold_out, load
from trainer.experience.ring import Experience
from trainer.run.settings import Settings

_HELD_OUT_SHARE = 0.1  # without an environment
_LONG_EPISODE = 1000


class TrainingData:
    """The dataset of `train_rl.dataset`.

    Opening it checks the names and lengths of its arrays, and `load` their values.
    `inherited` describes the policy that the run goes on with, if there is one.
    """

    def __init__(self, settings: Settings, inherited: dict[str, Any] | None) -> None:
        assert settings.dataset is not None
        self._name = settings.dataset
        self._files = contextlib.ExitStack()
        self._floats_are_choices: bool | None = None  # for the data to say
        if inherited:
            self._floats_are_choices = bool(EnvSpec(inherited["spec"]).choices)
        if getattr(settings.algorithm_class, "needs_box_actions", False):
            self._floats_are_choices = False
        self._held_out_share = settings.held_out
        if settings.held_out is None and settings.has_only_data:
            self._held_out_share = _HELD_OUT_SHARE
        # `load` sets these.
        self.held_out = np.zeros(0, np.int64)  # the ring's indices that are not trained on
        self.checksum = ""
        self.summary = ""

    def __enter__(self) -> Self:
        with reading(self._name), contextlib.ExitStack() as files:
            self._dataset = open_dataset(self._name, files)
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def spec(self) -> EnvSpec:
        """The spaces that the data shows, for a run with no environment."""
        with reading(self._name):
            spec = self._dataset.spec(self._floats_are_choices)
        spaces = (" ".join(str(x).split()) for x in (spec.observation_space, spec.action_space))
        logging.info("From the data, observations are %s and actions are %s.", *spaces)
        return EnvSpec(spec.description | {FROM_DATA: True})

    def load(self, algorithm: OffPolicy) -> Experience:
        """Make the algorithm's ring, fill it with the data, and close the files."""
        dataset, spec = self._dataset, algorithm.spec
        experience = algorithm.make_experience(dataset.rows)
        with reading(self._name), self._files:
            self.checksum = load(dataset, spec, experience, algorithm.policy.head.packed.inverse)
            usable = ~experience.flags("skipped")
            ends = (experience.flags("terminated") | experience.flags("truncated")) & usable
            if self._held_out_share:
                self.held_out = hold_out(experience, self._held_out_share)
        transitions, episodes = int(usable.sum()), int(ends.sum())

        self.summary = f"{transitions:,} transitions"
        if algorithm.setup.clock.offline:
            self.summary += f" in {episodes:,} {'episodes' if episodes > 1 else 'episode'}"
        if self._held_out_share:
            self.summary += f", {len(self.held_out):,} transitions held out"
        if experience.on_disk:
            self.summary += ", mapped to disk"
        logging.info("Read %s: %s.", self._name, self.summary)
        if episodes <= experience.n_envs and transitions > _LONG_EPISODE:
            logging.warning("No row ends an episode, so the data is read as a single one.")
        if spec.masked and not (dataset.has_masks or spec.mask_in_observation):
            logging.warning("The dataset has no action masks, so in it every action is legal.")
        return experience
