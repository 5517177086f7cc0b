"""Waiting for a semaphore: briefly awake, because waking a sleeper costs more than a cheap step."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

_SPIN_SECONDS = 1e-3
_MAX_NAPS = 256
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


class Waiter:
    may_spin = True

    def __init__(self, semaphore: Any) -> None:
        # Only the bound method is kept. Once the Semaphore object is dropped, multiprocessing
        # removes its name from the system, so a later `kill -9` leaves nothing behind.
        self._acquire = semaphore.acquire
        self._naps, self._penalty = 0, 1

    def wait(self, timeout: float | None = None) -> bool:
        """A spin that runs long, as on a busy machine, is followed by ever more waits asleep."""
        acquire, clock = self._acquire, time.perf_counter
        if acquire(False):
            return True
        if not Waiter.may_spin:
            return acquire(True, timeout)
        if self._naps:
            self._naps -= 1
            return acquire(True, timeout)
        deadline = clock() + _SPIN_SECONDS
        while True:
            _yield_core()  # to whoever has real work, if there are more processes than cores
            if clock() > deadline:
                self._naps, self._penalty = self._penalty, min(4 * self._penalty, _MAX_NAPS)
                return acquire(True, timeout)
            if acquire(False):
                self._penalty -= self._penalty > 1
                return True


@contextlib.contextmanager
def without_spinning() -> Iterator[None]:
    """A spin holds the GIL, so it must not go on while another thread has work."""
    Waiter.may_spin = False
    try:
        yield
    finally:
        Waiter.may_spin = True
