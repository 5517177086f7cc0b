"""Read access to gin's tables, which it does not publish. Gin is pinned to 0.5 for this."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from gin import config as _gin

BoundReference = _gin.ConfigurableReference
Key = tuple[str, str]  # scope and full selector


def matching(selector: str) -> list[Any]:
    """The configurables that a possibly shortened selector could mean."""
    return _gin._REGISTRY.get_all_matches(selector)


def load_on_demand(load: Callable[[str], object]) -> None:
    """Have gin call `load` with a name that it does not know, before it gives up on it."""
    find = _gin.ParseContext.get_configurable

    def find_or_load(context: Any, selector: str) -> Any:
        if find(context, selector) is None:
            load(selector.rpartition(".")[2])
        return find(context, selector)

    _gin.ParseContext.get_configurable = find_or_load


def names() -> list[str]:
    return [short_name(item) for _, item in _gin._REGISTRY.items() if item.module != "gin"]


def short_name(configurable: Any) -> str:
    return _gin._REGISTRY.minimal_selector(configurable.selector)


def configurable_of(target: Any) -> Any:
    """The registry's entry for a class or function, or None."""
    entries = (item for _, item in _gin._REGISTRY.items())
    return next(
        (item for item in entries if target is item.wrapper or target is item.wrapped), None
    )


def bindings() -> dict[Key, dict[str, Any]]:
    return _gin._CONFIG


def was_called(scope: str, selector: str) -> bool:
    """Whether the configurable was called in this process, under `scope` or a scope inside it."""
    return any(
        name == selector and (not scope or f"{called}/".startswith(f"{scope}/"))
        for called, name in _gin._OPERATIVE_CONFIG
    )


def imported_modules() -> list[str]:
    return sorted({statement.module for statement in _gin._IMPORTS})


def is_constant(name: str) -> bool:
    return bool(_gin._CONSTANTS.matching_selectors(name))


def macro_key(value: Any) -> Key | None:
    """Where the macro that `value` stands for is bound, if it is one."""
    is_macro = isinstance(value, BoundReference) and value.configurable.selector == "gin.macro"
    return value.config_key if is_macro else None


def constructor(target: Any) -> Callable[..., Any]:
    return target.__init__ if inspect.isclass(target) else target


def parameters(configurable: Any) -> dict[str, inspect.Parameter]:
    """The parameters that gin can bind by name."""
    try:
        found = inspect.signature(constructor(configurable.wrapped)).parameters
    except ValueError:  # a built-in
        return {}
    return {
        name: parameter
        for name, parameter in found.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and name not in ("self", *(configurable.denylist or ()))
        and (not configurable.allowlist or name in configurable.allowlist)
    }


def is_ours(configurable: Any) -> bool:
    return configurable.selector.startswith(("trainer.", "gin."))


def is_checked(configurable: Any) -> bool:
    return getattr(constructor(configurable.wrapped), "is_checked", False)


def is_network(configurable: Any) -> bool:
    """Whether it is a torch module, decided without importing torch."""
    bases = getattr(configurable.wrapped, "__mro__", ())
    return any(base.__module__ == "torch.nn.modules.module" for base in bases)


def walk(value: Any) -> Iterator[Any]:
    """Every item of a bound value, however deep."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from walk(item)
    else:
        yield value


def scoped_references() -> dict[int, Any]:
    """The reference that made each scoped wrapper in the bindings, by the wrapper's id."""
    return {
        id(item.scoped_configurable_fn): item
        for item in walk(list(bindings().values()))
        if isinstance(item, BoundReference) and item.scopes
    }
