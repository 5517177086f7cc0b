"""Types, numbers and elementwise operators in C."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.accelerate.graph import FLOAT32, UnsupportedError

_FORMS = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "{0} ^ {1}",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "Greater": "{0} > {1}",
    "LessOrEqual": "{0} <= {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "Max": "{0} < {1} ? {1} : {0}",
    "Min": "{0} > {1} ? {1} : {0}",
    "Where": "{0} ? {1} : {2}",
    "Copy": "{0}",
    "Transposed": "{0}",
    "Cast": "{0}",
}
_FOR_INTEGERS = {"Remainder": "{0} % {1}", "Abs": "{0} > 0 ? {0} : -{0}", "Not": "~{0}"}
_FOR_FLAGS = {"Not": "!{0}", "Cast": "{0} != 0", "Add": "{0} | {1}", "Mul": "{0} & {1}"}
_IN_LIBM = {"Abs": "fabs", "Remainder": "fmod", "RoundEven": "nearbyint"} | {
    op: op.lower()
    for op in "Exp Expm1 Log Log2 Log1p Pow Sqrt Sin Cos Tanh Atan2 Erf Floor Ceil Trunc".split()
    + "CopySign Fmod".split()
}
ELEMENTWISE = {*_FORMS, *_FOR_INTEGERS, *_IN_LIBM, "Softplus"}


def c_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype == FLOAT32 else "double"
    return "uint8_t" if dtype.kind == "b" else f"{dtype.name}_t"


def literal(number: Any, dtype: np.dtype) -> str:
    """A number, with the digits that give it back exactly."""
    if dtype.kind != "f":
        return "INT64_MIN" if number == np.iinfo(np.int64).min else str(int(number))
    if not math.isfinite(number):
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return f"{FLOAT32.type(number)!s}f" if dtype == FLOAT32 else repr(float(number))


def identity(op: str, dtype: np.dtype) -> str:
    """What a reduction by `op` starts from."""
    if op in ("Add", "Mul") or dtype.kind == "b":
        return literal(op in ("Mul", "Min"), dtype)
    if dtype.kind == "f":
        return literal(math.inf if op == "Min" else -math.inf, dtype)
    return literal(np.iinfo(dtype).max if op == "Min" else np.iinfo(dtype).min, dtype)


def expression(op: str, operands: Sequence[str], dtype: np.dtype) -> str:
    """An operator whose result has this type. An operand may be written more than once."""
    f = "f" if dtype == FLOAT32 else ""
    if dtype.kind == "f" and op in _IN_LIBM:
        return f"{_IN_LIBM[op]}{f}({', '.join(operands)})"
    if op == "Softplus":
        return f"fmax{f}({operands[0]}, 0) + log1p{f}(exp{f}(-fabs{f}({operands[0]})))"
    forms = _FORMS | _FOR_INTEGERS | (_FOR_FLAGS if dtype.kind == "b" else {})
    if op not in forms:
        raise UnsupportedError(f"{op} of {dtype}")
    text = forms[op].format(*operands)
    return f"({c_type(dtype)}){text}" if op == "Cast" and dtype.kind != "b" else text
