"""Write down every setting in effect, as gin text that repeats the run."""

import functools
import inspect
import math
import numbers
import os
import re
from typing import Any

from trainer.config import imports, registry
from trainer.config.schedules import Ramp
from trainer.config.setting_types import FIXED, convert, has_mark
from trainer.config.statements import FROM_PYTHON, sequence_text

_UNWRITABLE = "<"  # starts the text of an object that gin cannot express


class EffectiveConfig:
    """Every setting in effect, as gin text.

    Gin's own operative config leaves out what callers pass, and what only workers read.
    """

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}  # 'PPO.gamma' -> '0.99'
        self.fixed: set[str] = set()  # those marked FIXED, and all that they refer to
        self.modules = set(registry.imported_modules())  # that define the references
        self._added: set[registry.Key] = set()
        self._scoped = registry.scoped_references()
        self._inside_fixed = False

    def add_call(self, target: Any, arguments: dict[str, Any]) -> None:
        """Record the arguments that a configurable got, and whatever they refer to."""
        configurable = registry.configurable_of(target)
        assert configurable is not None
        self._added.add(("", configurable.selector))
        bound = registry.bindings().get(("", configurable.selector), {})
        for name, value in arguments.items():
            # An object cannot be turned back into the call that made it, but its binding can.
            made = any(getattr(item, "evaluate", False) for item in registry.walk(bound.get(name)))
            self._set([], configurable, name, bound[name] if made else value)

    def add_fixed(self, configurable: registry.Configurable) -> None:
        """Record a configurable, with all its settings counted as fixed."""
        self._inside_fixed = True
        self._add([], configurable)
        self._inside_fixed = False

    def add_user_bindings(self) -> None:
        """Record every binding of the user's own configurables, which anything may call."""
        for scope, selector in list(registry.bindings()):
            configurable = registry.matching(selector)[0]
            unused = registry.is_network(configurable) and not registry.was_called(scope, selector)
            if not registry.is_ours(configurable) and not unused:
                self._add(scope.split("/") if scope else [], configurable, defaults=False)

    def text(self) -> str:
        """The gin file: imports, `train_rl`, and then a paragraph for each other owner."""
        lines = [f"import {module}" for module in sorted(self.modules)]
        last_owner = None
        for key in sorted(self.settings, key=lambda key: (not key.startswith("train_rl."), key)):
            value = self.settings[key]
            owner = key.rpartition(".")[0]
            if owner != last_owner:
                lines.append("")
                last_owner = owner
            comment = FROM_PYTHON if _holds_unwritable(value) else ""
            lines.append(f"{comment}{key} = {value}")
        return "\n".join(lines).lstrip() + "\n"

    def _name(self, configurable: registry.Configurable) -> str:
        module = configurable.wrapped.__module__
        if not registry.is_ours(configurable) and module != "__main__":
            self.modules.add(module)
        return registry.short_name(configurable)

    def _add(
        self,
        scopes: list[str],
        configurable: registry.Configurable,
        defaults: bool = True,
        **given: Any,
    ) -> None:
        key = ("/".join(scopes), configurable.selector)
        if key in self._added:
            return
        self._added.add(key)
        values = _writable_defaults(configurable) if defaults else {}
        for depth in range(len(scopes) + 1):
            values |= registry.bindings().get(("/".join(scopes[:depth]), configurable.selector), {})
        for name, value in (values | given).items():
            self._set(scopes, configurable, name, value)

    def _set(
        self, scopes: list[str], configurable: registry.Configurable, name: str, value: Any
    ) -> None:
        setting = f"{'/'.join([*scopes, self._name(configurable)])}.{name}"
        annotation = getattr(registry.parameters(configurable).get(name), "annotation", None)
        while key := registry.macro_key(value):
            value = registry.bindings()[key]["value"]
        if registry.is_checked(configurable):  # One spelling for each value: 1e3 is 1000.
            value = convert(value, annotation, setting) if _is_literal(value) else value
            value = list(value) if isinstance(value, tuple) else value
        outer = self._inside_fixed
        self._inside_fixed = outer or has_mark(annotation, FIXED)
        self.settings[setting] = self._format(value, name)
        if self._inside_fixed:
            self.fixed.add(setting)
        self._inside_fixed = outer

    def _format(self, value: Any, parameter: str) -> str:
        """A value as gin text. Whatever it refers to is recorded too."""
        value = self._scoped.get(id(value), value)
        if key := registry.macro_key(value):
            return self._format(registry.bindings()[key]["value"], parameter)
        if isinstance(value, registry.BoundReference):
            if value.configurable.selector == "gin.constant":
                return repr(value)
            text = self._reference(value.scopes, value.configurable)
            return f"{text}()" if value.evaluate else text
        if isinstance(value, dict):
            pairs = [
                f"{self._format(name, parameter)}: {self._format(item, parameter)}"
                for name, item in value.items()
            ]
            return "{" + ", ".join(sorted(pairs)) + "}"
        if isinstance(value, list | tuple):
            return sequence_text(value, [self._format(item, parameter) for item in value])
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
            return "<nan>" if math.isnan(number) else repr(number).replace("inf", "1e999")
        if _is_literal(value):
            return repr(value)
        return self._format_object(value, parameter)

    def _format_object(self, value: Any, parameter: str) -> str:
        """An object that was passed from Python, as the reference that would make it."""
        if isinstance(value, Ramp):
            given = {"start": value.start, "end": value.end, "steps": value.steps}
            shape = registry.matching(f"trainer.{value.shape}")[0]
            return self._reference([parameter], shape, **given) + "()"
        made_by = registry.configurable_of(type(value))
        if made_by and (registry.is_ours(made_by) or hasattr(value, "given_settings")):
            return self._reference([], made_by, **getattr(value, "given_settings", {})) + "()"
        target = value
        given = {}
        if isinstance(value, functools.partial) and not value.args:
            target = value.func
            given = value.keywords
        if configurable := registry.configurable_of(target):
            return self._reference([], configurable, **given)
        if inspect.isclass(value) and value.__module__ != "__main__":
            return repr(f"{value.__module__}:{value.__qualname__}")
        if name := imports.name_that_loaded(value):
            return repr(name)
        return f"{_UNWRITABLE}{getattr(target, '__qualname__', type(target).__qualname__)}>"

    def _reference(
        self, scopes: list[str], configurable: registry.Configurable, /, **given: Any
    ) -> str:
        self._add(scopes, configurable, **given)
        return "@" + "/".join([*scopes, self._name(configurable)])


def _writable_defaults(configurable: registry.Configurable) -> dict[str, Any]:
    """Its parameters' defaults. Of the user's only the literals, as another may be a sentinel."""
    return {
        name: parameter.default
        for name, parameter in registry.parameters(configurable).items()
        if parameter.default is not parameter.empty
        and (registry.is_ours(configurable) or _is_literal(parameter.default))
    }


def _is_literal(value: Any) -> bool:
    return all(
        type(item) in (bool, int, float, str, bytes, type(None)) for item in registry.walk(value)
    )


def _holds_unwritable(text: str) -> bool:
    return _UNWRITABLE in re.sub(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""", "", text)
