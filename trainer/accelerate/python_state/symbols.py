"""Stand-ins for Python numbers that change, which write what is done with them into a script."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.observer import Observer, user_line
from trainer.accelerate.python_state.script import Script
from trainer.accelerate.python_state.values import is_plain


class Symbol:
    """A number, and the variable of a script that will hold its value in later calls.

    Arithmetic gives another symbol. A comparison gives its answer, and a guard that it stays so.
    Any other use pins the symbol: it gives the value, and a guard that the value stays.

    A late symbol is known only once the script's actions have begun, too late for any guard.
    """

    __slots__ = ("_is_late", "_observer", "_path", "_script", "_value", "_variable")

    def __init__(
        self,
        value: Any,
        variable: str,
        path: str,
        is_late: bool,
        script: Script,
        observer: Observer,
    ) -> None:
        self._value = value
        self._variable = variable
        self._path = path  # of the number that it comes from, for messages
        self._is_late = is_late
        self._script = script
        self._observer = observer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the number."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._value, name):
            raise AttributeError(f"'{type(self._value).__name__}' has no attribute '{name}'")
        return getattr(pinned(self), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(pinned(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), operands, options)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if kwargs:
            return func(*pinned(args), **pinned(kwargs))
        return apply(func, *(tuple(x) if type(x) is list else x for x in args))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*pinned(args), **pinned(kwargs or {}))


def is_number(value: Any) -> bool:
    """Whether it is a real number other than a bool, or the symbol of one."""
    kind = type(value)
    return kind in (int, float, Symbol) or issubclass(kind, np.integer | np.floating)


def value_of(x: Any) -> Any:
    """A symbol's value in this call, with no guard. Anything else is returned as it is."""
    return x._value if type(x) is Symbol else x


def variable_of(x: Any) -> str | None:
    """The variable that holds a symbol in the script, or None for anything else."""
    return x._variable if type(x) is Symbol else None


def pinned(nest: Any) -> Any:
    """The nest with values for its symbols, which must then have those in every replay."""
    if not any(type(leaf) is Symbol for leaf in leaves(nest)):
        return nest
    return map_nest(_pin, nest)


def apply(fn: Callable[..., Any], *operands: Any) -> Any:
    """A pure function of numbers, which the script will compute again if any is a symbol."""
    symbols = [x for x in operands if type(x) is Symbol]
    if not symbols or not symbols[0]._observer.is_on:
        return fn(*map(value_of, operands))
    if not all(type(x) is Symbol or _is_frozen(x) for x in operands):
        return fn(*pinned(operands))
    try:
        value = fn(*map(value_of, operands))
    except Exception:  # The function may catch it, and take a path that only these values take.
        pinned(operands)
        raise
    first = max(symbols, key=lambda symbol: symbol._is_late)
    script = first._script
    arguments = ", ".join(variable_of(x) or script.constant(x) for x in operands)
    expression = f"{script.constant(fn)}({arguments})"
    if isinstance(value, bool | np.bool_):
        _require(first, expression, value, "on which {} branches")
        return value
    if not is_number(value):
        return fn(*pinned(operands))
    variable = script.new_variable()
    if first._is_late:
        script.act(f"{variable} = {expression}")
    else:
        kind = script.constant(type(value))
        script.require(f"type({variable} := {expression}) is {kind}", f"`{first._path}`")
    return Symbol(value, variable, first._path, first._is_late, script, first._observer)


def taking_symbols(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `math`, which would otherwise pin its arguments."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if kwargs else apply(fn, *args)

    return wrapper


class _Conversion(type):
    """The type of stand-ins for `float` and `int`, which would otherwise pin their argument."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return taking_symbols(cls.__base__)(*args, **kwargs)  # type: ignore[arg-type]

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__base__)  # type: ignore[arg-type]


# What a function that has symbols gets in place of the built-ins that would not see through them.
BUILT_INS: dict[str, Any] = {
    "float": _Conversion("float", (float,), {}),
    "int": _Conversion("int", (int,), {}),
    "type": lambda x, *rest: type(value_of(x), *rest),
}


def _is_frozen(x: Any) -> bool:
    """Whether it is plain, or a tuple of plain values such as `np.interp` takes."""
    return all(map(is_plain, x)) if type(x) is tuple else is_plain(x)


def _pin(x: Any) -> Any:
    if type(x) is Symbol and x._observer.is_on:
        _require(
            x, x._variable, x._value, "whose exact value {} needs (in arithmetic, it may change)"
        )
    return value_of(x)


def _require(symbol: Symbol, expression: str, value: Any, role: str) -> None:
    if symbol._is_late:
        symbol._observer.refuse(
            f"it needs the value of `{symbol._path}` in Python, after a scheduler's step (step "
            "the scheduler last)"
        )
    subject = f"`{symbol._path}`, {role.format(user_line() or 'it')},"
    symbol._script.require_same(expression, value, subject)


def _binary(fn: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if hasattr(type(other), "__torch_function__") and type(other) is not Symbol:
            return NotImplemented  # the tensor's own method takes it
        return apply(fn, other, self) if is_reflected else apply(fn, self, other)

    return method


def _add_methods() -> None:
    methods: dict[str, Callable[..., Any]] = {}
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
        methods[name] = _binary(getattr(operator, f"__{name}__"), is_reflected=False)
        methods[f"r{name}"] = _binary(getattr(operator, f"__{name}__"), is_reflected=True)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        methods[name] = _binary(getattr(operator, name), is_reflected=False)
    methods["divmod"] = lambda self, other: (self // other, self % other)
    followed: list[Any] = [operator.neg, operator.pos, operator.invert, abs, round, bool]
    for fn in [*followed, math.floor, math.ceil, math.trunc]:
        methods[fn.__name__] = lambda self, *rest, fn=fn: apply(fn, self, *rest)
    for fn in (int, float, complex, operator.index, hash, repr, str, format):
        methods[fn.__name__] = lambda self, *rest, fn=fn: fn(_pin(self), *rest)
    for name, method in methods.items():
        setattr(Symbol, f"__{name}__", method)


_add_methods()
