"""Hand statements to gin, refusing what gin would accept and ignore."""

import inspect
from collections.abc import Collection
from typing import Any

import gin
from gin.config import ParserDelegate

from trainer.config import registry
from trainer.config.imports import import_module
from trainer.config.setting_types import convert
from trainer.config.statements import Binding, GinReference, Import, Macro, Statements
from trainer.errors import ConfigError, nearest, suggestion


class AppliedConfig:
    """Checks and applies statements, and remembers where each came from."""

    def __init__(self, statements: Statements) -> None:
        self._bindings = statements.bindings
        self.unwritten = statements.unwritten
        self._macros = {_macro_name(b): b for b in self._bindings if not b.parameter}
        items = list(registry.walk([binding.value for binding in self._bindings]))
        self._used_macros = {item.name for item in items if isinstance(item, Macro)}
        self._referenced = [item.name for item in items if isinstance(item, GinReference)]
        self._scopes = {scope for name in self._referenced for scope in name.split("/")[:-1]}
        # For each scope, selector and parameter, the last statement that binds it.
        self._winners: dict[tuple[str, str, str], Binding] = {}
        with statements.hinting():
            for statement in statements.imports:
                self._import(statement)
            for binding in self._bindings:
                self._bind(binding)
            for binding in self._winners.values():
                self._check_value(binding)

    def locate(self, error: ConfigError) -> str:
        """The error's message, after the file and line of its setting where that is known."""
        for (_, selector, parameter), binding in reversed(self._winners.items()):
            if f"{selector}.{parameter}".endswith(f".{error.setting}"):
                return f"{binding.where}: {error.message}"
        return error.message

    def without_effect(self, called_elsewhere: Collection[tuple[str, str]]) -> list[str]:
        """Bindings that nothing has read, here or under these scopes and selectors elsewhere.

        The user's own functions may yet be called by workers.
        """
        unused = [
            f"{name} ({binding.where})"
            for name, binding in self._macros.items()
            if name not in self._used_macros
        ]
        for (scope, selector, parameter), binding in self._winners.items():
            target = registry.matching(selector)[0]
            if (scope, selector) in [("", "trainer.train_rl"), *called_elsewhere]:
                continue
            called_here = registry.is_ours(target) or registry.is_network(target)
            unnamed_scope = not self._scopes.issuperset(filter(None, scope.split("/")))
            if (called_here or unnamed_scope) and not registry.was_called(scope, selector):
                unused.append(f"{scope}/{binding.selector}.{parameter}".lstrip("/"))
        return unused

    def _import(self, statement: Import) -> None:
        if statement.module.startswith("__gin__"):
            raise ConfigError(
                f"{statement.where}: dynamic registration is not supported. "
                "Mark your classes with @gin.configurable and import their module."
            )
        try:
            import_module(statement.module)
        except ConfigError as error:
            raise ConfigError(f"{statement.where}: {error.message}") from None
        gin.parse_config(f"import {statement.module}")

    def _bind(self, binding: Binding) -> None:
        value = self._resolve(binding.value, binding.where)
        if not binding.parameter:
            self._check_macro(binding)
            gin.bind_parameter((_macro_name(binding), "gin.macro", "value"), value)
            return
        target = _configurable(binding.selector, binding.where)
        _check_parameter(target, binding)
        for scope in filter(None, binding.scope.split("/")):
            # The user's code may open scopes of its own, so there only near misses are refused.
            strict = registry.is_ours(target) or nearest(scope, self._scopes, cutoff=0.75)
            if scope not in self._scopes and strict:
                hint = suggestion(scope, self._scopes) or f" Write @{scope}/{binding.selector}."
                raise ConfigError(f"{binding.where}: no reference uses the scope '{scope}'.{hint}")
        key = (binding.scope, target.selector, binding.parameter)
        try:
            gin.bind_parameter(key, value)
        except ValueError as error:
            raise ConfigError(f"{binding.where}: {error}") from None
        self._winners.pop(key, None)
        self._winners[key] = binding

    def _resolve(self, value: Any, where: str) -> Any:
        """`value` with gin's own reference objects in place of ours."""
        if isinstance(value, GinReference):
            _configurable(value.name.split("/")[-1], where)
            return ParserDelegate().configurable_reference(value.name, value.called)
        if isinstance(value, Macro):
            if value.name not in self._macros and not registry.is_constant(value.name):
                hint = suggestion(value.name, self._macros) or f" Add a line: {value.name} = ..."
                raise ConfigError(f"{where}: the macro %{value.name} is not defined.{hint}")
            return ParserDelegate().macro(value.name)
        if isinstance(value, dict):
            return {self._resolve(k, where): self._resolve(v, where) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._resolve(item, where) for item in value)
        return value

    def _check_macro(self, binding: Binding) -> None:
        """Refuse a macro that is defined by itself, or that looks like a mistyped binding."""
        name = _macro_name(binding)
        self._expand(Macro(name), ())
        if name in self._used_macros:
            return
        selectors = [other.selector for other in self._bindings] + self._referenced
        settings = [
            f"{registry.short_name(target)}.{name}"
            for selector in selectors
            for target in registry.matching(selector.split("/")[-1])
            if name in registry.parameters(target)
        ]
        meant = settings[-1] if settings else nearest(name, self._used_macros, cutoff=0.75)
        if meant:
            raise ConfigError(
                f"{binding.where}: `{name} = ...` defines a macro that nothing uses. "
                f"Did you mean '{meant}'?"
            )

    def _expand(self, value: Any, path: tuple[str, ...]) -> Any:
        """`value` with macros replaced by what they stand for."""
        if isinstance(value, Macro) and value.name in self._macros:
            macro = self._macros[value.name]
            if value.name in path:
                raise ConfigError(f"{macro.where}: the macro %{value.name} is defined by itself.")
            return self._expand(macro.value, (*path, value.name))
        if isinstance(value, dict):
            return {key: self._expand(item, path) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._expand(item, path) for item in value)
        return value

    def _check_value(self, binding: Binding) -> None:
        """Check a literal against its setting's type. A reference is checked when it is passed."""
        target = _configurable(binding.selector, binding.where)
        value = self._expand(binding.value, ())
        references = [
            item for item in registry.walk(value) if isinstance(item, GinReference | Macro)
        ]
        for reference in references:
            if isinstance(reference, GinReference) and reference.called:
                _check_required(reference, binding.where)
        parameter = registry.parameters(target).get(binding.parameter)
        if registry.is_checked(target) and parameter and not references:
            try:
                convert(value, parameter.annotation, f"{binding.selector}.{binding.parameter}")
            except ConfigError as error:
                raise ConfigError(f"{binding.where}: {error.message}") from None


