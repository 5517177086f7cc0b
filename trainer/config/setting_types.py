"""Types for settings. One annotation documents a setting, checks it and converts it."""

import collections.abc
import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from trainer.config import imports
from trainer.errors import ConfigError, suggestion


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a number may have, for use inside `Annotated`."""

    low: float
    high: float = math.inf
    above: bool = False  # `low` itself is excluded

    def __contains__(self, value: float) -> bool:
        return (value > self.low if self.above else value >= self.low) and value <= self.high

    def __str__(self) -> str:
        low = f"above {self.low}" if self.above else f"at least {self.low}"
        return low if self.high == math.inf else f"{low} and at most {self.high}"


SCHEDULABLE = "may be a schedule"
FIXED = "cannot change when a run resumes"

Count = Annotated[int, Range(1)]
CountOrZero = Annotated[int, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Positive = Annotated[float, Range(0, above=True)]
NonNegative = Annotated[float, Range(0)]
# Given as a number or a schedule; inside an algorithm, a number or a tensor with no axes.
Scheduled = Annotated[Any, Range(0), SCHEDULABLE]

Reference = Callable[..., Any]  # from gin, @Name or 'module:Name'

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOUNS = {
    bool: "True or False, without quotes",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    os.PathLike: "a path",
    dict: "a dict such as {'name': 1}",
    collections.abc.Sequence: "a list",
    collections.abc.Callable: "a class or function, as @Name or 'module:Name'",
    type(None): "None",
}


def checked(fn: _Function, owner: str | None = None) -> _Function:
    """Make `fn` check and convert its arguments by their annotations."""
    signature = _with_types(fn)
    owner = owner or fn.__qualname__.removesuffix(".__init__")

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() - signature.parameters.keys():
            raise ConfigError(f"{owner} has no '{name}'.{suggestion(name, signature.parameters)}")
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            bound.arguments[name] = convert(value, annotation, f"{owner}.{name}")
        if "self" in bound.arguments:  # so that config.gin can say how the object was made
            given = {name: value for name, value in bound.arguments.items() if name != "self"}
            vars(args[0])["given_settings"] = given
        return fn(*bound.args, **bound.kwargs)

    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    wrapper.is_checked = True  # type: ignore[attr-defined]
    return typing.cast(_Function, wrapper)


def _with_types(fn: Callable[..., Any]) -> inspect.Signature:
    """The signature of `fn`, with annotations that are text evaluated.

    Under `from __future__ import annotations` all are text, which would check nothing. Each is
    evaluated alone, so that one which fails leaves the others in force.
    """
    signature = inspect.signature(fn)
    names = vars(sys.modules.get(fn.__module__, typing))

    def typed(parameter: inspect.Parameter) -> inspect.Parameter:
        if isinstance(parameter.annotation, str):
            with contextlib.suppress(Exception):  # a name that only a type checker imports
                return parameter.replace(annotation=eval(parameter.annotation, names))
        return parameter

    return signature.replace(parameters=list(map(typed, signature.parameters.values())))


def has_mark(annotation: Any, mark: str) -> bool:
    """Whether an annotation holds `FIXED` or `SCHEDULABLE`, at any depth."""
    return any(part == mark or has_mark(part, mark) for part in typing.get_args(annotation))


def convert(value: Any, annotation: Any, setting: str) -> Any:
    """`value` as the annotated type (1e6 is a fine count), or a ConfigError."""
    try:
        return _convert(value, annotation, setting)
    except _MismatchError:
        found = getattr(value, "__name__", repr(value))
        message = f"{setting} must be {_describe(annotation)}, not {found}."
        if isinstance(value, str):
            message += suggestion(value, _words(annotation))
        elif _makes_objects(value):
            message += f" To pass what it makes, write @{value.__name__}()."
        raise ConfigError(message, setting) from None


def _is_schedule(value: Any) -> bool:
    try:
        inspect.signature(value).bind(0, 1)
    except (TypeError, ValueError):
        return False
    return not _makes_objects(value)


def _makes_objects(value: Any) -> bool:
    """Whether it is a class, or one of our functions such as `linear`, and so needs a call."""
    return inspect.isclass(value) or hasattr(value, "is_checked")


class _MismatchError(Exception):
    """A value does not fit an annotation. `convert` says how."""


def _convert(value: Any, annotation: Any, setting: str) -> Any:
    origin, parts = _taken_apart(annotation)
    if origin is Annotated:
        return _convert_annotated(value, parts, setting)
    if origin in (typing.Union, types.UnionType):
        for option in parts:
            with contextlib.suppress(_MismatchError):
                return _convert(value, option, setting)
        raise _MismatchError
    if origin in (int, float):
        _require(isinstance(value, numbers.Real) and not isinstance(value, bool))
        _require(not math.isnan(value))
        _require(origin is float or value % 1 == 0)
        return origin(value)
    if origin is collections.abc.Sequence:
        _require(isinstance(value, list | tuple))
        return tuple(_convert(item, parts[0], setting) for item in value)
    if origin is collections.abc.Callable:
        if isinstance(value, str):
            value = imports.load(value, setting)
        _require(callable(value))
    elif origin is Literal:
        _require(value in parts)
    elif origin in _NOUNS:
        _require(isinstance(value, origin))
    return value


def _convert_annotated(value: Any, parts: tuple[Any, ...], setting: str) -> Any:
    """Convert to `Annotated[*parts]`: a type, and then ranges and marks."""
    is_schedulable = SCHEDULABLE in parts
    if is_schedulable and _is_schedule(value):
        return value
    value = _convert(value, float if is_schedulable else parts[0], setting)
    _require(all(value in part for part in parts if isinstance(part, Range)))
    return value


def _require(fits: bool) -> None:
    if not fits:
        raise _MismatchError


def _taken_apart(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """An annotation's outer type and its arguments: `list[int]` gives `list` and `(int,)`."""
    return typing.get_origin(annotation) or annotation, typing.get_args(annotation)


def _describe(annotation: Any) -> str:
    """What an annotation allows, in words for an error."""
    origin, parts = _taken_apart(annotation)
    if origin is Annotated:
        noun = _describe(float if SCHEDULABLE in parts else parts[0])
        noun += "".join(f" ({part})" for part in parts if isinstance(part, Range))
        if SCHEDULABLE in parts:
            noun += " or a schedule: @linear(), or a function of (step, total_steps)"
        return noun
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, parts))
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin is collections.abc.Sequence and parts[0] is not Any:
        return f"a list whose items are each {_describe(parts[0])}"
    return _NOUNS.get(origin, "a value")


def _words(annotation: Any) -> list[str]:
    """The texts that an annotation's `Literal`s allow."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return list(parts)
    return [word for part in parts for word in _words(part)]
