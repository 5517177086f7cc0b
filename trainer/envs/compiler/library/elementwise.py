"""NumPy's functions of each element that are not universal functions."""

from typing import Any

import numpy as np

from trainer.envs.compiler.library import lists, shapes
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import arrays


@replaces()
def only_element(a: Any) -> Any:
    if a.size != 1:
        raise ValueError("the truth value of an array of {} elements is ambiguous", a.size)
    return shapes.flat(a)[0]


@replaces()
def written_to(out: Any, result: Any) -> Any:
    """An array, once it holds the result of an operation in place."""
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError("the result cannot be cast to the dtype of the array that it is written to")
    arrays.copy_into(out, result)
    return out


@replaces()
def strong(a: Any) -> Any:
    """A Python number as NumPy's, and a sequence as an array."""
    if isinstance(a, (np.ndarray, np.generic)):
        return a
    if isinstance(a, (int, float)):
        return np.float64(a) if isinstance(a, float) else np.asarray(a)[()]
    return np.asarray(a)


@replaces(np.clip, np.ndarray.clip, np.generic.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    found = _clipped(strong(a), a_min if min is None else min, a_max if max is None else max)
    return found if out is None else written_to(out, found)


@replaces()
def _clipped(a: Any, low: Any, high: Any) -> Any:
    if a.dtype.kind in "iu" and a.dtype != np.int64:  # NumPy drops a bound beyond the dtype's.
        low = max(low, np.iinfo(a.dtype).min) if type(low) is int else low
        high = min(high, np.iinfo(a.dtype).max) if type(high) is int else high
    if low is None or high is None:
        return +a if low is high else np.minimum(a, high) if low is None else np.maximum(a, low)
    return arrays.clipped(a, low, high)


@replaces(np.round, np.around, np.ndarray.round, np.generic.round)
def around(a: Any, decimals: Any = 0) -> Any:
    a = strong(a)
    if a.dtype.kind != "f":
        return a.copy() if decimals >= 0 else around(a.astype(float), decimals).astype(a.dtype)
    if decimals == 0:
        return np.rint(a)
    scale = 10.0 ** abs(int(decimals))
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@replaces(np.isclose)
def is_close(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    x = a if isinstance(a, (int, float)) else strong(a)
    y = (b if isinstance(b, (int, float)) else strong(b)) * 1.0
    return (np.less_equal(abs(x - y), atol + rtol * abs(y)) & np.isfinite(y)) | (x == y)


@replaces(np.allclose)
def all_close(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> bool:
    return bool(np.all(is_close(a, b, rtol, atol)))


@replaces(np.array_equal)
def array_equal(a1: Any, a2: Any) -> bool:
    if a1 is None or a2 is None:
        return a1 is None and a2 is None
    a, b = np.asarray(a1), np.asarray(a2)
    return a.shape == b.shape and bool(np.all(a == b))


@replaces(np.nan_to_num)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    found = np.array(x)
    if found.dtype.kind == "f":
        largest = np.finfo(found.dtype).max
        elements = shapes.flat(found)
        for i, element in enumerate(elements):
            if np.isnan(element):
                elements[i] = nan
            elif element == np.inf:
                elements[i] = largest if posinf is None else posinf
            elif element == -np.inf:
                elements[i] = -largest if neginf is None else neginf
    return found[()] if found.ndim == 0 else found


@replaces(np.interp)
def interpolate(x: Any, xp: Any, fp: Any) -> Any:
    x, xp, fp = np.asarray(x, float), np.asarray(xp, float), np.asarray(fp, float)
    if len(xp) != len(fp):
        raise ValueError("fp and xp are not of the same length")
    found = arrays.empty(x.shape, float)
    for position in np.ndindex(x.shape):
        point = x[position]
        i = lists.bisect_right(xp, point) - 1
        if np.isnan(point):
            found[position] = point
        elif i < 0 or i == len(xp) - 1 or xp[i] == point:
            found[position] = fp[max(i, 0)]
        else:
            found[position] = (fp[i + 1] - fp[i]) / (xp[i + 1] - xp[i]) * (point - xp[i]) + fp[i]
    return found[()] if x.ndim == 0 else found


@replaces(np.diff)
def diff(a: Any, *, axis: int = -1) -> Any:
    a = np.asarray(a)
    axis = shapes.axis_of(a, axis)
    later, earlier = a[shapes.along(axis, slice(1, None))], a[shapes.along(axis, slice(-1))]
    return later != earlier if a.dtype.kind == "b" else later - earlier


@replaces(np.outer)
def outer(a: Any, b: Any) -> Any:
    return shapes.flat(a)[:, None] * shapes.flat(b)


@replaces(np.cross)
def cross(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if a.shape[-1] == b.shape[-1] == 2:
        return np.asarray(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
    if not a.shape[-1] == b.shape[-1] == 3:
        raise ValueError("incompatible dimensions for cross product")
    pairs = (1, 2), (2, 0), (0, 1)
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


@replaces(np.polyval)
def polynomial(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    coefficients = np.asarray(p)
    found = np.zeros(x.shape, np.promote_types(x.dtype, coefficients.dtype))[()]
    for coefficient in coefficients:
        found = found * x + coefficient
    return found


@replaces(np.triu)
def upper_triangle(m: Any, k: Any = 0) -> Any:
    m = np.asarray(m)
    return np.where(_diagonal_numbers(m) >= k, m, np.zeros(1, m.dtype))


@replaces(np.tril)
def lower_triangle(m: Any, k: Any = 0) -> Any:
    m = np.asarray(m)
    return np.where(_diagonal_numbers(m) <= k, m, np.zeros(1, m.dtype))


def _diagonal_numbers(m: Any) -> Any:
    """For each place in a matrix, how far it is to the right of the main diagonal."""
    return shapes.positions(m.shape[-1]) - shapes.positions(m.shape[-2:][0])[:, None]
