"""Python's built-in functions of numbers and iterables, `math`, `itertools` and `copy`."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import typing
from typing import Any

import numpy as np

from trainer.envs.compiler.library import elementwise, mappings
from trainer.envs.compiler.obstacles import Obstacle, Stop
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import builtin_rules as rules

_NO_DEFAULT = enum.Enum("_NO_DEFAULT", "MARK").MARK  # type: ignore[attr-defined]


@replaces()
def member_of(kind: Any, value: Any) -> Any:
    """`kind(value)`, for an Enum."""
    if issubclass(kind, enum.Flag):
        raise Obstacle("a Flag is made from a number", "Use an IntEnum, or plain numbers.")
    for member in kind:
        if member.value == value or member is value:
            return member
    raise ValueError("the value is not one of the Enum's")


@replaces(typing.cast, splits=False)
def cast(kind: Any, value: Any) -> Any:
    return value


@replaces(functools.partial, splits=False)
def partial(function: Any, /, *first: Any, **named: Any) -> Any:
    return lambda *more, **others: function(*first, *more, **{**named, **others})


@replaces(operator.itemgetter)
def item_getter(key: Any) -> Any:
    return lambda items: items[key]


@replaces(operator.attrgetter)
def attribute_getter(name: str) -> Any:
    return lambda owner: getattr(owner, name)


# Iterables


@replaces(any)
def any_of(items: Any) -> bool:
    for item in mappings.in_any_order(items):  # noqa: SIM110
        if item:
            return True
    return False


@replaces(all)
def all_of(items: Any) -> bool:
    for item in mappings.in_any_order(items):  # noqa: SIM110
        if not item:
            return False
    return True


@replaces(sum)
def total(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


@replaces(math.prod)
def product(items: Any, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@replaces(functools.reduce)
def reduce(function: Any, items: Any, start: Any = _NO_DEFAULT) -> Any:
    for item in items:
        start = item if start is _NO_DEFAULT else function(start, item)
    return _found(start, _NO_DEFAULT)


@replaces(min, splits=False)
def smallest(*items: Any, key: Any = None, default: Any = _NO_DEFAULT) -> Any:
    return _extreme(items[0] if len(items) == 1 else items, key, default, False)


@replaces(max, splits=False)
def largest(*items: Any, key: Any = None, default: Any = _NO_DEFAULT) -> Any:
    return _extreme(items[0] if len(items) == 1 else items, key, default, True)


@replaces()
def _extreme(items: Any, key: Any, default: Any, wants_largest: bool) -> Any:
    best = best_rank = _NO_DEFAULT
    for item in mappings.in_any_order(items) if key is None else items:
        rank = item if key is None else key(item)
        if _beats(rank, best_rank, wants_largest):
            best, best_rank = item, rank
    return _found(best, default)


@replaces()
def _beats(rank: Any, best: Any, wants_largest: bool) -> bool:
    return best is _NO_DEFAULT or bool(rank > best if wants_largest else rank < best)


@replaces()
def _found(best: Any, default: Any) -> Any:
    if best is not _NO_DEFAULT:
        return best
    if default is _NO_DEFAULT:
        raise ValueError("the sequence is empty")
    return default


@replaces(map)
def mapped(function: Any, *iterables: Any) -> Any:
    if len(iterables) == 1:
        return (function(item) for item in iterables[0])
    return (function(*items) for items in zip(*iterables))  # noqa: B905


@replaces(filter)
def filtered(function: Any, items: Any) -> Any:
    return (item for item in items if (item if function is None else function(item)))


@replaces(itertools.chain)
def chain(*iterables: Any) -> Any:
    return (item for items in iterables for item in items)


@replaces(itertools.product)
def cartesian(*iterables: Any, repeat: int = 1) -> Any:
    pools = tuple(tuple(items) for items in iterables) * repeat
    if len(pools) == 0:
        return ((),)
    return (first + (last,) for first in cartesian(*pools[:-1]) for last in pools[-1])


@replaces(itertools.combinations)
def combinations(items: Any, r: int) -> Any:
    if not rules.is_known(r) or r != 2:
        raise Obstacle("only combinations of two are compiled", "Write nested loops.")
    pool = tuple(items)
    return ((pool[i], pool[j]) for i in range(len(pool)) for j in range(i + 1, len(pool)))


@replaces(itertools.pairwise)
def pairwise(items: Any) -> Any:
    pool = tuple(items)
    return ((pool[i], pool[i + 1]) for i in range(len(pool) - 1))


@replaces(itertools.islice)
def first_of(items: Any, *bounds: Any) -> Any:
    if not isinstance(items, (list, tuple, collections.deque, np.ndarray)):
        raise Obstacle("`islice` is compiled only for a list, a deque or an array", "Use a loop.")
    return list(items)[slice(*bounds)]


# Copies


@replaces(copy.copy)
def shallow_copy(value: Any) -> Any:
    if isinstance(value, (np.ndarray, list, dict, set, collections.deque)):
        return value.copy()
    return value if _is_immutable(value) else rules.copy_object(value, lambda field: field)


@replaces(copy.deepcopy)
def deep_copy(value: Any) -> Any:
    if isinstance(value, list):
        return [deep_copy(item) for item in value]
    if type(value) is tuple:
        return tuple(deep_copy(item) for item in value)
    if isinstance(value, tuple):
        return type(value)(*[deep_copy(item) for item in value])
    if isinstance(value, collections.deque):
        return collections.deque([deep_copy(item) for item in value], value.maxlen)
    if type(value) is dict:
        return {key: deep_copy(item) for key, item in value.items()}
    if isinstance(value, dict):
        found = value.copy()
        for key in value:
            found[key] = deep_copy(value[key])
        return found
    if isinstance(value, (np.ndarray, set)):
        return value.copy()
    return value if _is_immutable(value) else rules.copy_object(value, deep_copy)


def _is_immutable(value: Any) -> bool:
    kinds = (int, float, str, tuple, frozenset, range, np.generic, enum.Enum)
    return value is None or isinstance(value, kinds)


@replaces(dataclasses.replace)
def replace(value: Any, /, **changes: Any) -> Any:
    if hasattr(value, "__post_init__"):
        raise Obstacle("`replace` of a class with __post_init__", "Call the class itself.")
    return rules.with_fields(rules.copy_object(value, lambda field: field), **changes)


# Numbers


@replaces(abs)
def absolute(x: Any) -> Any:
    return operator.abs(x)


@replaces(divmod, np.divmod)
def quotient_and_rest(a: Any, b: Any) -> Any:
    return a // b, a % b


@replaces(pow)
def power(base: Any, exp: Any) -> Any:
    return base**exp


@replaces(round)
def rounded(number: Any, ndigits: Any = None) -> Any:
    if isinstance(number, np.ndarray):
        raise TypeError("an array has no round(): use np.round")
    if ndigits is None:
        is_whole = isinstance(number, (int, np.integer))
        return int(number) if is_whole else int(rules.c_function("rint", number))
    if isinstance(number, np.generic):
        return elementwise.around(number, ndigits)
    if not 0 <= ndigits <= 22:
        raise Stop("rounding to {} digits is not compiled", ndigits)
    if isinstance(number, int):
        return int(number)
    # Python rounds the exact product, so a tie in the rounded one is settled by what that lost.
    scale = 10.0 ** int(ndigits)
    scaled = number * scale
    if not abs(scaled) < 2.0**53:
        return number
    lost = rules.c_function("fma", number, scale, -scaled)
    whole = rules.c_function("rint", scaled)
    if abs(scaled - whole) == 0.5 and lost != 0.0:
        whole = rules.c_function("ceil" if lost > 0.0 else "floor", scaled)
    return whole / scale


@replaces(int.__int__, int.__index__, float.__float__)
def itself(x: Any) -> Any:
    return x


@replaces(float.is_integer)
def is_integer(x: Any) -> bool:
    return math.isfinite(x) and rules.c_function("floor", x) == x


@replaces(int.bit_count)
def bit_count(x: int) -> int:
    count, x = 0, abs(x)
    while x:
        count, x = count + 1, x & (x - 1)
    return count


@replaces(int.bit_length)
def bit_length(x: int) -> int:
    count, x = 0, abs(x)
    while x:
        count, x = count + 1, x >> 1
    return count


def _from_c(name: str, is_outside: Any = None) -> None:
    """Compile a function of `math` as the C library's, for arguments inside its domain."""

    @replaces(getattr(math, name))
    def function(*arguments: Any) -> float:
        if is_outside is not None and is_outside(float(arguments[0])):
            raise ValueError("math domain error")
        return rules.c_function(name, *arguments)


