"""SIGINT and SIGTERM as a flag, which the loop reads where it can stop cleanly."""

import signal
import threading
from typing import Any, NoReturn, Self

from absl import logging

_PATIENCE_SECONDS = 8.0


class StopRequested(Exception):
    """Raised where the loop obeys a signal."""


class StopSignal:
    """Inside a `with` block, turns SIGINT and SIGTERM into a request that `check` raises.

    If the loop does not get to `check` in time, being in a long update or a stuck step, or on a
    second Ctrl-C, the process leaves without saving.
    """

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}
        self._timer = threading.Timer(_PATIENCE_SECONDS, self._lose_patience)
        self._overdue = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raise `StopRequested` if a signal has come."""
        if self.number:
            self._timer.cancel()
            raise StopRequested

    def exit(self) -> NoReturn:
        """Leave as the signal would have made Python leave."""
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)

    def _receive(self, number: int, _: object) -> None:
        # Schedulers often signal both the process and its group, so only Ctrl-C counts twice.
        if self._overdue or self.number == number == signal.SIGINT:
            logging.warning("Stopping without saving. The run resumes from its last checkpoint.")
            self.exit()
        if not self.number:
            self.number = number
            self._timer.start()

    def _lose_patience(self) -> None:
        self._overdue = True
        if hasattr(signal, "pthread_kill"):  # which also interrupts a sleep
            signal.pthread_kill(threading.main_thread().ident or 0, self.number)
        else:
            signal.raise_signal(self.number)
