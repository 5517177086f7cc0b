"""Walk nests of tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any


def map_nest(fn: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest with `fn` applied to every leaf."""
    if isinstance(nest, dict):
        return {key: map_nest(fn, item) for key, item in nest.items()}
    if isinstance(nest, tuple):
        items = [map_nest(fn, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    if isinstance(nest, list):
        return [map_nest(fn, item) for item in nest]
    return fn(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    map_nest(found.append, nest)
    return found
