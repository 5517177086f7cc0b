"""How a run's networks treat its spaces. The weights mean nothing under other conventions."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

# The centre and the unit of each Box entry of an action. It is empty if none is rescaled.
ActionUnits = list[list[float]]


class Conventions(NamedTuple):
    """The choices that a run keeps for life. The defaults are those of a new run.

    Attributes:
        convolves_planes: Whether our encoders convolve planes that are no image, such as a board's.
        action_units: The units of a Gaussian's actions, or None if they are yet to be chosen.
    """

    convolves_planes: bool = True
    action_units: ActionUnits | None = None

    @classmethod
    def of_saved(cls, description: Mapping[str, Any]) -> Self:
        """Those of a saved policy. One of the first release names none, and had neither."""
        arguments = description["arguments"]
        return cls(arguments.get("convolves_planes", False), arguments.get("action_units", []))
