"""New arrays, and conversions between arrays, numbers and lists."""

import math
from collections import deque
from typing import Any

import numpy as np

from trainer.envs.compiler.library import shapes
from trainer.envs.compiler.obstacles import Obstacle, Stop
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import arrays
from trainer.envs.compiler.translator import builtin_rules as rules
from trainer.envs.compiler.types import NUMPY_KINDS

_SEQUENCES = (list, tuple, deque, range)


@replaces(np.shape)
def shape_of(a: Any) -> Any:
    if isinstance(a, np.ndarray):
        return a.shape
    if not isinstance(a, _SEQUENCES):
        return ()
    if len(a) == 0:
        return (0,)
    return (len(a),) + shape_of(a[0])


@replaces()
def dtype_in(a: Any) -> Any:
    """The dtype that `np.array` would choose."""
    if isinstance(a, (np.ndarray, np.generic)):
        return a.dtype
    if isinstance(a, (int, float)):
        return np.dtype(bool if isinstance(a, bool) else int if isinstance(a, int) else float)
    if a is None:
        raise Stop("None is put into an array")
    if not isinstance(a, _SEQUENCES):
        raise Obstacle(
            "an array is made of what is not a number",
            "Give it numbers: an Enum's .value, or list(...) of a dict's values.",
        )
    if len(a) == 0:
        return np.dtype(float)
    found = dtype_in(a[0])
    for item in a:
        found = np.promote_types(found, dtype_in(item))
    return found


@replaces(np.array)
def array(object: Any, dtype: Any = None, *, copy: Any = True, ndmin: int = 0) -> Any:
    if not isinstance(object, np.ndarray):
        found = _made_of(object, dtype_in(object) if dtype is None else dtype, shape_of(object))
    else:
        found = astype(object, object.dtype if dtype is None else dtype, copy=bool(copy))
    return found if ndmin == 0 else found[(None,) * (ndmin - found.ndim)]


@replaces()
def _made_of(items: Any, dtype: Any, shape: Any) -> Any:
    found = arrays.empty(shape, dtype)
    _fill(found, items)
    return found


@replaces()
def _fill(target: Any, items: Any) -> None:
    if isinstance(items, _SEQUENCES):
        if target.ndim == 0 or len(items) != len(target):
            raise ValueError("the rows of an array differ in length")
        for i, item in enumerate(items):
            _fill(target[i, ...], item)
    elif items is None:
        raise Stop("None is put into an array")
    elif not isinstance(items, (np.ndarray, np.number, np.bool_, int, float)):
        dtype_in(items)
    elif shape_of(items) != target.shape:
        raise ValueError("the rows of an array differ in length")
    else:
        arrays.copy_into(target, items)


@replaces(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=False)


@replaces(np.fromiter)
def from_iterable(iter: Any, dtype: Any) -> Any:
    return array(list(iter), dtype)


@replaces(np.ndarray.astype, np.generic.astype, np.astype)
def astype(a: Any, dtype: Any, *, copy: bool = True) -> Any:
    if not isinstance(a, np.ndarray):
        return rules.cast(a, dtype)
    if not copy and np.dtype(dtype) == a.dtype:
        return a
    found = arrays.empty(a.shape, dtype)
    arrays.copy_into(found, a)
    return found


@replaces(np.ndarray.copy, np.copy)
def copy(a: Any) -> Any:
    return array(a)


@replaces(np.generic.copy)
def same(a: Any) -> Any:
    return a


def _scalar_type(kind: type) -> None:
    @replaces(kind)
    def convert(value: Any = 0) -> Any:
        if isinstance(value, (np.generic, float)):
            return rules.cast(value, kind)
        found = asarray(value, kind)
        return found[()] if found.ndim == 0 else found


for _kind in NUMPY_KINDS:
    _scalar_type(_kind)


@replaces()
def assign(target: Any, source: Any) -> None:
    """`target[...] = source`."""
    if not isinstance(source, np.ndarray):
        source = array(source, target.dtype)
    elif arrays.shares_block(target, source):
        source = array(source)
    if target.ndim == 0 and source.ndim > 0:
        raise ValueError("an element of an array is set to a sequence")
    arrays.copy_into(target, source)


@replaces(np.copyto, np.ndarray.fill)
def copy_to(dst: Any, src: Any) -> None:
    dst[...] = src


@replaces(np.ndarray.item, np.generic.item)
def item(a: Any, *index: Any) -> Any:
    if len(index) == 0 and a.size != 1:
        raise ValueError("only an array of size 1 is a scalar, and this has {}", a.size)
    if isinstance(a, np.ndarray):
        a = a[index] if len(index) > 1 else shapes.flat(a)[index[0] if index else 0]
    return float(a) if a.dtype.kind == "f" else bool(a) if a.dtype.kind == "b" else int(a)


@replaces(np.ndarray.tolist, np.generic.tolist)
def to_list(a: Any) -> Any:
    return item(a) if a.ndim == 0 else [to_list(row) for row in a]


@replaces(np.isscalar)
def is_scalar(element: Any) -> bool:
    return isinstance(element, (np.generic, int, float, str))


# Filled arrays


@replaces(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    found = arrays.empty(shape, dtype_in(fill_value) if dtype is None else dtype)
    found[...] = fill_value
    return found


@replaces(np.zeros, np.empty)
def zeros(shape: Any, dtype: Any = None) -> Any:
    return full(shape, False, np.dtype(dtype))


@replaces(np.ones)
def ones(shape: Any, dtype: Any = None) -> Any:
    return full(shape, True, np.dtype(dtype))


@replaces(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return full(shape_of(a), fill_value, dtype_in(a) if dtype is None else dtype)


@replaces(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None) -> Any:
    return full_like(a, False, dtype)


@replaces(np.ones_like)
def ones_like(a: Any, dtype: Any = None) -> Any:
    return full_like(a, True, dtype)


@replaces(np.eye, np.identity)
def eye(N: int, *, dtype: Any = None) -> Any:
    found = zeros((N, N), dtype)
    for i in range(N):
        found[i, i] = True
    return found


@replaces(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    if dtype_in((start, stop, step)).kind != "f":
        return array(range(start, stop, step), int if dtype is None else dtype)
    if dtype is not None and np.dtype(dtype) != np.float64:
        raise Obstacle("np.arange of floats is compiled only as float64", "Use .astype after it.")
    found = arrays.empty(max(math.ceil((stop - start) / step), 0), float)
    second = float(start + step)
    for i in range(len(found)):
        found[i] = second if i == 1 else float(start) + i * (second - float(start))
    return found


@replaces(np.linspace)
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None) -> Any:
    is_single = dtype_in(start) == np.float32 or dtype_in(stop) == np.float32
    if shape_of(start) or shape_of(stop) or is_single or np.dtype(dtype).kind != "f":
        raise Obstacle("np.linspace is compiled only between two floats", "Write float(...).")
    first, last, gaps = float(start), float(stop), int(num) - bool(endpoint)
    found = shapes.positions(num) * ((last - first) / max(gaps, 1)) + first
    if endpoint and num > 1:
        found[-1] = last
    return asarray(found, dtype)
