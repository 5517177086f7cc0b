"""The same elements in another shape or order: views, and joining arrays."""

import math
from typing import Any

import numpy as np

from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import arrays
from trainer.envs.compiler.translator import builtin_rules as rules

_ALL = slice(None)


@replaces(np.ndarray.ndim, np.generic.ndim, np.ndim)
def ndim(a: Any) -> int:
    return len(np.shape(a))


@replaces(np.ndarray.size, np.generic.size, np.size)
def size(a: Any) -> int:
    return math.prod(np.shape(a))


@replaces()
def positions(count: int) -> Any:
    found = arrays.empty(count, np.int64)
    for i in range(count):
        found[i] = i
    return found


@replaces()
def axis_of(a: Any, axis: Any) -> int:
    """An axis, counted from the front."""
    if not rules.is_known(axis):
        raise Obstacle("an axis is known only while running", "Write an `if` for each axis.")
    if not -a.ndim <= axis < a.ndim:
        raise ValueError("axis {} is out of bounds for {} dimensions", axis, a.ndim)
    return int(axis) % a.ndim


def along(axis: int, index: Any) -> Any:
    """An index that selects along one axis."""
    return (_ALL,) * axis + (index,)


def resized(shape: Any, axis: int, size: Any) -> Any:
    return shape[:axis] + (size,) + shape[axis + 1 :]


# Views


@replaces(np.ravel, np.ndarray.ravel)
def flat(a: Any) -> Any:
    a = np.asarray(a)
    return a if a.ndim == 1 else arrays.reshaped(a, a.size)


@replaces(np.ndarray.flat)
def flat_iterator(a: Any) -> Any:
    return flat(a)


@replaces(np.ndarray.flatten, np.generic.flatten)
def flatten(a: Any) -> Any:
    return flat(np.array(a))


@replaces(np.ndarray.reshape, np.generic.reshape, np.reshape)
def reshape(a: Any, *shape: Any) -> Any:
    return arrays.reshaped(np.asarray(a), shape[0] if len(shape) == 1 else shape)


@replaces(np.ndarray.T, np.ndarray.transpose, np.transpose)
def transpose(a: Any, *order: Any, axes: Any = None) -> Any:
    a = np.asarray(a)
    if axes is None:
        axes = order[0] if len(order) == 1 else order
    return arrays.permuted(a, tuple(axes) if axes else tuple(range(a.ndim))[::-1])


@replaces(np.moveaxis)
def move_axis(a: Any, source: int, destination: int) -> Any:
    source, destination = axis_of(a, source), axis_of(a, destination)
    others = tuple(axis for axis in range(a.ndim) if axis != source)
    return arrays.permuted(a, others[:destination] + (source,) + others[destination:])


@replaces(np.swapaxes, np.ndarray.swapaxes)
def swap_axes(a: Any, axis1: int, axis2: int) -> Any:
    one, other = axis_of(a, axis1), axis_of(a, axis2)
    order = tuple(other if i == one else one if i == other else i for i in range(a.ndim))
    return arrays.permuted(a, order)


@replaces(np.expand_dims)
def expand_dims(a: Any, axis: int) -> Any:
    a = np.asarray(a)
    return a[along(axis_of(a[None], axis), None)]


