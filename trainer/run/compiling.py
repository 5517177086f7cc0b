"""Numba, cached on disk wherever a cache can be written."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The cache is keyed on `fn`'s own file, so keep the compiled functions that it calls there."""
    try:
        return numba.njit(cache=True)(fn)
    except RuntimeError:  # a read-only installation, and no home folder
        return numba.njit(fn)
