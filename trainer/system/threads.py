"""A thread that runs one job after another."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any


class JobThread(threading.Thread):
    """A thread with a queue of jobs.

    Unlike a ThreadPoolExecutor's, it cannot hold the process open from inside a stuck job.
    """

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.start()

    def submit(self, fn: Callable[..., Any], *args: Any) -> concurrent.futures.Future:
        future: concurrent.futures.Future = concurrent.futures.Future()
        self._jobs.put((future, fn, args))
        return future

    def close(self) -> None:
        """End the thread, after the jobs that it has."""
        self._jobs.put(None)

    def run(self) -> None:
        for future, fn, args in iter(self._jobs.get, None):
            try:
                future.set_result(fn(*args))
            except BaseException as error:
                future.set_exception(error)
