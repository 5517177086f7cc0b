"""Powers, trigonometry, rounding and remainders."""

import math
from typing import Any

import numpy as np

from trainer.accelerate.graph import UnsupportedError, Value
from trainer.accelerate.rules.table import RULES, Site, rule


def power(x: Value, exponent: Any) -> Value:
    """x to a number or a value. The exponents that torch treats apart are treated alike here."""
    if not isinstance(exponent, Value):
        if exponent in (0, 1, 2, 3):
            result = x.graph.value(1, x.dtype).expand(x.shape)
            for _ in range(int(exponent)):
                result = result * x
            return result
        if exponent == 0.5:
            return x.apply("Sqrt")
        if exponent in (-0.5, -1, -2) and x.dtype.kind == "f":
            return 1 / power(x, -exponent)
    return x.apply("Pow", exponent)


@rule("pow")
def _pow(s: Site, x: Any, exponent: Any) -> Value:
    return power(s.typed(x), exponent)


@rule("atanh")
def _atanh(s: Site, x: Value) -> Value:
    size = s.typed(x).apply("Abs")
    return (0.5 * (2 * size / (1 - size)).apply("Log1p")).apply("CopySign", x)


def _other_side(x: Value) -> Value:
    """√(1 − x²), without the loss of digits near ±1."""
    return ((1 - x) * (1 + x)).apply("Sqrt")


def _divisor(s: Site, y: Any) -> Value:
    """The divisor of a remainder. Torch keeps integer division unless it is known to be safe."""
    y = s.typed(y)
    if s.dtype.kind != "f" and (y.number is None or y.number < 1):
        raise UnsupportedError("an integer division by what may be zero")
    return y


def _signs_differ(rest: Value, y: Value) -> Value:
    return (rest < 0).apply("Xor", y < 0).apply("And", ~rest.equals(0))


@rule("remainder")
def _remainder(s: Site, x: Any, y: Any) -> Value:
    y = _divisor(s, y)
    rest = s.typed(x).apply("Fmod", y)
    return _signs_differ(rest, y).where(rest + y, rest)


@rule("floor_divide")
def _floor_divide(s: Site, x: Any, y: Any) -> Value:
    """The quotient that goes with `remainder`, as in Python."""
    x, y = s.typed(x), _divisor(s, y)
    rest = x.apply("Fmod", y)
    quotient = (x - rest) / y - _signs_differ(rest, y)
    if s.dtype.kind != "f":
        return quotient
    whole = quotient.apply("Floor")
    return y.equals(0).where(x / y, whole + (quotient - whole > 0.5))


@rule("div")
def _divide(s: Site, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return s.typed(x) / y
    if rounding_mode == "floor":
        return _floor_divide(s, x, y)
    return _rounded("Trunc", s.typed(x) / _divisor(s, y))


def _rounded(op: str, x: Value) -> Value:
    return x.apply(op) if x.dtype.kind == "f" else x


@rule("nan_to_num")
def _nan_to_num(s: Site, x: Value, nan: Any = None, high: Any = None, low: Any = None) -> Value:
    if x.dtype.kind != "f":
        return x
    most = np.finfo(x.dtype).max
    result = x.equals(math.inf).where(most if high is None else high, x)
    result = x.equals(-math.inf).where(-most if low is None else low, result)
    return x.equals(x).where(result, nan or 0)


@rule("xlogy")
def _xlogy(s: Site, x: Any, y: Any) -> Value:
    x, y = s.typed(x), s.typed(y)
    return x.equals(0).apply("And", y.equals(y)).where(0, x * y.apply("Log"))


@rule("logaddexp")
def _logaddexp(s: Site, x: Value, y: Value) -> Value:
    x, y = s.typed(x), s.typed(y)
    gap = x.equals(y).where(0, (x - y).apply("Abs"))  # equal infinities have no difference
    return x.apply("Max", y) + (-gap).apply("Softplus")


RULES.update(
    sin=lambda s, x: s.typed(x).apply("Sin"),
    cos=lambda s, x: s.typed(x).apply("Cos"),
    tan=lambda s, x: s.typed(x).apply("Sin") / s.typed(x).apply("Cos"),
    atan2=lambda s, y, x: s.typed(y).apply("Atan2", x),
    atan=lambda s, x: s.typed(x).apply("Atan2", 1),
    asin=lambda s, x: s.typed(x).apply("Atan2", _other_side(s.typed(x))),
    acos=lambda s, x: _other_side(s.typed(x)).apply("Atan2", x),
    erf=lambda s, x: s.typed(x).apply("Erf"),
    log2=lambda s, x: s.typed(x).apply("Log2"),
    log10=lambda s, x: s.typed(x).apply("Log") * (1 / math.log(10)),
    exp2=lambda s, x: power(s.typed(2), x),
    floor=lambda s, x: _rounded("Floor", x),
    ceil=lambda s, x: _rounded("Ceil", x),
    round=lambda s, x: _rounded("RoundEven", x),
    trunc=lambda s, x: _rounded("Trunc", x),
    frac=lambda s, x: x - x.apply("Trunc"),
    fmod=lambda s, x, y: s.typed(x).apply("Fmod", _divisor(s, y)),
)
