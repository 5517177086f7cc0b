"""Walk nests of tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any

_NESTS = (dict, tuple, list)


def map_nest(fn: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest with `fn` applied to every leaf."""
    if not isinstance(nest, _NESTS):
        return fn(nest)
    if isinstance(nest, dict):
        return {key: map_nest(fn, item) for key, item in nest.items()}
    if isinstance(nest, tuple):
        items = [map_nest(fn, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    return [map_nest(fn, item) for item in nest]


def leaves(nest: Any) -> list[Any]:
    """The leaves, in the order in which `map_nest` meets them."""
    if isinstance(nest, dict):
        nest = list(nest.values())
    elif not isinstance(nest, tuple | list):
        return [nest]
    found = []
    for item in nest:
        if isinstance(item, _NESTS):
            found += leaves(item)
        else:
            found.append(item)
    return found