for _name in "sin cos tan atan atan2 sinh cosh tanh asinh exp expm1 erf erfc cbrt".split():
    _from_c(_name)
for _name in ("pow", "fmod", "fabs", "copysign"):
    _from_c(_name)
_from_c("sqrt", lambda x: x < 0.0)
_from_c("asin", lambda x: abs(x) > 1.0)
_from_c("acos", lambda x: abs(x) > 1.0)
_from_c("atanh", lambda x: abs(x) >= 1.0)
_from_c("log2", lambda x: x <= 0.0)
_from_c("log10", lambda x: x <= 0.0)
_from_c("log1p", lambda x: x <= -1.0)


@replaces(math.log)
def log(x: Any, base: Any = None) -> float:
    if float(x) <= 0.0:
        raise ValueError("math domain error")
    found = rules.c_function("log", x)
    return found if base is None else found / log(base)


@replaces(math.floor)
def floor(x: Any) -> int:
    return int(x) if isinstance(x, int) else int(rules.c_function("floor", x))


@replaces(math.ceil)
def ceil(x: Any) -> int:
    return int(x) if isinstance(x, int) else int(rules.c_function("ceil", x))


@replaces(math.radians)
def radians(x: Any) -> float:
    return float(x) * (math.pi / 180.0)


@replaces(math.degrees)
def degrees(x: Any) -> float:
    return float(x) * (180.0 / math.pi)


