"""The addresses of NumPy's and the C library's own machine code, which compiled code calls."""

import ctypes
import functools
import sys

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]
from numpy.random import _generator

_POINTERS = ctypes.POINTER(ctypes.c_void_p)
_GET_ARRAY_FUNCTIONS = 365  # the place of _PyDataType_GetArrFuncs in NumPy 2's C API
_ARGSORT = 36  # the place of argsort[NPY_QUICKSORT] in PyArray_ArrFuncs


class _UFunc(ctypes.Structure):
    """The start of PyUFuncObject, from NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", _POINTERS),
        ("data", _POINTERS),
    )


@functools.cache
def _symbol(library: str | None, name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0


def c_library(name: str) -> int:
    return _symbol("ucrtbase" if sys.platform == "win32" else None, name)


def distribution(name: str) -> int:
    """A function of numpy/random/distributions.h."""
    return _symbol(_generator.__file__, name)


def inner_loop(ufunc: np.ufunc, signature: str) -> tuple[int, int | None]:
    """A universal function's loop for types such as 'dd->d', and the data that it is passed."""
    header, number = _UFunc.from_address(id(ufunc)), ufunc.types.index(signature)
    return header.functions[number], header.data[number] if header.data else None


@functools.cache
def argsort(dtype: np.dtype) -> int:
    open_capsule = ctypes.PYFUNCTYPE(_POINTERS, ctypes.py_object, ctypes.c_char_p)
    api = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(
        _multiarray_umath._ARRAY_API, None
    )
    functions_of = ctypes.PYFUNCTYPE(_POINTERS, ctypes.py_object)(api[_GET_ARRAY_FUNCTIONS])
    return functions_of(dtype)[_ARGSORT]
