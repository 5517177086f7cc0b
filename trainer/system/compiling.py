"""Numba, cached on disk wherever a cache can be written."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache

# `_QuickCache` leans on numba's internals, so other versions get numba's own cache.
_TESTED_NUMBA = "0.68."


class _QuickCache(FunctionCache):
    """A cache that is read without setting up numba's compiler, a tenth of our start-up.

    Code that is already compiled needs only the runtime. A miss takes the usual way.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        from numba.core.runtime import rtsys

        rtsys.initialize(target_context)
        with contextlib.suppress(OSError):
            if found := self._load_overload(sig, target_context):
                return found
        return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # On a full disk, the next run compiles again.
            super().save_overload(sig, data)


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with numba, and cache it.

    The cache is keyed on the function's own file, so keep the compiled ones that it calls there.
    """
    try:
        dispatcher: Any = numba.njit(cache=True)(fn)
    except RuntimeError:  # a read-only installation, and no home folder
        return numba.njit(fn)
    if numba.__version__.startswith(_TESTED_NUMBA):
        dispatcher._cache = _QuickCache(fn)
    return dispatcher