@replaces(np.squeeze, np.ndarray.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    if axis is None:
        return a[tuple(0 if size == 1 else _ALL for size in a.shape) + (...,)]
    if a.shape[axis] != 1:
        raise ValueError("an axis of size {} cannot be squeezed out", a.shape[axis])
    return a[along(axis_of(a, axis), 0) + (...,)]


@replaces(np.atleast_1d)
def at_least_1d(a: Any) -> Any:
    return np.array(a, copy=False, ndmin=1)


@replaces(np.atleast_2d)
def at_least_2d(a: Any) -> Any:
    return np.array(a, copy=False, ndmin=2)


@replaces(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    m, back = np.asarray(m), slice(None, None, -1)
    return m[(back,) * m.ndim] if axis is None else m[along(axis_of(m, axis), back)]


@replaces(np.fliplr)
def flip_left_right(m: Any) -> Any:
    return flip(m, 1)


@replaces(np.flipud)
def flip_up_down(m: Any) -> Any:
    return flip(m, 0)


@replaces(np.rot90)
def rotate(m: Any, k: Any = 1) -> Any:
    m, k = np.asarray(m), k % 4
    if k == 0:
        return m[:]
    if k == 2:
        return flip(flip(m, 0), 1)
    return swap_axes(flip(m, 1), 0, 1) if k == 1 else flip(swap_axes(m, 0, 1), 1)


@replaces(np.diagonal, np.ndarray.diagonal)
def diagonal(a: Any, offset: Any = 0) -> Any:
    a = np.asarray(a)
    return arrays.diagonal_of(a[max(-offset, 0) :, max(offset, 0) :])


@replaces(np.diag)
def diag(v: Any) -> Any:
    v = np.asarray(v)
    if v.ndim == 2:
        return diagonal(v)
    found = np.zeros((len(v), len(v)), v.dtype)
    diagonal(found)[:] = v
    return found


@replaces(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    diagonal(a)[:] = val


@replaces(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    axis = axis_of(ary, axis)
    if np.ndim(indices_or_sections):
        cuts = (0, *indices_or_sections, ary.shape[axis])
    else:
        length, rest = divmod(ary.shape[axis], indices_or_sections)
        if rest:
            raise ValueError("array split does not result in an equal division")
        cuts = tuple(length * i for i in range(indices_or_sections + 1))
    return [ary[along(axis, slice(cuts[i], cuts[i + 1]))] for i in range(len(cuts) - 1)]


# Joining and repeating


@replaces(np.concatenate)
def concatenate(tup: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [np.asarray(part) if axis is not None else flat(part) for part in tup]
    if len(parts) == 0:
        raise ValueError("need at least one array to concatenate")
    if dtype is None:
        dtype = parts[0].dtype
        for part in parts:
            dtype = np.promote_types(dtype, part.dtype)
    return _joined(parts, parts[0], 0 if axis is None else axis, dtype)


@replaces()
def _joined(parts: Any, first: Any, axis: int, dtype: Any) -> Any:
    axis = axis_of(first, axis)
    length = sum(_length_along(part, first, axis) for part in parts)
    found = arrays.empty(resized(first.shape, axis, length), dtype)
    start = 0
    for part in parts:
        stop = start + _length_along(part, first, axis)
        arrays.copy_into(found[along(axis, slice(start, stop))], part)
        start = stop
    return found


@replaces()
def _length_along(part: Any, first: Any, axis: int) -> int:
    if part.ndim != first.ndim or resized(part.shape, axis, 0) != resized(first.shape, axis, 0):
        raise ValueError("the arrays differ in shape, apart from the axis along which they join")
    return part.shape[axis]


@replaces(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate((arr, values), axis)


@replaces(np.stack)
def stack(tup: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    found = concatenate([expand_dims(part, axis) for part in tup], axis, dtype=dtype)
    if out is None:
        return found
    out[...] = found
    return out


@replaces(np.hstack)
def horizontal_stack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [at_least_1d(part) for part in tup]
    return (
        concatenate(parts, 0, dtype=dtype)
        if parts[0].ndim == 1
        else concatenate(parts, 1, dtype=dtype)
    )


@replaces(np.vstack)
def vertical_stack(tup: Any, *, dtype: Any = None) -> Any:
    return concatenate([at_least_2d(part) for part in tup], dtype=dtype)


@replaces(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([part if np.ndim(part) == 2 else at_least_2d(part).T for part in tup], 1)


@replaces(np.dstack)
def depth_stack(tup: Any) -> Any:
    return concatenate([x if np.ndim(x) == 3 else at_least_2d(x)[:, :, None] for x in tup], 2)


@replaces(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    if axis is None:
        return reshape(roll(flat(a), shift, 0), a.shape)
    if isinstance(axis, tuple):
        for i, each in enumerate(axis):
            a = roll(a, shift[i] if np.ndim(shift) else shift, each)
        return a
    axis = axis_of(a, axis)
    cut = -int(shift) % max(a.shape[axis], 1)
    rest = a.shape[axis] - cut
    found = arrays.empty(a.shape, a.dtype)
    arrays.copy_into(found[along(axis, slice(rest))], a[along(axis, slice(cut, None))])
    arrays.copy_into(found[along(axis, slice(rest, None))], a[along(axis, slice(cut))])
    return found


@replaces(np.repeat, np.ndarray.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if axis is None:
        return repeat(flat(a), repeats, 0)
    a = np.asarray(a)
    axis = axis_of(a, axis)
    counts = np.broadcast_to(repeats, a.shape[axis])
    total = repeats * len(counts) if np.ndim(repeats) == 0 else counts.sum()
    found = arrays.empty(resized(a.shape, axis, total), a.dtype)
    place = 0
    for i, count in enumerate(counts):
        for _ in range(count):
            found[along(axis, place)] = a[along(axis, i)]
            place += 1
    return found


@replaces(np.tile)
def tile(A: Any, reps: Any) -> Any:
    reps = tuple(reps) if np.ndim(reps) else (reps,)
    a = np.array(A, ndmin=len(reps))
    reps = (1,) * (a.ndim - len(reps)) + reps
    found = arrays.empty(tuple(n * size for n, size in zip(reps, a.shape, strict=True)), a.dtype)
    for position in np.ndindex(found.shape):
        found[position] = a[tuple(i % size for i, size in zip(position, a.shape, strict=True))]
    return found


@replaces(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode != "constant" or np.ndim(constant_values):
        raise Obstacle("np.pad is compiled only with one constant", "Use np.concatenate.")
    a = np.asarray(array)
    widths = _pairs(pad_width, a.ndim)
    sizes = tuple(size + int(width[0]) + int(width[1]) for size, width in zip(a.shape, widths))  # noqa: B905
    found = np.full(sizes, constant_values, a.dtype)
    inside = tuple(slice(width[0], width[0] + size) for size, width in zip(a.shape, widths))  # noqa: B905
    found[inside] = a
    return found


def _pairs(widths: Any, count: int) -> Any:
    if np.any(np.asarray(widths) < 0):
        raise ValueError("a width is negative")
    if np.ndim(widths) == 2:
        return tuple(widths) * count if len(widths) == 1 else tuple(widths)
    return ((widths[0], widths[-1]) if np.ndim(widths) else (widths, widths),) * count


@replaces(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    if axis is None:
        return delete(flat(arr), obj, 0)
    arr = np.asarray(arr)
    kept = np.ones(arr.shape[axis], bool)
    kept[obj] = False
    return arr[along(axis_of(arr, axis), kept)]


@replaces(np.insert)
def insert(arr: Any, obj: Any, values: Any) -> Any:
    arr = flat(arr)
    if np.ndim(obj):
        raise Obstacle("np.insert is compiled only at one position", "Use np.concatenate.")
    if not -len(arr) <= obj <= len(arr):
        raise IndexError("index {} is out of range for a length of {}", obj, len(arr))
    return concatenate((arr[:obj], flat(np.asarray(values, arr.dtype)), arr[obj:]))
