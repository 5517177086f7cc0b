"""Waiting for a semaphore: briefly awake, because waking a sleeper costs more than a cheap step."""

import os
import time
from typing import Any

_SPIN_SECONDS = 1e-3
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


class Waiter:
    def __init__(self, semaphore: Any) -> None:
        # Only the bound method is kept. Once the Semaphore object is dropped, multiprocessing
        # removes its name from the system, so nothing is left behind even after `kill -9`.
        self._acquire = semaphore.acquire
        self._long_waits = 0  # in a row

    def wait(self, timeout: float | None = None) -> bool:
        acquire, clock = self._acquire, time.perf_counter
        if acquire(False):
            return True
        deadline = clock() + _SPIN_SECONDS
        while self._long_waits < 2 and clock() < deadline:
            _yield_core()  # to whoever has real work, if there are more processes than cores
            if acquire(False):
                self._long_waits = 0
                return True
        acquired = acquire(True, timeout)
        self._long_waits = self._long_waits + 1 if clock() > deadline else 0
        return acquired
