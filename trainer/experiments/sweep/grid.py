"""Read --seeds and --grid, and list their combinations."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainer.config import registry
from trainer.config.statements import Binding, GinReference, Macro, Statements, as_text
from trainer.errors import ConfigError

MAX_RUNS = 10_000
_MAX_LABEL = 120  # characters; a file system allows a name 255 bytes
_OWNED = {"train_rl.seed": "seeds are set apart", "train_rl.output_dir": "each run has its own"}

Axis = Sequence[Binding]  # one setting, bound to each of its values


class Point(NamedTuple):
    """One value from each axis."""

    bindings: tuple[Binding, ...]

    @property
    def text(self) -> str:
        return ", ".join(f"{binding.name} = {as_text(binding.value)}" for binding in self.bindings)

    def label(self, seed: int) -> str:
        """The start of a run's folder name: safe in any file system, but maybe not unique."""
        short = [binding.parameter or binding.selector for binding in self.bindings]
        parts = []
        for name, binding in zip(short, self.bindings, strict=True):
            unique = name if short.count(name) == 1 else binding.name
            parts.append(f"{_safe(unique)}={_safe(as_text(binding.value))[:40]}")
        settings = ",".join(parts)[:_MAX_LABEL]
        return f"{settings},seed={seed}" if settings else f"seed={seed}"


def _safe(text: str) -> str:
    return re.sub(r"(?:[^A-Za-z0-9.+-]|\.{2,})+", "_", text).strip("_") or "_"


def read_seeds(text: str) -> list[int]:
    """The seeds of a text such as '0,1,5-9'."""
    seeds: list[int] = []
    for part in re.split(r"\s*,\s*|\s+", text.strip().strip("[]").strip().removesuffix(",")):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ConfigError(
                f"--seeds takes whole numbers from 0, as in 0,1,2 or 0-9, not '{part or text}'."
            )
        if len(seeds) + len(span) > MAX_RUNS:
            raise ConfigError(f"--seeds: a sweep can have at most {MAX_RUNS:,} runs.")
        seeds += span
    if repeated := _repeated(map(str, seeds)):
        raise ConfigError(f"--seeds holds {repeated} twice.")
    return seeds


def read_axes(texts: Sequence[str]) -> list[Axis]:
    """An axis for each `--grid` flag."""
    axes: list[Axis] = []
    for text in texts:
        statements = Statements()
        statements.add_text(text, "--grid")
        values = statements.bindings[0].value if len(statements.bindings) == 1 else None
        if statements.imports or not isinstance(values, list | tuple) or not values:
            raise ConfigError(
                f"--grid takes one setting and a list of its values, as in "
                f"--grid='PPO.gamma=[0.9,0.99]', not `{text}`."
            )
        binding = statements.bindings[0]
        check_can_vary(binding)
        if repeated := _repeated(map(as_text, values)):
            raise ConfigError(
                f"--grid: {binding.name} has the value {repeated} twice. (Where each value is "
                "itself a list, write [[64, 64], [256, 256]].)"
            )
        axes.append([binding._replace(value=value) for value in values])
    if repeated := _repeated(axis[0].name for axis in axes):
        raise ConfigError(f"--grid: {repeated} is given twice. Put all its values in one list.")
    return axes


def check_can_vary(binding: Binding) -> None:
    """Refuse a setting that the sweep or the study sets for each run itself."""
    if reason := _OWNED.get(binding.name.removeprefix("trainer.")):
        raise ConfigError(f"{binding.where}: {binding.name} cannot vary here, because {reason}.")


def points_of(axes: Sequence[Axis], n_seeds: int) -> list[Point]:
    """Every combination of the axes' values. The last axis changes fastest."""
    count = math.prod(map(len, axes)) * n_seeds
    if count > MAX_RUNS:
        raise ConfigError(
            f"This sweep has {count:,} runs, and the most is {MAX_RUNS:,}. Split it, or search "
            "with `tune`."
        )
    return [Point(bindings) for bindings in itertools.product(*axes)]


def with_references_of(axes: Sequence[Axis], statements: Statements) -> Statements:
    """The statements, followed by every value of the axes that holds a reference or a macro.

    A scope or a macro that only some values use is then no mistake beside the others.
    """
    referring = [
        binding
        for axis in axes
        for binding in axis
        if any(isinstance(item, GinReference | Macro) for item in registry.walk(binding.value))
    ]
    return statements.followed_by(*referring)


def _repeated(items: Iterable[str]) -> str | None:
    seen: set[str] = set()
    for item in items:
        if item in seen:
            return item
        seen.add(item)
    return None
