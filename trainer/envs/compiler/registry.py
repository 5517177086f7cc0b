"""The table of what is compiled in place of a function of Python's, NumPy's or Gymnasium's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """How a call is compiled."""

    function: Callable[..., Any]
    is_primitive: bool  # it writes code, as `function(context, *values)`. Otherwise it is inlined.
    splits: bool  # whether it is used once for each option of its arguments, and so sees no union
    target: Any

    def accepts(self, count: int, keywords: tuple[str, ...]) -> bool:
        return _accepts(self.function, count + self.is_primitive, keywords)

    @property
    def parameters(self) -> str:
        names = list(inspect.signature(self.function).parameters)
        return ", ".join(names[self.is_primitive :]) or "none"


@functools.cache
def _accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


_rules: dict[int, Rule] = {}


def rule_for(function: Any) -> Rule | None:
    return _rules.get(id(function))


def replaces(*targets: Any, splits: bool = True) -> Callable[[Any], Any]:
    """Inline this function for calls of the targets, and of itself."""
    return _registering(targets, False, splits)


def primitive(*targets: Any, splits: bool = True) -> Callable[[Any], Any]:
    """Have this function write the code for calls of the targets, and of itself."""
    return _registering(targets, True, splits)


def _registering(targets: tuple[Any, ...], is_primitive: bool, splits: bool) -> Callable[..., Any]:
    def register(function: Any) -> Any:
        for target in (function, *targets):
            _rules[id(target)] = Rule(function, is_primitive, splits, target)
        return function

    return register
