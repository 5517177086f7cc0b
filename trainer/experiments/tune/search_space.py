"""What `tune` searches: its settings, as gin gives them, and the space that they describe."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from trainer.config.setting_types import Count, Range, checked
from trainer.config.statements import Binding, Statements, as_text
from trainer.errors import ConfigError
from trainer.experiments.sweep import grid

_KINDS = ("uniform", "log", "int", "log_int")
_FORMS = (
    f"a list of choices, or a range such as ('log', 1e-5, 1e-2); the kinds are {', '.join(_KINDS)}"
)


@dataclasses.dataclass
class TuneSettings:
    """The `tune.…` settings of a gin file."""

    space: dict | None = None
    prune: bool = True
    startup_trials: Count = 5
    finalists: Annotated[int, Range(1, 100)] = 3
    final_seeds: Annotated[int, Range(1, 100)] = 3


class Dimension(NamedTuple):
    """A setting, and the values that it may take."""

    setting: Binding
    kind: str  # one of _KINDS, or 'choice'
    values: Sequence[Any]  # the choices, or the two ends

    @property
    def text(self) -> str:
        return as_text(list(self.values) if self.kind == "choice" else (self.kind, *self.values))

    def bound_to(self, drawn: Any) -> Binding:
        """The binding of a drawn value. A choice is drawn as its text, which a study can store."""
        if self.kind == "choice":
            drawn = next(value for value in self.values if as_text(value) == drawn)
        return self.setting._replace(value=drawn)

    def samples(self) -> list[Binding]:
        """A binding for every choice, or for both ends."""
        return [self.setting._replace(value=value) for value in self.values]


def read_settings(bindings: Sequence[Binding]) -> TuneSettings:
    """The settings that `tune.…` bindings give. They are checked one by one, to name the line."""
    make = checked(TuneSettings, "tune")
    given = {}
    for binding in bindings:
        given[binding.parameter] = binding.value
        try:
            make(**given)
            if binding.parameter == "space" and binding.value is not None:
                read_space(binding.value, binding.where)
        except ConfigError as error:
            place = f"{binding.where}: "
            raise ConfigError(place + error.message.removeprefix(place)) from None
    return make(**given)


def read_space(space: dict[Any, Any], where: str) -> list[Dimension]:
    """The dimensions of a `tune.space`, which was bound at `where`."""
    if not space:
        raise ConfigError("tune.space is empty. Leave it out to search the default space.")
    return [_dimension(_setting(name, where), values) for name, values in space.items()]


def space_text(space: Sequence[Dimension]) -> str:
    """The space as a gin binding, for users to copy."""
    lines = (f"    {dimension.setting.name!r}: {dimension.text},\n" for dimension in space)
    return "tune.space = {\n" + "".join(lines) + "}"


def _setting(name: Any, where: str) -> Binding:
    statements = Statements()
    try:
        statements.add_text(f"{name} = None", where)
    except ConfigError:
        statements.bindings.clear()
    if [binding.name for binding in statements.bindings] != [name]:
        raise ConfigError(f"tune.space: {as_text(name)} is not a setting such as 'PPO.gamma'.")
    grid.check_can_vary(statements.bindings[0])
    return statements.bindings[0]


def _dimension(setting: Binding, values: Any) -> Dimension:
    def refuse(need: str) -> ConfigError:
        return ConfigError(f"tune.space: {setting.name} needs {need}, not {as_text(values)}.")

    if not isinstance(values, list | tuple) or not values:
        raise refuse(_FORMS)
    is_range = len(values) == 3 and values[0] in _KINDS and type(values[1]) in (int, float)
    if isinstance(values, list) and not is_range:
        if len(set(map(as_text, values))) < len(values):
            raise refuse("choices that differ")
        return Dimension(setting, "choice", values)
    if not is_range or type(values[2]) not in (int, float):
        raise refuse(_FORMS)
    kind, low, high = values
    if not -math.inf < low < high < math.inf:
        raise refuse("finite ends, the lower one first")
    if "log" in kind and low <= 0:
        raise refuse("ends above 0 for a logarithmic range")
    if "int" in kind and (low % 1 or high % 1):
        raise refuse("whole numbers as ends")
    number = int if "int" in kind else float
    return Dimension(setting, kind, (number(low), number(high)))
