"""Calls: computed at once if all is constant, compiled by a rule, or else inlined."""

import ast
import dataclasses
import enum
import functools
import operator
import types
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.envs.compiler.constants import MISSING, class_attribute, is_atom, root_of
from trainer.envs.compiler.facts import MAX_GROUP, check_plain_class
from trainer.envs.compiler.library import basics, making
from trainer.envs.compiler.obstacles import Obstacle, Reported, module_of, name_of, unsupported
from trainer.envs.compiler.registry import Rule, rule_for
from trainer.envs.compiler.source import assigned_names, definition_of, is_foreign, is_ours
from trainer.envs.compiler.translator import arrays, attributes, containers, statements
from trainer.envs.compiler.translator.context import Closure, Context, Frame
from trainer.envs.compiler.types import (
    NONE,
    POISON,
    TEXT,
    Group,
    Known,
    Number,
    Type,
    Union,
    Value,
    class_of,
    group,
    is_constant,
    known,
    members,
    options_of,
    python_value,
)

Keywords = dict[str, Value]

_PURE_BUILTINS = {
    *(abs, all, any, bin, bool, chr, divmod, float, format, int, len, max, min, ord, pow, range),
    *(repr, round, slice, sorted, str, sum, tuple, issubclass, frozenset),
}
_PURE_OWNERS = (str, bytes, int, float, tuple, frozenset, np.generic, np.dtype, np.ndarray)
_IMPURE_NUMPY = tuple("save load set from gen memmap dump tofile resize err empty".split())
_LOGGERS = ("logging", "absl.logging", "warnings", "gymnasium.logger", "loguru")
_MAX_DEPTH = 60
_MAX_TABLE = 256  # a new array with more constant elements is computed, and not copied


def text_obstacle() -> Obstacle:
    return Obstacle(
        "text that is put together while running is examined here",
        "Use a number, a tuple of numbers or an Enum in its place.",
    )


def constant(ctx: Context, value: Any) -> Value:
    """A Python object as a known value. Short tuples and bound methods are taken apart."""
    if isinstance(value, tuple) and len(value) <= MAX_GROUP:
        return group(type(value), [constant(ctx, item) for item in value])
    if isinstance(value, types.MethodType):
        return bound(value.__func__, known(value.__self__))
    return known(value)


def bound(function: Any, owner: Value) -> Value:
    return group(types.MethodType, [known(function), owner])


# Computing at once


def is_plain(value: Value) -> bool:
    """Whether a value is constant data, with no object in it whose attributes could be state."""
    return is_constant(value.type) and _is_data(python_value(value.type))


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value)) and all(map(_is_data, value.values()))
    if isinstance(value, list | tuple | set | frozenset | deque):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "O"
    return is_atom(value) and not isinstance(value, types.BuiltinFunctionType)


