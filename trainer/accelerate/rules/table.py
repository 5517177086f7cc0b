"""What a rule is: a function of the call's site and its aten arguments, tensors as `Value`s."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainer.accelerate.graph import Graph, Shape, Value


class Site(NamedTuple):
    graph: Graph
    shape: Shape  # of the call's first result
    dtype: np.dtype
    operator: str  # its name, for errors
    # Given if the call is in place, and the base of its first argument holds that one's storage.
    replace_storage: Callable[[Value], None] | None
    noise: Callable[..., Value]  # noise(fill, like=None): an input drawn by fill(tensor)
    assign: Callable[[int, Value], None]  # overwrites the argument at a position

    def typed(self, operand: Any) -> Value:
        """A number or value in the result's type, as torch's promotion has it."""
        return self.graph.value(operand, self.dtype)


NO_REDUCTION, MEAN = 0, 1  # aten's codes for a loss's reduction; 2 is the sum
RULES: dict[str, Callable[..., Any]] = {}
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(fn: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register
