"""The elementwise operators on vectors. All of them pass a NaN on, as torch's do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.accelerate.compiler.ir import Function, Vector, element_type, literal

# The instruction for floats, for signed integers, and for unsigned ones and bools.
_BINARY = {
    "Add": ("fadd", "add", "add"),
    "Sub": ("fsub", "sub", "sub"),
    "Mul": ("fmul", "mul", "mul"),
    "Div": ("fdiv", None, None),
    "And": (None, "and", "and"),
    "Or": (None, "or", "or"),
    "Xor": (None, "xor", "xor"),
}
_COMPARISONS = {
    "Equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "Less": ("fcmp olt", "icmp slt", "icmp ult"),
    "Greater": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "LessOrEqual": ("fcmp ole", "icmp sle", "icmp ule"),
    "GreaterOrEqual": ("fcmp oge", "icmp sge", "icmp uge"),
}
_ACROSS_LANES = {
    "Add": ("fadd", "add", "add"),
    "Max": ("fmaximum", "smax", "umax"),
    "Min": ("fminimum", "smin", "umin"),
}

_ROUNDER = 1.5 * 2**23  # adding it leaves a float32 no bits for a fraction
_LN2_HIGH = 355 / 512  # few bits, so that a product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


class Arithmetic:
    """A number given as an operand takes the type of the vector before it."""

    def __init__(self, function: Function) -> None:
        self._f = function

    def apply(self, op: str, x: Vector, *others: Any) -> Vector:
        if op in _BINARY or op in _COMPARISONS:
            instruction, y = _for_type(_BINARY.get(op) or _COMPARISONS[op], x), _like(x, others[0])
            return self._f.vector(
                f"{instruction} {x}, {y.name}", x, None if op in _BINARY else bool
            )
        if op in ("Sqrt", "Floor", "Ceil"):
            return self._intrinsic(op.lower(), x)
        method: Callable[..., Vector] = getattr(self, f"_{op.lower()}")
        return method(x, *others)

    def cast(self, x: Vector, dtype: np.dtype) -> Vector:
        result, signed = Vector("", dtype, x.lanes), "s" if x.dtype.kind == "i" else "u"
        if dtype.kind == "b":
            return self._not(self.apply("Equal", x, 0))
        if x.dtype.kind == "f" and dtype.kind != "f":  # a plain cast of NaN is undefined behaviour
            wide = Vector("", np.dtype(np.int64), x.lanes)
            name = self._f.intrinsic(f"fptosi.sat.{wide.suffix}.{x.suffix}", wide.type, [x])
            return self.cast(wide._replace(name=name), dtype)
        if result.type == x.type:
            return x._replace(dtype=dtype)
        grows = x.dtype.kind == "b" or dtype.itemsize > x.dtype.itemsize
        if x.dtype.kind == "f":
            instruction = "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            instruction = f"{signed}itofp"
        else:
            instruction = ("sext" if signed == "s" else "zext") if grows else "trunc"
        return self._f.vector(f"{instruction} {x} to {result.type}", result)

    def identity(self, op: str, dtype: np.dtype, lanes: int) -> Vector:
        """What a reduction by `op` starts from."""
        if op == "Add" or dtype.kind == "b":
            return literal(op == "Min", dtype, lanes)
        low, high = (
            (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return literal(high if op == "Min" else low, dtype, lanes)

    def across_lanes(self, op: str, x: Vector) -> Vector:
        name, element = _for_type(_ACROSS_LANES[op], x), element_type(x.dtype)
        operands, flags = ([f"{element} -0.0", x], "reassoc") if name == "fadd" else ([x], "")
        one = self._f.intrinsic(f"vector.reduce.{name}.{x.suffix}", element, operands, flags)
        result = Vector("poison", x.dtype, 1)
        return self._f.vector(f"insertelement {result}, {element} {one}, i32 0", result)

    def multiply_add(self, x: Vector, factor: Any, term: Any) -> Vector:
        return self._intrinsic("fmuladd", x, _like(x, factor), _like(x, term))

    def _intrinsic(self, name: str, x: Vector, *others: Vector) -> Vector:
        return x._replace(name=self._f.intrinsic(f"{name}.{x.suffix}", x.type, [x, *others]))

    def _copy(self, x: Vector) -> Vector:
        return x

    def _where(self, condition: Vector, x: Vector, y: Any) -> Vector:
        return self._f.vector(f"select {condition}, {x}, {_like(x, y)}", x)

    def _not(self, x: Vector) -> Vector:
        return self.apply("Xor", x, -1)

    def _abs(self, x: Vector) -> Vector:
        if x.dtype.kind == "f":
            return self._intrinsic("fabs", x)
        return self._max(x, self.apply("Mul", x, -1)) if x.dtype.kind == "i" else x

    def _max(self, x: Vector, other: Any, beaten: str = "Less") -> Vector:
        y = _like(x, other)
        replace = self.apply(beaten, x, y)
        if x.dtype.kind == "f":
            replace = self.apply("Or", replace, self._not(self.apply("Equal", y, y)))
        return self._where(replace, y, x)

    def _min(self, x: Vector, other: Any) -> Vector:
        return self._max(x, other, "Greater")

    def _exp(self, x: Vector) -> Vector:
        """2ⁿ in two factors, so that the largest and smallest floats are reached."""
        n, rest = self._split_exponent(self._min(self._max(x, -104), 89))
        half = self._f.vector(f"ashr {n}, {_like(n, 1).name}", n)
        scale = self._power_of_two(half)
        scaled = self.multiply_add(rest, scale, scale)
        return self.apply("Mul", scaled, self._power_of_two(self.apply("Sub", n, half)))

    def _expm1(self, x: Vector) -> Vector:
        near = self._small_expm1(self._min(self._max(x, -20), 20))
        return self._where(self.apply("Greater", x, 20), self._exp(x), near)

    def _small_expm1(self, x: Vector) -> Vector:
        n, rest = self._split_exponent(x)
        scale = self._power_of_two(n)
        return self.multiply_add(rest, scale, self.apply("Sub", scale, 1))

    def _tanh(self, x: Vector) -> Vector:
        """(e²ˣ − 1) / (e²ˣ + 1), which never passes ±1."""
        grown = self._small_expm1(self.apply("Mul", self._min(self._max(x, -10), 10), 2))
        return self.apply("Div", grown, self.apply("Add", grown, 2))

    def _log(self, x: Vector) -> Vector:
        """n log 2 + log m, where x = 2ⁿ m and √½ ≤ m < √2."""
        bits = self._bits(x, np.int32)
        shifted = self.apply("Sub", bits, np.float32(0.5**0.5).view(np.int32))
        n = self._f.vector(f"ashr {shifted}, {_like(bits, 23).name}", bits)
        m = self._bits(self.apply("Sub", bits, self.apply("Mul", n, 1 << 23)), np.float32)
        near = self._small_log1p(self.apply("Sub", m, 1), terms=5)
        result = self.multiply_add(self.cast(n, x.dtype), math.log(2), near)
        result = self._where(self.apply("Equal", x, math.inf), x, result)
        edge = self._where(self.apply("Equal", x, 0), _like(x, -math.inf), math.nan)
        return self._where(self.apply("Greater", x, 0), result, edge)

    def _softplus(self, x: Vector) -> Vector:
        small = self._exp(self.apply("Mul", self._abs(x), -1))
        return self.apply("Add", self._max(x, 0), self._small_log1p(small, terms=8))

    def _log1p(self, x: Vector) -> Vector:
        is_small = self.apply("Less", self._abs(x), 0.25)
        return self._where(is_small, self._small_log1p(x, 5), self._log(self.apply("Add", x, 1)))

    def _small_log1p(self, x: Vector, terms: int) -> Vector:
        """2 atanh(s) by its series, where s = x / (2 + x)."""
        s = self.apply("Div", x, self.apply("Add", x, 2))
        series = self._polynomial(self.apply("Mul", s, s), [2 / (2 * k + 1) for k in range(terms)])
        return self.apply("Mul", s, series)

    def _split_exponent(self, x: Vector) -> tuple[Vector, Vector]:
        """n and eʳ − 1, where x = n log 2 + r and |r| ≤ ½ log 2."""
        rounded = self.multiply_add(x, 1 / math.log(2), _ROUNDER)
        whole = self.apply("Sub", rounded, _ROUNDER)
        r = self.multiply_add(whole, -_LN2_LOW, self.multiply_add(whole, -_LN2_HIGH, x))
        series = self._polynomial(r, [1 / math.factorial(k) for k in range(1, 8)])
        n = self.apply("Sub", self._bits(rounded, np.int32), np.float32(_ROUNDER).view(np.int32))
        return n, self.apply("Mul", r, series)

    def _power_of_two(self, n: Vector) -> Vector:
        return self._bits(self.apply("Mul", self.apply("Add", n, 127), 1 << 23), np.float32)

    def _polynomial(self, x: Vector, coefficients: Sequence[float]) -> Vector:
        total = _like(x, coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.multiply_add(total, x, coefficient)
        return total

    def _bits(self, x: Vector, dtype: Any) -> Vector:
        result = x._replace(dtype=np.dtype(dtype))
        return self._f.vector(f"bitcast {x} to {result.type}", result)


def _like(x: Vector, operand: Any) -> Vector:
    return operand if isinstance(operand, Vector) else literal(operand, x.dtype, x.lanes)


def _for_type(options: tuple[Any, ...], x: Vector) -> Any:
    return options[{"f": 0, "i": 1}.get(x.dtype.kind, 2)]
