"""What every format of dataset gives."""

import abc
from collections.abc import Iterator

from trainer.envs.spec import EnvSpec
from trainer.experience.batches import Transitions


class BadDataError(Exception):
    """A fault in a dataset, with its array and row. Whoever catches it names the dataset."""


class Dataset(abc.ABC):
    """Recorded transitions, in whatever format."""

    rows: int
    has_masks: bool

    @abc.abstractmethod
    def spec(self, floats_are_choices: bool | None = None) -> EnvSpec:
        """The spaces, for a run that has no environment to take them from.

        Where a format states none, actions that are floats but whole numbers can be choices or
        amounts. Unless `floats_are_choices` says which, their values decide.
        """

    @abc.abstractmethod
    def transitions(self, spec: EnvSpec) -> Iterator[Transitions]:
        """All rows in order, a piece at a time, checked against `spec` and with packed actions."""