def _macro_name(binding: Binding) -> str:
    return f"{binding.scope}/{binding.selector}".lstrip("/")


def _configurable(selector: str, where: str) -> registry.Configurable:
    matches = registry.matching(selector)
    if len(matches) > 1:
        full = " or ".join(match.selector for match in matches)
        raise ConfigError(f"{where}: '{selector}' is ambiguous. Write {full}.")
    if not matches:
        raise ConfigError(
            f"{where}: nothing is called '{selector}'.{suggestion(selector, registry.names())} "
            "(A class of your own needs @gin.configurable, and an `import` line in the gin file.)"
        )
    return matches[0]


def _check_parameter(target: registry.Configurable, binding: Binding) -> None:
    """Refuse a binding of a parameter that the target does not have."""
    known = set(registry.parameters(target))
    signature = inspect.signature(registry.constructor(target.wrapped)) if known else None
    if not signature or any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
        # It may take any name, so only what looks like a slip is refused.
        for base in getattr(target.wrapped, "__mro__", ()):
            if inspect.isfunction(base.__init__):
                known.update(inspect.signature(base.__init__).parameters)
        if not nearest(binding.parameter, known, cutoff=0.8):
            return
    if binding.parameter not in known:
        raise ConfigError(
            f"{binding.where}: {binding.selector} has no '{binding.parameter}'."
            + suggestion(binding.parameter, known)
        )


def _check_required(reference: GinReference, where: str) -> None:
    """Refuse `@name()` where the call would lack an argument."""
    *scopes, selector = reference.name.split("/")
    target = _configurable(selector, where)
    if registry.is_ours(target) and target.denylist:  # the trainer supplies those arguments
        raise ConfigError(
            f"{where}: write @{reference.name} without brackets. The trainer calls it."
        )
    if scopes or registry.is_ours(target):
        in_reach = {"/".join(scopes[:depth]) for depth in range(len(scopes) + 1)}
    else:  # The user's code may call it under any scope.
        in_reach = {scope for scope, _ in registry.bindings()}
    bound = {
        name for scope in in_reach for name in registry.bindings().get((scope, target.selector), {})
    }
    for name, parameter in registry.parameters(target).items():
        if parameter.default in (parameter.empty, gin.REQUIRED) and name not in bound:
            raise ConfigError(
                f"{where}: @{reference.name}() needs a line {reference.name}.{name} = ..."
            )