def _is_pure(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return True
    if owner := getattr(function, "__objclass__", None):
        return issubclass(owner, _PURE_OWNERS) and not function.__name__.startswith(_IMPURE_NUMPY)
    module = module_of(function)
    if module == "builtins" and isinstance(function, type | types.BuiltinFunctionType):
        return function in _PURE_BUILTINS
    if module in ("numpy", "numpy.linalg"):
        return not getattr(function, "__name__", "set").startswith(_IMPURE_NUMPY)
    return module in ("math", "zlib") or isinstance(function, enum.EnumType)


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _computed(function: Any, arguments: Sequence[Value], keywords: Keywords) -> Any:
    """A pure function's result, or MISSING if it raises or if an argument is not constant."""
    values = [*arguments, *keywords.values()]
    if not all(is_constant(value.type) for value in values):
        return MISSING
    if not all(map(is_plain, values[function is operator.getitem :])):
        return MISSING
    given = [_read_only(python_value(value.type)) for value in values]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            named = zip(keywords, given[len(arguments) :], strict=True)
            result = function(*given[: len(arguments)], **dict(named))
    except Exception:
        return MISSING
    # An attribute that may be None comes here as None too, though an `if` may keep it away.
    is_of_objects = isinstance(result, np.ndarray) and result.dtype.kind == "O"
    return MISSING if is_of_objects and NONE in arguments else result


def _is_lasting(ctx: Context, result: Any) -> bool:
    """Whether a result is immutable or one of the constants, and so no new object."""
    if isinstance(result, tuple | frozenset):
        return all(_is_lasting(ctx, item) for item in result)
    if isinstance(result, np.ndarray):
        return result.dtype.kind not in "biuf" or ctx.constants.has(root_of(result))
    return result is not MISSING and (is_atom(result) or ctx.constants.has(result))


def fold(
    ctx: Context, function: Any, arguments: Sequence[Value], keywords: Keywords
) -> Value | None:
    """The result of a pure function of constants, unless each call must make it anew."""
    result = _computed(function, arguments, keywords)
    return constant(ctx, result) if _is_lasting(ctx, result) else None


def _anew(ctx: Context, result: Any) -> Value | None:
    """Code that makes a copy of a computed result."""
    if _is_lasting(ctx, result):
        return constant(ctx, result)
    if isinstance(result, np.ndarray):
        return call(ctx, known(making.copy), [known(result)])
    if type(result) in (list, tuple):
        items = [found for item in result if (found := _anew(ctx, item))]
        if len(items) == len(result):
            is_list = type(result) is list
            return containers.make_list(ctx, items) if is_list else group(tuple, items)
    return None


# Calling


def call(
    ctx: Context, function: Value, arguments: Sequence[Value], keywords: Keywords | None = None
) -> Value:
    return ctx.split([function], lambda found: _call(ctx, found, arguments, keywords or {}))


def call_method(ctx: Context, owner: Value, name: str, *arguments: Value) -> Value:
    missing = functools.partial(ctx.throw, TypeError, f"a {class_of(owner).__name__} has no {name}")
    return call(ctx, ctx.if_present(attributes.look_up(ctx, owner, name), missing), arguments)


def _call(ctx: Context, function: Value, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if isinstance(function.type, Group) and function.type.kind is types.MethodType:
        method, owner = members(function)
        return call(ctx, method, [owner, *arguments], keywords)
    if not isinstance(function.type, Known):
        return call(ctx, attributes.get(ctx, function, "__call__"), arguments, keywords)
    target = function.type.value
    if isinstance(target, Closure):
        frame = target.frame
        return _inline(
            ctx, target.node, frame.function, frame, target.defaults, arguments, keywords
        )
    if target is print or module_of(target).startswith(_LOGGERS):
        if ctx.location and not ctx.frame.function.__module__.startswith("gymnasium."):
            ctx.found.silenced[ctx.location] = None
        return NONE
    if _is_pure(target):
        return _call_pure(ctx, target, arguments, keywords)
    if rule := rule_for(target):
        return _by_rule(ctx, rule, arguments, keywords)
    if isinstance(target, type):
        return _construct(ctx, target, arguments, keywords)
    if isinstance(target, functools.partial):
        first = [constant(ctx, value) for value in target.args]
        named = {name: constant(ctx, value) for name, value in target.keywords.items()}
        return call(ctx, constant(ctx, target.func), [*first, *arguments], named | keywords)
    if hasattr(type(target), "cache_info"):  # functools.cache
        return _call_cached(ctx, target, arguments, keywords)
    if isinstance(target, types.FunctionType):
        return _call_function(ctx, target, arguments, keywords)
    if callable(target) and (is_foreign(type(target)) or hasattr(target, "__code__")):
        raise unsupported(target)
    return call(ctx, attributes.get(ctx, function, "__call__"), arguments, keywords)


def _call_cached(
    ctx: Context, target: Any, arguments: Sequence[Value], keywords: Keywords
) -> Value:
    """A call without its cache, where nothing could tell: only immutable values go in and out."""
    result = call(ctx, known(target.__wrapped__), arguments, keywords)
    if not all(_is_immutable(x.type) for x in (*arguments, *keywords.values(), result)):
        raise Obstacle(
            f"`{target.__name__}` has a cache, and takes or returns more than numbers and tuples",
            "Take the decorator off, and compute in __init__ what must be computed only once.",
        )
    return result


def _is_immutable(type_: Type) -> bool:
    if isinstance(type_, Union):
        return all(map(_is_immutable, type_.options))
    if isinstance(type_, Group):
        return type_.kind is not list and all(map(_is_immutable, type_.items))
    return isinstance(type_, Number) or (isinstance(type_, Known) and is_atom(type_.value))


def _call_pure(ctx: Context, target: Any, arguments: Sequence[Value], keywords: Keywords) -> Value:
    rule = rule_for(target)

    def run(*values: Value) -> Value:
        given, named = _separated(values, keywords)
        result = _computed(target, given, named)
        if _is_lasting(ctx, result):
            return constant(ctx, result)
        is_table = isinstance(result, np.ndarray) and result.flags.c_contiguous
        if rule and not (is_table and result.size <= _MAX_TABLE):
            return _by_rule(ctx, rule, given, named)
        if found := _anew(ctx, result):
            return found
        if isinstance(target, np.ufunc):
            return arrays.call_with_options(ctx, target, given, named)
        if isinstance(target, enum.EnumType):
            return call(ctx, known(basics.member_of), [known(target), *given])
        raise text_obstacle() if TEXT in given else unsupported(target)

    values = [*arguments, *keywords.values()]
    return run(*values) if rule and not rule.splits else ctx.split(values, run)


def _separated(values: Sequence[Value], keywords: Keywords) -> tuple[Sequence[Value], Keywords]:
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))


