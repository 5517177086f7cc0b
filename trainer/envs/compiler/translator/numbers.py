"""Arithmetic on scalars, by Python's rules or by NumPy's.

NumPy itself is asked for the type of each result, and what is more than an instruction is computed
by the C function that Python or NumPy would call. So results agree to the last bit.
"""

import math
import operator
from typing import Any

import numpy as np

from trainer.envs.compiler import numpy_code
from trainer.envs.compiler.code import Bit, Int, float_literal
from trainer.envs.compiler.facts import unsupported_dtype
from trainer.envs.compiler.obstacles import Obstacle, unsupported
from trainer.envs.compiler.translator.context import Context
from trainer.envs.compiler.types import NUMBER_KINDS, NUMPY_KINDS, Known, Number, Value, known

UFUNCS = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    operator.abs: np.absolute,
}
_RELATIONS = {  # of whole numbers, and of floats
    np.less: ("slt", "olt"),
    np.less_equal: ("sle", "ole"),
    np.greater: ("sgt", "ogt"),
    np.greater_equal: ("sge", "oge"),
    np.equal: ("eq", "oeq"),
    np.not_equal: ("ne", "une"),
}
_ARITHMETIC = {np.add: "add", np.subtract: "sub", np.multiply: "mul"}
_BITWISE = {np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"}
_LOGICAL = {np.logical_and: "and", np.logical_or: "or", np.logical_xor: "xor"}
_EXACT = {np.sqrt: "sqrt", np.absolute: "fabs", np.floor: "floor", np.ceil: "ceil", np.rint: "rint"}
TOO_LARGE = "a whole number needs more than 64 bits"
_PURE = "nounwind willreturn memory(none) nobuiltin"


def as_number(ctx: Context, value: Value) -> Value | None:
    """A value as a `Number`, or None if it is not one. An IntEnum's member is one."""
    if isinstance(value.type, Known):
        constant = value.type.value
        if type(constant) in NUMBER_KINDS:
            return ctx.materialize(value)
        for kind in (int, float):
            if isinstance(constant, kind):
                return ctx.materialize(known(kind(constant)))
    return value if isinstance(value.type, Number) else None


def as_index(ctx: Context, value: Value) -> Int:
    """A whole number, as `operator.index` would take it."""
    number = as_number(ctx, value)
    if number is None or number.type.is_float or number.type.kind is np.bool_:
        ctx.throw(TypeError, "a whole number is needed here")
    word = number.words[0]
    return word if word.startswith("%") else int(word)


def integer(operand: Int, kind: type = int) -> Value:
    return known(kind(operand)) if isinstance(operand, int) else Value(Number(kind), (operand,))


def boolean(ctx: Context, bit: Bit, kind: type = bool) -> Value:
    if isinstance(bit, bool):
        return known(kind(bit))
    return Value(Number(kind), (ctx.code.get(f"zext i1 {bit} to i64"),))


def is_nonzero(ctx: Context, number: Value) -> str:
    test = "fcmp une double {}, 0.0" if number.type.is_float else "icmp ne i64 {}, 0"
    return ctx.code.get(test.format(number.words[0]))


def dtype_of(spec: Any) -> np.dtype:
    dtype = np.dtype(spec)
    if dtype.type not in NUMPY_KINDS:
        raise unsupported_dtype(dtype)
    return dtype


def llvm_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


def _narrow(ctx: Context, word: str, dtype: np.dtype) -> str:
    """A word as the LLVM type in which an array of this dtype holds it."""
    if dtype.itemsize == 8:
        return word
    instruction = "fptrunc double" if dtype.kind == "f" else "trunc i64"
    return ctx.code.get(f"{instruction} {word} to {llvm_type(dtype)}")


def _widen(ctx: Context, operand: str, dtype: np.dtype) -> str:
    if dtype.itemsize == 8:
        return operand
    instruction = {"f": "fpext", "i": "sext"}.get(dtype.kind, "zext")
    word = "double" if dtype.kind == "f" else "i64"
    return ctx.code.get(f"{instruction} {llvm_type(dtype)} {operand} to {word}")


def _check_unsigned(ctx: Context, word: str, dtype: np.dtype) -> None:
    """A uint64 is compiled only where an int64 would hold it too."""
    if dtype == np.uint64:
        ctx.require(ctx.code.compare("sge", word, 0), None, "a uint64 wraps around below zero")


def _rounded(ctx: Context, word: str, dtype: np.dtype) -> Value:
    """A word as a scalar of this dtype: wrapped around, or rounded to float32."""
    _check_unsigned(ctx, word, dtype)
    return Value(Number(dtype.type), (_widen(ctx, _narrow(ctx, word, dtype), dtype),))


def load_element(ctx: Context, dtype: np.dtype, pointer: str) -> Value:
    operand = ctx.code.read(llvm_type(dtype), pointer)
    _check_unsigned(ctx, operand, dtype)
    return Value(Number(dtype.type), (_widen(ctx, operand, dtype),))


def store_element(ctx: Context, number: Value, dtype: np.dtype, pointer: str) -> None:
    word = cast(ctx, number, dtype).words[0]
    ctx.code.write(llvm_type(dtype), _narrow(ctx, word, dtype), pointer)


def to_float(ctx: Context, number: Value) -> str:
    word = number.words[0]
    return word if number.type.is_float else ctx.code.get(f"sitofp i64 {word} to double")


def to_int(ctx: Context, number: Value, bits: int = 64) -> str:
    """The whole part of a number."""
    word = number.words[0]
    if not number.type.is_float:
        return word
    fits = ctx.code.get(f"fcmp olt double {llvm(ctx, 'fabs', word)}, {_power_of_two(bits - 1)}")
    ctx.require(fits, None, "a NaN, an infinity or a huge float is made a whole number")
    return ctx.code.get(f"fptosi double {word} to i64")


def _power_of_two(exponent: int) -> str:
    return float_literal(2.0**exponent)


def cast(ctx: Context, number: Value, dtype: np.dtype) -> Value:
    """A number in another dtype, as by `astype`."""
    if number.type.kind is dtype.type:
        return number
    if dtype.kind == "b":
        return boolean(ctx, is_nonzero(ctx, number), np.bool_)
    if dtype.kind == "f":
        return _rounded(ctx, to_float(ctx, number), dtype)
    bits = 64 if np.iinfo(dtype).max >= 2**31 else 32
    return _rounded(ctx, to_int(ctx, number, bits), dtype)


def cast_strictly(ctx: Context, number: Value, dtype: np.dtype) -> Value:
    """As `cast`, for a scalar that goes into an array. There NumPy lets few wrap around."""
    if dtype.kind in "iu" and not np.can_cast(number.type.kind, dtype):
        word, limits, code = to_int(ctx, number), np.iinfo(dtype), ctx.code
        fits = code.both(
            code.compare("sge", word, limits.min),
            code.compare("sle", word, min(limits.max, 2**63 - 1)),
        )
        error = None if number.type.kind in NUMPY_KINDS else OverflowError
        ctx.require(fits, error, f"{{}} is out of bounds for {dtype}", word)
    return cast(ctx, number, dtype)


def llvm(ctx: Context, name: str, *words: str) -> str:
    """Call one of LLVM's exact functions of doubles."""
    return ctx.code.call("double", f"llvm.{name}.f64", *(f"double {word}" for word in words))


def libm(ctx: Context, name: str, *words: str, word: str = "double") -> str:
    """Call the C library, under a name that LLVM does not know and so cannot approximate."""
    ctx.found.addresses[f"libm.{name}"] = numpy_code.c_library(name)
    arguments = (f"{word} {operand}" for operand in words)
    return ctx.code.call(word, f"libm.{name}", *arguments, attributes=_PURE)


# Operators


def operate(ctx: Context, op: Any, *numbers: Value) -> Value:
    """An operator on one or two numbers."""
    ufunc = UFUNCS[op]
    kinds = [number.type.kind for number in numbers]
    if NUMPY_KINDS.isdisjoint(kinds):
        if float in kinds:
            return _python_floats(ctx, ufunc, *numbers)
        return _python_integers(ctx, ufunc, *numbers)
    if ufunc is np.power:  # NumPy's scalars call the C library, unless both must be promoted.
        dtype = resolve(ctx, ufunc, kinds)[-1]
        if dtype == np.float64 and np.float64 in kinds:
            return Value(Number(np.float64), (_float_power(ctx, *numbers),))
        if dtype == np.float32 and np.float32 in kinds:
            operands = (_narrow(ctx, to_float(ctx, number), dtype) for number in numbers)
            result = libm(ctx, "powf", *operands, word="float")
            return Value(Number(dtype.type), (_widen(ctx, result, dtype),))
    return apply(ctx, ufunc, *numbers)


def _float_power(ctx: Context, base: Value, exponent: Value) -> str:
    """The C library's `pow`, which most squares do without.

    It errs by under 0.52 of the last place. So it gives `x * x`, unless the true square lies nearly
    halfway between two floats.
    """
    code, x = ctx.code, to_float(ctx, base)

    def called() -> Value:
        return Value(Number(float), (libm(ctx, "pow", x, to_float(ctx, exponent)),))

    if exponent.words[0] not in ("2", float_literal(2.0)):
        return called().words[0]
    square = code.get(f"fmul double {x}, {x}")
    error = llvm(ctx, "fma", x, x, code.get(f"fneg double {square}"))
    moved = llvm(ctx, "fma", error, float_literal(0.5 / 0.48), square)
    is_clear = code.get(f"fcmp oeq double {moved}, {square}")
    is_normal = code.get(f"fcmp ogt double {square}, {_power_of_two(-900)}")
    product = Value(Number(float), (square,))
    return ctx.branch(code.both(is_clear, is_normal), lambda: product, called).words[0]


def _python_integers(ctx: Context, ufunc: np.ufunc, *numbers: Value) -> Value:
    code = ctx.code
    a, b = numbers[0].words[0], numbers[-1].words[0]
    if ufunc in _RELATIONS:
        return boolean(ctx, code.compare(_RELATIONS[ufunc][0], a, b))
    if ufunc in _BITWISE:
        kind = bool if all(number.type.kind is bool for number in numbers) else int
        return integer(code.get(f"{_BITWISE[ufunc]} i64 {a}, {b}"), kind)
    if ufunc in _ARITHMETIC:
        return integer(_checked(ctx, _ARITHMETIC[ufunc], a, b))
    if ufunc in (np.negative, np.absolute):
        keeps = ufunc is np.absolute and code.compare("sge", a, 0)
        return integer(code.select(keeps, a, _checked(ctx, "sub", 0, a)))
    if ufunc in (np.positive, np.invert):
        return integer(code.get(f"xor i64 {a}, {0 if ufunc is np.positive else -1}"))
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        ctx.require(code.compare("ne", b, 0), ZeroDivisionError, "division by zero")
        if ufunc is np.divide:
            x, y = (_exact_float(ctx, number) for number in numbers)
            return Value(Number(float), (code.get(f"fdiv double {x}, {y}"),))
        return integer(_floor_division(ctx, a, b)[ufunc is np.remainder])
    if ufunc is np.power:
        is_negative = int(b) < 0 if b[0] != "%" else code.compare("slt", b, 0)
        return ctx.branch(
            is_negative,
            lambda: _python_floats(ctx, ufunc, *numbers),
            lambda: integer(_integer_power(ctx, a, b)),
        )
    ctx.require(code.compare("sge", b, 0), ValueError, "negative shift count")
    count = code.smaller(b, 63)
    if ufunc is np.right_shift:
        return integer(code.get(f"ashr i64 {a}, {count}"))
    shifted = code.get(f"shl i64 {a}, {count}")
    is_whole = code.compare("eq", code.get(f"ashr i64 {shifted}, {count}"), a)
    ctx.require(code.both(is_whole, code.compare("slt", b, 63)), None, TOO_LARGE)
    return integer(shifted)


def _checked(ctx: Context, instruction: str, a: Int, b: Int) -> str:
    code = ctx.code
    pair = code.call("{i64, i1}", f"llvm.s{instruction}.with.overflow.i64", f"i64 {a}", f"i64 {b}")
    ctx.require(code.negate(code.get(f"extractvalue {{i64, i1}} {pair}, 1")), None, TOO_LARGE)
    return code.get(f"extractvalue {{i64, i1}} {pair}, 0")


def _integer_power(ctx: Context, base: str, exponent: str) -> str:
    overflowed = ctx.code.scratch(8)
    result = ctx.code.call(
        "i64", "own.power", f"i64 {base}", f"i64 {exponent}", f"ptr {overflowed}"
    )
    ctx.require(ctx.code.compare("eq", ctx.code.read("i64", overflowed), 0), None, TOO_LARGE)
    return result


def _floor_division(ctx: Context, a: str, b: Int) -> tuple[Int, Int]:
    """The quotient and the remainder, by a divisor that is not 0."""
    code = ctx.code
    fits = code.either(code.compare("ne", a, -(2**63)), code.compare("ne", b, -1))
    ctx.require(fits, None, TOO_LARGE)
    quotient, rest = code.get(f"sdiv i64 {a}, {b}"), code.get(f"srem i64 {a}, {b}")
    signs_differ = code.compare("slt", code.get(f"xor i64 {rest}, {b}"), 0)
    adjusts = code.both(code.compare("ne", rest, 0), signs_differ)
    return (
        code.select(adjusts, code.add(quotient, -1), quotient),
        code.select(adjusts, code.add(rest, b), rest),
    )


def _exact_float(ctx: Context, number: Value) -> str:
    """A number as a double, where Python would not have rounded it."""
    word = to_float(ctx, number)
    if not number.type.is_float:
        fits = ctx.code.get(f"fcmp olt double {llvm(ctx, 'fabs', word)}, {_power_of_two(53)}")
        ctx.require(fits, None, "a whole number of over 53 bits is divided or compared as a float")
    return word


def _python_floats(ctx: Context, ufunc: np.ufunc, *numbers: Value) -> Value:
    code = ctx.code
    if ufunc in _RELATIONS:
        a, b = (_exact_float(ctx, number) for number in numbers)
        return boolean(ctx, code.get(f"fcmp {_RELATIONS[ufunc][1]} double {a}, {b}"))
    words = [to_float(ctx, number) for number in numbers]
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        is_allowed = code.get(f"fcmp une double {words[1]}, 0.0")
        ctx.require(is_allowed, ZeroDivisionError, "float division by zero")
    if ufunc is np.power:
        result = _float_power(ctx, *numbers)
        require_finite(ctx, result, words, None, "a power is infinite or complex")
    elif ufunc in (*_BITWISE, np.invert, np.left_shift, np.right_shift):
        ctx.throw(TypeError, "this operator needs whole numbers")
    else:
        result = _compute(ctx, ufunc, words, [np.dtype(float)] * (len(words) + 1))
    return Value(Number(float), (result,))


def is_finite(ctx: Context, word: str) -> str:
    return ctx.code.get(f"fcmp olt double {llvm(ctx, 'fabs', word)}, {float_literal(math.inf)}")


def require_finite(ctx: Context, result: str, words: list[str], error: Any, message: str) -> None:
    """Fail where finite arguments have given a result that is not, as Python does."""
    is_allowed: Bit = is_finite(ctx, result)
    for word in words:
        is_allowed = ctx.code.either(is_allowed, ctx.code.negate(is_finite(ctx, word)))
    ctx.require(is_allowed, error, message)


# NumPy's universal functions


def resolve(ctx: Context, ufunc: np.ufunc, kinds: list[type]) -> tuple[np.dtype, ...]:
    """The dtypes in which NumPy computes: one for each argument, and last the result's."""
    if ufunc.nout != 1 or ufunc.signature:
        raise unsupported(ufunc)
    is_weak = len(kinds) > 1 and not NUMPY_KINDS.isdisjoint(kinds)
    given = [kind if is_weak and kind in (int, float) else np.dtype(kind) for kind in kinds]
    try:
        dtypes = ufunc.resolve_dtypes((*given, None))
    except TypeError as error:
        ctx.throw(TypeError, str(error).replace("{", "(").replace("}", ")"))
    if ufunc in _RELATIONS and all(np.dtype(kind).kind in "iu" for kind in kinds):
        return np.dtype(np.int64), np.dtype(np.int64), np.dtype(bool)
    return tuple(map(dtype_of, dtypes))


def apply(ctx: Context, ufunc: np.ufunc, *numbers: Value) -> Value:
    """A universal function of scalars."""
    dtypes = resolve(ctx, ufunc, [number.type.kind for number in numbers])
    words = [
        (cast_strictly if number.type.kind is int else cast)(ctx, number, dtype).words[0]
        for number, dtype in zip(numbers, dtypes, strict=False)
    ]
    return Value(Number(dtypes[-1].type), (_compute(ctx, ufunc, words, list(dtypes)),))


def _compute(ctx: Context, ufunc: np.ufunc, words: list[str], dtypes: list[np.dtype]) -> str:
    code, dtype = ctx.code, dtypes[0]
    a, b = words[0], words[-1]
    is_float = dtype.kind == "f"
    bit: Bit | None = None
    if ufunc in _RELATIONS:
        compare = "fcmp {1} double" if is_float else "icmp {0} i64"
        bit = code.get(f"{compare.format(*_RELATIONS[ufunc])} {a}, {b}")
    elif ufunc in (*_LOGICAL, np.logical_not):
        x, y = (is_nonzero(ctx, Value(Number(dtype.type), (word,))) for word in (a, b))
        bit = code.get(f"{_LOGICAL[ufunc]} i1 {x}, {y}") if ufunc in _LOGICAL else code.negate(x)
    elif ufunc is np.isfinite and is_float:
        bit = is_finite(ctx, a)
    elif ufunc is np.isnan and is_float:
        bit = code.get(f"fcmp uno double {a}, {a}")
    if bit is not None:
        return code.get(f"zext i1 {bit} to i64")

    if ufunc is np.square:
        ufunc = np.multiply
    result = (_float_function if is_float else _integer_function)(ctx, ufunc, a, b, dtype)
    if result is None:
        return _numpy_loop(ctx, ufunc, words, dtypes)
    return _rounded(ctx, str(result), dtype).words[0]


def _float_function(ctx: Context, ufunc: Any, a: str, b: str, dtype: np.dtype) -> Int | None:
    """For these, float32's result is float64's, rounded."""
    code = ctx.code
    if ufunc in _ARITHMETIC or ufunc is np.divide:
        return code.get(f"f{_ARITHMETIC.get(ufunc, 'div')} double {a}, {b}")
    if ufunc in _EXACT:
        return llvm(ctx, _EXACT[ufunc], a)
    if ufunc in (np.negative, np.positive):
        return code.get(f"fneg double {a}") if ufunc is np.negative else a
    if ufunc in (np.maximum, np.minimum):
        wins = code.get(f"fcmp {'ogt' if ufunc is np.maximum else 'olt'} double {a}, {b}")
        return code.select(code.either(wins, code.get(f"fcmp uno double {a}, {a}")), a, b, "double")
    if ufunc is np.sign:
        is_above, is_below = (code.get(f"fcmp {test} double {a}, 0.0") for test in ("ogt", "olt"))
        zero = code.get(f"fadd double {a}, 0.0")  # or a NaN
        return code.select(is_above, "1.0", code.select(is_below, "-1.0", zero, "double"), "double")
    if ufunc in (np.sin, np.cos) and dtype.itemsize == 8:  # which NumPy leaves to the C library
        return libm(ctx, ufunc.__name__, a)
    return None


def _integer_function(ctx: Context, ufunc: Any, a: str, b: str, dtype: np.dtype) -> Int | None:
    code = ctx.code
    if dtype.kind == "b":
        ufunc = {np.add: np.maximum, np.multiply: np.minimum}.get(ufunc, ufunc)
    if ufunc in _ARITHMETIC or ufunc in _BITWISE:
        return code.get(f"{(_ARITHMETIC | _BITWISE)[ufunc]} i64 {a}, {b}")
    if ufunc in (np.maximum, np.minimum):
        return code.larger(a, b) if ufunc is np.maximum else code.smaller(a, b)
    if ufunc is np.negative:
        return code.subtract(0, a)
    if ufunc is np.absolute:
        return code.larger(a, code.subtract(0, a))
    if ufunc is np.invert:
        return code.get(f"xor i64 {a}, {1 if dtype.kind == 'b' else -1}")
    if ufunc is np.sign:
        return code.smaller(code.larger(a, -1), 1)
    if ufunc in (np.floor_divide, np.remainder):
        is_zero = code.compare("eq", b, 0)
        results = _floor_division(ctx, a, code.select(is_zero, 1, b))
        return code.select(is_zero, 0, results[ufunc is np.remainder])
    if ufunc is np.power:
        message = "integers to negative integer powers are not allowed"
        ctx.require(code.compare("sge", b, 0), ValueError, message)
        return code.call("i64", "own.power", f"i64 {a}", f"i64 {b}", f"ptr {code.scratch(8)}")
    return None


def _numpy_loop(ctx: Context, ufunc: np.ufunc, words: list[str], dtypes: list[np.dtype]) -> str:
    """Have NumPy's own inner loop compute one element."""
    cells = [ctx.code.scratch(64) for _ in dtypes]  # apart, or its vector code is not used
    for word, dtype, cell in zip(words, dtypes, cells, strict=False):
        ctx.code.write(llvm_type(dtype), _narrow(ctx, word, dtype), cell)
    call_loop(ctx, ufunc, dtypes, cells, [1], [dtype.itemsize for dtype in dtypes])
    return load_element(ctx, dtypes[-1], cells[-1]).words[0]


def call_loop(
    ctx: Context,
    ufunc: np.ufunc,
    dtypes: list[np.dtype],
    pointers: list[str],
    sizes: list[Int],
    strides: list[Int],
) -> None:
    """Call a universal function's inner loop, as NumPy would."""
    characters = "".join(dtype.char for dtype in dtypes)
    signature = f"{characters[:-1]}->{characters[-1]}"
    if signature not in ufunc.types:
        raise Obstacle(f"`{ufunc.__name__}` of {dtypes[0]} is not compiled", "Give it floats.")
    address, extra = numpy_code.inner_loop(ufunc, signature)
    name = f"loop.{ufunc.__name__}.{characters.replace('?', '_')}"
    while ctx.found.addresses.setdefault(name, address) != address:  # another library's
        name += "_"
    data = "null"
    if extra:
        data = f"@{name}.data"
        ctx.found.addresses[data[1:]] = extra
        ctx.found.declarations[data] = f"{data} = external global i8"
    tables = []
    for word, operands in (("ptr", pointers), ("i64", sizes), ("i64", strides)):
        tables.append(ctx.code.scratch(8 * len(operands)))
        for place, operand in enumerate(operands):
            ctx.code.write(word, operand, tables[-1], 8 * place)
    ctx.code.call("void", name, *(f"ptr {table}" for table in (*tables, data)))
