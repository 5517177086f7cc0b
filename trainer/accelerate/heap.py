"""Give the memory of freed tensors back to the system while a function is recorded."""

import ctypes
import functools
import platform

_RETURN_EVERY = 16 * 2**20  # bytes of new tensors


class HeapTrimmer:
    """A count of the bytes that a recording has allocated, which trims glibc's heap as it grows.

    A recording's small notes land between its large temporaries. glibc can then not reuse a freed
    temporary's place for the next aligned one, and would grow by every tensor of a long loop.
    """

    def __init__(self) -> None:
        self._allocated = 0

    def add(self, size: int) -> None:
        """Count a new tensor of `size` bytes."""
        self._allocated += size
        if self._allocated >= _RETURN_EVERY and _has_glibc():
            ctypes.CDLL(None).malloc_trim(0)
            self._allocated = 0


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