def _by_rule(ctx: Context, rule: Rule, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if not rule.accepts(len(arguments), tuple(keywords)):
        given = ", ".join(["..."] * len(arguments) + [f"{name}=..." for name in keywords])
        raise Obstacle(
            f"`{name_of(rule.target)}({given})` is not compiled with these arguments",
            f"It takes {rule.parameters}.",
        )

    def run(*values: Value) -> Value:
        given, named = _separated(values, keywords)
        if POISON in values:
            return POISON
        if rule.is_primitive:
            return rule.function(ctx, *given, **named) or NONE
        return _call_function(ctx, rule.function, given, named)

    values = [*arguments, *keywords.values()]
    return ctx.split(values, run) if rule.splits else run(*values)


def _call_function(
    ctx: Context, function: Any, arguments: Sequence[Value], keywords: Keywords
) -> Value:
    if hasattr(function, "dispatch") and hasattr(function, "registry"):  # functools.singledispatch

        def dispatch(first: Value) -> Value:
            chosen = known(function.dispatch(class_of(first)))
            return call(ctx, chosen, [first, *arguments[1:]], keywords)

        return ctx.split(arguments[:1], dispatch)
    if is_foreign(function):
        raise unsupported(function)
    node = definition_of(function)
    if not is_ours(function) and (function.__defaults__ or function.__kwdefaults__):
        attributes.read(ctx, function, getattr, "__defaults__")
        attributes.read(ctx, function, getattr, "__kwdefaults__")
    names = [argument.arg for argument in node.args.posonlyargs + node.args.args]
    given = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    defaults = {
        name: constant(ctx, value)
        for name, value in [*given, *(function.__kwdefaults__ or {}).items()]
    }
    return _inline(ctx, node, function, None, defaults, arguments, keywords)


def _inline(
    ctx: Context,
    node: Any,
    function: types.FunctionType,
    parent: Frame | None,
    defaults: Keywords,
    arguments: Sequence[Value],
    keywords: Keywords,
) -> Value:
    variables = _bind(ctx, node, defaults, arguments, keywords)
    signature = node, *(_without_numbers(value.type) for value in variables.values())
    is_recursive = not is_ours(function) and any(signature == x.signature for x in ctx.frames)
    if is_recursive or len(ctx.frames) > _MAX_DEPTH:
        raise Obstacle(
            f"`{getattr(node, 'name', 'lambda')}` calls itself",
            "Write it as a while loop over a list of what is still to do.",
        )
    body = node.body if isinstance(node.body, list) else [node.body]
    frame = Frame(function, (*variables, *assigned_names(*body)), parent, is_ours(function))
    frame.signature = signature
    frame.variables = variables
    with ctx.inside(frame):
        return statements.function_body(ctx, node)


def _without_numbers(type_: Type) -> Any:
    if isinstance(type_, Group):
        return tuple(map(_without_numbers, type_.items))
    kinds = (class_of(Value(option)) for option in options_of(type_))
    return None if all(issubclass(kind, int | float | np.number) for kind in kinds) else type_


def _bind(
    ctx: Context, node: Any, defaults: Keywords, arguments: Sequence[Value], keywords: Keywords
) -> Keywords:
    """The values of a function's parameters."""
    wanted: ast.arguments = node.args
    positional = [argument.arg for argument in wanted.posonlyargs + wanted.args]
    named = [argument.arg for argument in wanted.args + wanted.kwonlyargs]
    found = dict(zip(positional, arguments, strict=False))
    others = {name: value for name, value in keywords.items() if name not in named}
    is_wrong = any(name in found for name in keywords if name in named)
    found = defaults | found | {name: keywords[name] for name in keywords if name in named}
    is_wrong |= any(name not in found for name in positional + named)
    is_wrong |= len(arguments) > len(positional) and not wanted.vararg
    if is_wrong or (others and not wanted.kwarg):
        ctx.throw(TypeError, f"{getattr(node, 'name', 'a lambda')} is given the wrong arguments")
    found = {name: found[name] for name in dict.fromkeys(positional + named)}
    if wanted.vararg:
        found[wanted.vararg.arg] = group(tuple, arguments[len(positional) :])
    if wanted.kwarg:
        pairs = [(known(name), value) for name, value in others.items()]
        found[wanted.kwarg.arg] = containers.make_dict(ctx, pairs, *others)
    return found


# Making objects


def _construct(ctx: Context, kind: Any, arguments: Sequence[Value], keywords: Keywords) -> Value:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        defaults = {name: constant(ctx, value) for name, value in kind._field_defaults.items()}
        given = defaults | dict(zip(kind._fields, arguments, strict=False)) | keywords
        if set(given) != set(kind._fields) or len(arguments) > len(given):
            ctx.throw(TypeError, f"{kind.__name__} is given the wrong arguments")
        return group(kind, [given[name] for name in kind._fields])
    check_plain_class(kind)
    type_ = ctx.facts.object_type(kind, ctx.site())
    if kind is types.SimpleNamespace and not arguments:
        return containers.make_record(ctx, type_, keywords)
    initializer = class_attribute(kind, "__init__")
    if is_generated(kind, "__init__"):
        fields = _dataclass_fields(ctx, kind, arguments, keywords)
        initializer, arguments, keywords = class_attribute(kind, "__post_init__"), [], {}
    else:
        fields = {}
    made = containers.make_record(ctx, type_, fields)
    if initializer not in (MISSING, object.__init__):
        ctx.unfinished.append(made)
        try:
            call(ctx, known(initializer), [made, *arguments], keywords)
        finally:
            ctx.unfinished.pop()
    return made


def is_generated(kind: type, name: str) -> bool:
    """Whether a method is one that `dataclass` wrote."""
    code = getattr(class_attribute(kind, name), "__code__", None)
    return dataclasses.is_dataclass(kind) and code is not None and code.co_filename == "<string>"


def _dataclass_fields(
    ctx: Context, kind: Any, arguments: Sequence[Value], keywords: Keywords
) -> Keywords:
    fields = dataclasses.fields(kind)
    positional = [field.name for field in fields if field.init and not field.kw_only]
    given = dict(zip(positional, arguments, strict=False)) | keywords
    if len(arguments) > len(positional) or set(given) - {field.name for field in fields}:
        raise Obstacle(f"{kind.__name__} is given what is not a field", "Give it only its fields.")
    found = {}
    for field in fields:
        if field.name in given:
            found[field.name] = given[field.name]
        elif field.default_factory is not dataclasses.MISSING:
            found[field.name] = call(ctx, known(field.default_factory), [])
        elif field.default is not dataclasses.MISSING and field.init:
            found[field.name] = constant(ctx, field.default)
        elif field.init:
            ctx.throw(TypeError, f"{kind.__name__} is given no {field.name}")
    if POISON in found.values():
        raise Reported
    return found
