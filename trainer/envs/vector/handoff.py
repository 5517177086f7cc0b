"""Waiting for a semaphore: briefly awake, because waking a sleeper costs more than a cheap step."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

_SPIN_SECONDS = 1e-3
_MAX_NAPS = 256
# On macOS, Python imitates a timed wait with naps of 1, 2, 3… ms, which can double a step's time.
_HAS_TIMED_WAIT = sys.platform != "darwin"
_NAP_SHARE, _SHORTEST_NAP_SECONDS = 0.05, 5e-5
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


class Waiter:
    """The waiting end of a semaphore."""

    may_spin = True

    def __init__(self, semaphore: Any) -> None:
        # Only the bound method is kept. Once the Semaphore object is dropped, multiprocessing
        # removes its name from the system, so a later `kill -9` leaves nothing behind.
        self._acquire = semaphore.acquire
        self._naps = 0  # the waits still to be spent asleep
        self._penalty = 1  # the naps that the next long spin earns

    def wait(self, timeout: float | None = None) -> bool:
        """Acquire the semaphore, and return whether that happened in time.

        A spin that runs long, as on a busy machine, is followed by ever more waits asleep.
        """
        acquire, clock = self._acquire, time.perf_counter
        if acquire(False):
            return True
        if not Waiter.may_spin:
            return self._sleep(timeout)
        if self._naps:
            self._naps -= 1
            return self._sleep(timeout)
        deadline = clock() + _SPIN_SECONDS
        while True:
            _yield_core()  # to whoever has real work, if there are more processes than cores
            if clock() > deadline:
                self._naps = self._penalty
                self._penalty = min(4 * self._penalty, _MAX_NAPS)
                return self._sleep(timeout)
            if acquire(False):
                if self._penalty > 1:
                    self._penalty -= 1
                return True

    def _sleep(self, timeout: float | None) -> bool:
        if timeout is not None and not _HAS_TIMED_WAIT:
            return self._poll(timeout)
        while True:
            with contextlib.suppress(InterruptedError):  # which Ctrl-C raises on Windows
                return self._acquire(True, timeout)

    def _poll(self, timeout: float) -> bool:
        """A timed wait whose naps are a small share of the time that it has waited."""
        started = time.perf_counter()
        while not self._acquire(False):
            waited = time.perf_counter() - started
            if waited > timeout:
                return False
            time.sleep(max(waited * _NAP_SHARE, _SHORTEST_NAP_SECONDS))
        return True


@contextlib.contextmanager
def without_spinning() -> Iterator[None]:
    """Have every wait sleep. A spin holds the GIL, which another thread may need."""
    Waiter.may_spin = False
    try:
        yield
    finally:
        Waiter.may_spin = True
