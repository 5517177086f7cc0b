"""What every format of dataset gives."""

import abc
from collections.abc import Iterator

from trainer.envs.spec import EnvSpec
from trainer.experience.ring import Transitions


class BadDataError(Exception):
    """Says what is wrong, and in which array and row. Whoever catches it names the dataset."""


class Dataset(abc.ABC):
    rows: int
    has_masks: bool

    @abc.abstractmethod
    def spec(self) -> EnvSpec:
        """The spaces, for a run that has no environment to take them from."""

    @abc.abstractmethod
    def transitions(self, spec: EnvSpec) -> Iterator[Transitions]:
        """All rows in order, a piece at a time, checked against `spec` and with packed actions."""
