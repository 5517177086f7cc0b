"""The elementwise operators on vectors. All of them pass a NaN on, as torch's do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.accelerate.compiler.ir import Function, Vector, element_type, literal

# The instruction for floats, for signed integers, and for unsigned ones and bools.
_BINARY = {
    "Add": ("fadd", "add", "add"),
    "Sub": ("fsub", "sub", "sub"),
    "Mul": ("fmul", "mul", "mul"),
    "Div": ("fdiv", "sdiv", "udiv"),
    "Remainder": ("frem", "srem", "urem"),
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

_INTRINSICS = ("Sqrt", "Floor", "Ceil", "Trunc", "RoundEven", "CopySign")


class Arithmetic:
    """A number given as an operand takes the type of the vector before it."""

    def __init__(self, function: Function) -> None:
        self._f = function

    def apply(self, op: str, x: Vector, *others: Any) -> Vector:
        if op in _BINARY or op in _COMPARISONS:
            instruction, y = _for_type(_BINARY.get(op) or _COMPARISONS[op], x), like(x, others[0])
            return self._f.vector(
                f"{instruction} {x}, {y.name}", x, None if op in _BINARY else bool
            )
        if op in _INTRINSICS:
            return self._intrinsic(op.lower(), x, *others)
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
        return self._intrinsic("fmuladd", x, like(x, factor), like(x, term))

    def _intrinsic(self, name: str, x: Vector, *others: Vector) -> Vector:
        return x._replace(name=self._f.intrinsic(f"{name}.{x.suffix}", x.type, [x, *others]))

    def _copy(self, x: Vector) -> Vector:
        return x

    def _where(self, condition: Vector, x: Vector, y: Any) -> Vector:
        return self._f.vector(f"select {condition}, {x}, {like(x, y)}", x)

    def _not(self, x: Vector) -> Vector:
        return self.apply("Xor", x, -1)

    def _abs(self, x: Vector) -> Vector:
        if x.dtype.kind == "f":
            return self._intrinsic("fabs", x)
        return self._max(x, self.apply("Mul", x, -1)) if x.dtype.kind == "i" else x

    def _max(self, x: Vector, other: Any, beaten: str = "Less") -> Vector:
        y = like(x, other)
        replace = self.apply(beaten, x, y)
        if x.dtype.kind == "f":
            replace = self.apply("Or", replace, self._not(self.apply("Equal", y, y)))
        return self._where(replace, y, x)

    def _min(self, x: Vector, other: Any) -> Vector:
        return self._max(x, other, "Greater")


def like(x: Vector, operand: Any) -> Vector:
    """`operand` as a vector. A number takes the type of `x`."""
    return operand if isinstance(operand, Vector) else literal(operand, x.dtype, x.lanes)


def _for_type(options: tuple[Any, ...], x: Vector) -> Any:
    return options[{"f": 0, "i": 1}.get(x.dtype.kind, 2)]