@replaces(math.isnan)
def isnan(x: Any) -> bool:
    return float(x) != float(x)


@replaces(math.isinf)
def isinf(x: Any) -> bool:
    return abs(float(x)) == math.inf


@replaces(math.isfinite)
def isfinite(x: Any) -> bool:
    return abs(float(x)) < math.inf


@replaces(math.isclose)
def isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    a, b = float(a), float(b)
    gap = abs(b - a)
    is_near = gap <= abs(rel_tol * b) or gap <= abs(rel_tol * a) or gap <= abs_tol
    return a == b or (not isinf(a) and not isinf(b) and bool(is_near))


@replaces(math.gcd)
def gcd(a: Any, b: Any) -> int:
    a, b = abs(int(a)), abs(int(b))
    while b:
        a, b = b, a % b
    return a


@replaces(math.factorial)
def factorial(n: Any) -> int:
    if n < 0:
        raise ValueError("a negative number has no factorial")
    return math.prod(range(2, n + 1))


@replaces(math.comb)
def combinations_of(n: Any, k: Any) -> int:
    if n < 0 or k < 0:
        raise ValueError("math.comb is given a negative number")
    count = int(k <= n)
    for i in range(min(k, n - k)):
        count = count * (int(n) - i) // (i + 1)
    return count


@replaces(math.hypot, splits=False)
def hypot(*coordinates: Any) -> float:
    return _length([float(x) for x in coordinates])


@replaces(math.dist)
def dist(p: Any, q: Any) -> float:
    return _length([float(a) - float(b) for a, b in zip(p, q, strict=True)])


def _length(coordinates: list[float]) -> float:
    """The root of a sum of squares, in twice the precision as Python has it."""
    total = lost = 0.0
    for x in coordinates:
        square = x * x
        larger = total + square
        kept = larger - total
        lost += rules.c_function("fma", x, x, -square) + (total - (larger - kept)) + (square - kept)
        total = larger
    if 1e-290 < total < 1e290:
        root = rules.c_function("sqrt", total)
        return root + (rules.c_function("fma", -root, root, total) + lost) / (2.0 * root)
    length = 0.0
    for x in coordinates:
        length = rules.c_function("hypot", length, x)
    return length
