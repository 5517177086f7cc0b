"""Access to gin's tables, which it does not publish. Gin is pinned to 0.5 for this."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from gin import config as _gin

BoundReference = _gin.ConfigurableReference
Key = tuple[str, str]  # scope and full selector


class Configurable(Protocol):
    """Gin's entry for a registered class or function."""

    wrapped: Any  # as it was written
    wrapper: Any  # which supplies the bound arguments
    module: str | None
    selector: str  # its full name, such as 'trainer.PPO'
    allowlist: Sequence[str] | None
    denylist: Sequence[str] | None


def matching(selector: str) -> list[Configurable]:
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
    """The short name of every configurable but gin's own."""
    return [short_name(item) for _, item in _gin._REGISTRY.items() if item.module != "gin"]


def short_name(configurable: Configurable) -> str:
    """The shortest selector that means only this configurable."""
    return _gin._REGISTRY.minimal_selector(configurable.selector)


def configurable_of(target: Any) -> Configurable | None:
    """The registry's entry for a class or function, or None."""
    for _, entry in _gin._REGISTRY.items():
        if target is entry.wrapper or target is entry.wrapped:
            return entry
    return None


def bindings() -> dict[Key, dict[str, Any]]:
    """Gin's live table of bound values, by scope and selector and then by parameter."""
    return _gin._CONFIG


class Bookmark:
    """Gin's bindings and `import` statements as they are now, in case someone clears them."""

    def __init__(self) -> None:
        self._bindings = dict(_gin._CONFIG)
        self._imports = set(_gin._IMPORTS)

    def restore_missing(self) -> None:
        """Put back what has been removed. Whatever has been bound since stays."""
        for key, values in self._bindings.items():
            if _gin._CONFIG.get(key) is not values:
                _gin._CONFIG[key] = values | _gin._CONFIG.get(key, {})
        _gin._IMPORTS.update(self._imports)


def was_called(scope: str, selector: str) -> bool:
    """Whether the configurable was called in this process, under `scope` or a scope inside it."""
    return any(
        name == selector and (not scope or f"{called}/".startswith(f"{scope}/"))
        for called, name in _gin._OPERATIVE_CONFIG
    )


def imported_modules() -> list[str]:
    """The modules that `import` statements in gin have named."""
    return sorted({statement.module for statement in _gin._IMPORTS})


def is_constant(name: str) -> bool:
    """Whether `%name` is a `gin.constant`, and so needs no macro."""
    return bool(_gin._CONSTANTS.matching_selectors(name))


def macro_key(value: Any) -> Key | None:
    """Where the macro that `value` stands for is bound, if it is one."""
    is_macro = isinstance(value, BoundReference) and value.configurable.selector == "gin.macro"
    return value.config_key if is_macro else None


def constructor(target: Any) -> Callable[..., Any]:
    """The function that takes a class's or a function's arguments."""
    return target.__init__ if inspect.isclass(target) else target


def parameters(configurable: Configurable) -> dict[str, inspect.Parameter]:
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


def is_ours(configurable: Configurable) -> bool:
    """Whether the trainer or gin defines it, and not the user."""
    return configurable.selector.startswith(("trainer.", "gin."))


def is_checked(configurable: Configurable) -> bool:
    """Whether its arguments pass through `setting_types.checked`."""
    return getattr(constructor(configurable.wrapped), "is_checked", False)


def is_network(configurable: Configurable) -> bool:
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
