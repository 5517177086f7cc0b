"""One array for all temporary values, in which a range is used again once it is free."""

import contextlib
import mmap
from typing import Any

import numpy as np

_ALIGNMENT = 64
_WORTH_HUGE_PAGES = 2**22  # bytes


class Arena:
    """Hands out ranges of bytes. Its size is known after the last."""

    def __init__(self) -> None:
        self.size = 0
        self._free: list[range] = []  # the most recently freed last

    def take(self, size: int) -> range:
        """The tightest free range that fits. Of equal ones, the last freed, which may be cached."""
        # One line more than it needs, so that equal arrays fall into different sets of the cache.
        size = (-(-size // _ALIGNMENT) + 1) * _ALIGNMENT
        fitting = [gap for gap in reversed(self._free) if len(gap) >= size]
        at_end = [gap for gap in self._free if gap.stop == self.size]
        gap = min(fitting or at_end, key=len, default=range(self.size, self.size))
        if gap:
            self._free.remove(gap)
        if len(gap) > size:
            self._free.append(gap[size:])
        self.size = max(self.size, gap.start + size)
        return range(gap.start, gap.start + size)

    def give_back(self, taken: range) -> None:
        joined = taken
        for gap in [x for x in self._free if x.stop == taken.start or x.start == taken.stop]:
            self._free.remove(gap)
            joined = range(min(gap.start, joined.start), max(gap.stop, joined.stop))
        self._free.append(joined)


def aligned_bytes(size: int) -> np.ndarray:
    """Zeros in lines of the cache that hold nothing else."""
    raw = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]


class Pages:
    """Memory straight from the system, which can be handed back without losing its address."""

    def __init__(self, size: int) -> None:
        private: Any = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        self._map = mmap.mmap(-1, max(size, 1), **private)
        self.bytes = np.frombuffer(self._map, np.uint8)
        if size >= _WORTH_HUGE_PAGES:
            self._advise("MADV_HUGEPAGE")

    def release(self) -> None:
        """Free the pages, and with them the contents. They come back when they are written."""
        self._advise("MADV_DONTNEED")

    def _advise(self, name: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # where the system has no such advice
            self._map.madvise(getattr(mmap, name))
