"""Exponentials, logarithms, powers and trigonometry on vectors. All of them pass a NaN on.

For float32 they are polynomials, right to a few bits. For float64 they call the C library.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from trainer.accelerate.compiler.arithmetic import Arithmetic, like
from trainer.accelerate.compiler.ir import Vector
from trainer.accelerate.graph import FLOAT32, FLOAT64, FLOAT64_FUNCTIONS

_ROUNDER = 1.5 * 2**23  # adding it leaves a float32 no bits for a fraction
_LN2_HIGH = 355 / 512  # few bits, so that a product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = round(math.pi * 2**28) / 2**28  # likewise, for a product with a number of half turns
_PI_LOW = (math.pi - _PI_HIGH) + math.sin(math.pi)  # the sine is what math.pi lacks of π
_LARGEST_ANGLE = 1e6  # beyond it, the C library takes whole turns off
# The fit of this degree to tanh x / x on [0, 9] whose largest relative error is least: 2e-8.
_TANH_NUMERATOR = (1.0, 0.133839756, 0.00349899009, 2.06611639e-05, 1.3419684e-08)
_TANH_DENOMINATOR = (1.0, 0.46717298, 0.0258901846, 0.000329102855, 7.80467303e-07)


class Functions(Arithmetic):
    """`Arithmetic`, and the functions that are built from it."""

    def apply(self, op: str, x: Vector, *others: Any) -> Vector:
        if x.dtype == FLOAT64 and op in FLOAT64_FUNCTIONS:
            return self._intrinsic(op.lower(), x, *others)
        return super().apply(op, x, *others)

    def _exp(self, x: Vector) -> Vector:
        """eˣ, with 2ⁿ in two factors, so that the largest and smallest floats are reached."""
        n, rest = self._split_exponent(self._min(self._max(x, -104), 89))
        half = self._shift_right(n, 1)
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
        """x P(x²) / Q(x²), held within ±1, which it passes by |x| = 9.25."""
        x = self._min(self._max(x, -9.25), 9.25)
        below = self._polynomial(self.apply("Mul", x, x), _TANH_DENOMINATOR)
        ratio = self.apply("Div", self._odd_polynomial(x, _TANH_NUMERATOR), below)
        return self._min(self._max(ratio, -1), 1)

    def _log(self, x: Vector) -> Vector:
        return self._logarithm(x, FLOAT32, terms=5)

    def _log2(self, x: Vector) -> Vector:
        """The logarithm to base 2, which is exact for a power of two."""
        n, m = self._split_mantissa(x)
        near = self._small_log1p(self.apply("Sub", m, 1), terms=5)
        return self._log_edges(x, self.multiply_add(near, 1 / math.log(2), self.cast(n, x.dtype)))

    def _logarithm(self, x: Vector, dtype: np.dtype, terms: int) -> Vector:
        """n log 2 + log m for a float32, computed in `dtype`."""
        n, m = self._split_mantissa(x)
        near = self._small_log1p(self.cast(self.apply("Sub", m, 1), dtype), terms)
        return self._log_edges(x, self.multiply_add(self.cast(n, dtype), math.log(2), near))

    def _log_edges(self, x: Vector, result: Vector) -> Vector:
        """`result`, put right where x is not a positive finite number."""
        result = self._where(self.apply("Equal", x, math.inf), like(result, math.inf), result)
        edge = self._where(self.apply("Equal", x, 0), like(result, -math.inf), math.nan)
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
        return self._odd_polynomial(s, [2 / (2 * k + 1) for k in range(terms)])

    def _pow(self, x: Vector, y: Vector) -> Vector:
        """exp(y log |x|), with the product in float64 and the special cases of C's pow."""
        size = self._abs(x)
        power = self.apply("Mul", self._logarithm(size, FLOAT64, terms=6), self.cast(y, FLOAT64))
        power = self._min(self._max(power, -110), 90)
        high = self.cast(power, FLOAT32)
        low = self.cast(self.apply("Sub", power, self.cast(high, FLOAT64)), FLOAT32)
        result = self.apply("Mul", self._exp(high), self.apply("Add", low, 1))

        is_whole = self._is_whole(y)
        is_unit = self.apply("And", self.apply("Equal", size, 1), is_whole)
        is_one = self.apply("Or", self.apply("Equal", x, 1), self.apply("Equal", y, 0))
        result = self._where(self.apply("Or", is_one, is_unit), like(x, 1), result)
        is_odd = self.apply("And", is_whole, self._not(self._is_whole(self.apply("Mul", y, 0.5))))
        result = self._where(is_odd, self.apply("CopySign", result, x), result)
        is_negative = self.apply(
            "And", self.apply("Less", x, 0), self.apply("Less", size, math.inf)
        )
        is_complex = self.apply("And", is_negative, self._not(is_whole))
        return self._where(is_complex, like(x, math.nan), result)

    def _is_whole(self, x: Vector) -> Vector:
        return self.apply("Equal", self.apply("Floor", x), x)

    def _sin(self, x: Vector) -> Vector:
        return self._sinusoid(x, "sin", half_turns=0)

    def _cos(self, x: Vector) -> Vector:
        return self._sinusoid(x, "cos", half_turns=0.5)

    def _sinusoid(self, x: Vector, name: str, half_turns: float) -> Vector:
        """(−1)ⁿ sin r, where x + `half_turns` π = n π + r, and r is found in float64."""
        wide = self.cast(x, FLOAT64)
        rounded = self.apply("Add", self.multiply_add(wide, 1 / math.pi, half_turns), 1.5 * 2**52)
        turns = self.apply("Sub", self.apply("Sub", rounded, 1.5 * 2**52), half_turns)
        r = self.multiply_add(turns, -_PI_LOW, self.multiply_add(turns, -_PI_HIGH, wide))
        series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
        sine = self._odd_polynomial(self.cast(r, FLOAT32), series)
        sine = self._min(self._max(sine, -1), 1)
        n = self.cast(self._bits(rounded, np.int64), np.dtype(np.int32))
        sign = self.apply("Mul", n, -(2**31))
        result = self._bits(self.apply("Xor", self._bits(sine, np.int32), sign), FLOAT32)
        is_huge = self.apply("Greater", self._abs(x), _LARGEST_ANGLE)
        return self._f.rarely(is_huge, lambda: self._intrinsic(name, x), result)

    def _atan2(self, y: Vector, x: Vector) -> Vector:
        """The angle of (x, y), found in the first octant and then mirrored."""
        across, up = self._abs(x), self._abs(y)
        low, high = self._min(across, up), self._max(across, up)
        slope = self._where(
            self.apply("Equal", low, high), like(x, 1), self.apply("Div", low, high)
        )
        slope = self._where(self.apply("Equal", high, 0), high, slope)
        angle = self._odd_polynomial(slope, _fitted(_atan_over_root, 0, 1, degree=9))
        is_steep = self.apply("Greater", up, across)
        angle = self._where(is_steep, self.multiply_add(angle, -1, math.pi / 2), angle)
        is_left = self.apply("Less", self._bits(x, np.int32), 0)
        angle = self._where(is_left, self.multiply_add(angle, -1, math.pi), angle)
        return self.apply("CopySign", angle, y)

    def _erf(self, x: Vector) -> Vector:
        """An odd polynomial within ±1, and beyond that 1 − exp(a polynomial)."""
        size = self._abs(x)
        near = self._odd_polynomial(x, _fitted(_erf_over_root, 0, 1, degree=6))
        beyond = self.apply("Sub", self._min(size, 4), 1)
        tail = self._small_expm1(self._polynomial(beyond, _fitted(_log_erfc_from_one, 0, 3, 8)))
        return self._where(self.apply("Less", size, 1), near, self.apply("CopySign", tail, x))

    def _fmod(self, x: Vector, y: Vector) -> Vector:
        """The remainder with the sign of x. It is exact in float64 unless the quotient is huge."""
        if x.dtype != FLOAT32:
            return self.apply("Remainder", x, y)
        a, b = self.cast(x, FLOAT64), self.cast(y, FLOAT64)
        quotient = self.apply("Trunc", self.apply("Div", a, b))
        rest = self.cast(self.apply("Sub", a, self.apply("Mul", quotient, b)), FLOAT32)
        is_huge = self.apply("Greater", self._abs(quotient), 2**24)
        is_hard = self.apply("Or", is_huge, self.apply("Equal", self._abs(y), math.inf))
        usual = self.apply("CopySign", rest, x)
        return self._f.rarely(is_hard, lambda: self.apply("Remainder", x, y), usual)

    def _roundtobfloat16(self, x: Vector) -> Vector:
        """The nearest float32 whose lower 16 bits are zero. Ties go to the even one."""
        bits = self._bits(x, np.int32)
        half = self.apply("Add", self.apply("And", self._shift_right(bits, 16), 1), 0x7FFF)
        rounded = self.apply("And", self.apply("Add", bits, half), -(1 << 16))
        return self._where(self.apply("Equal", x, x), self._bits(rounded, FLOAT32), x)

    def _split_mantissa(self, x: Vector) -> tuple[Vector, Vector]:
        """n and m, where x = 2ⁿ m and √½ ≤ m < √2."""
        bits = self._bits(x, np.int32)
        n = self._shift_right(self.apply("Sub", bits, np.float32(0.5**0.5).view(np.int32)), 23)
        return n, self._bits(self.apply("Sub", bits, self.apply("Mul", n, 1 << 23)), FLOAT32)

    def _split_exponent(self, x: Vector) -> tuple[Vector, Vector]:
        """n and eʳ − 1, where x = n log 2 + r and |r| ≤ ½ log 2."""
        rounded = self.multiply_add(x, 1 / math.log(2), _ROUNDER)
        whole = self.apply("Sub", rounded, _ROUNDER)
        r = self.multiply_add(whole, -_LN2_LOW, self.multiply_add(whole, -_LN2_HIGH, x))
        series = self._polynomial(r, [1 / math.factorial(k) for k in range(1, 8)])
        n = self.apply("Sub", self._bits(rounded, np.int32), np.float32(_ROUNDER).view(np.int32))
        return n, self.apply("Mul", r, series)

    def _power_of_two(self, n: Vector) -> Vector:
        return self._bits(self.apply("Mul", self.apply("Add", n, 127), 1 << 23), FLOAT32)

    def _polynomial(self, x: Vector, coefficients: Sequence[float]) -> Vector:
        total = like(x, coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.multiply_add(total, x, coefficient)
        return total

    def _odd_polynomial(self, x: Vector, coefficients: Sequence[float]) -> Vector:
        """x times a polynomial in x²."""
        return self.apply("Mul", x, self._polynomial(self.apply("Mul", x, x), coefficients))

    def _shift_right(self, n: Vector, places: int) -> Vector:
        return self._f.vector(f"ashr {n}, {like(n, places).name}", n)

    def _bits(self, x: Vector, dtype: Any) -> Vector:
        result = x._replace(dtype=np.dtype(dtype))
        return self._f.vector(f"bitcast {x} to {result.type}", result)


@functools.cache
def _fitted(fn: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that meets `fn` at the Chebyshev points of a range."""
    fit = Chebyshev.interpolate(np.vectorize(fn), degree, [low, high])
    return [float(number) for number in fit.convert(kind=Polynomial).coef.real]


def _atan_over_root(square: float) -> float:
    return math.atan(square**0.5) / square**0.5


def _erf_over_root(square: float) -> float:
    return math.erf(square**0.5) / square**0.5


def _log_erfc_from_one(x: float) -> float:
    return math.log(math.erfc(1 + x))
