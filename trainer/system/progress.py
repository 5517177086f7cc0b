"""What the terminal shows: a bar, or one plain line an epoch when output is redirected."""

import contextlib
import logging
import sys
import threading
import time
from typing import TextIO

from tqdm import tqdm


def is_terminal(stream: TextIO | None) -> bool:
    """Whether a standard stream is a terminal. It is None once closed or redirected to None."""
    return stream is not None and stream.isatty()


class Bar(tqdm):
    """A tqdm bar with a lock for threads alone.

    Unless processes fork by default, tqdm's own is a named semaphore, which a kill leaves behind.
    """


Bar.set_lock(threading.RLock())


class Progress:
    """How far a run has come: a bar in a terminal, and elsewhere a line for each epoch."""

    def __init__(self, steps: int, total_steps: int) -> None:
        self._total = total_steps
        self._first_steps = steps
        self._started = time.monotonic()
        self._bar = None
        if is_terminal(sys.stdout):
            self._bar = Bar(
                total=total_steps,
                initial=steps,
                file=sys.stdout,
                unit_scale=True,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps{postfix}, "
                "{remaining} left",
            )

    def advance(self, steps: int) -> None:
        if self._bar is not None:
            self._bar.update(min(steps, self._total) - self._bar.n)

    def end_epoch(self, epoch: int, steps: int, figures: dict[str, str]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(f"{name} {text}" for name, text in figures.items()))
            return
        rate = (steps - self._first_steps) / (time.monotonic() - self._started)
        left = Bar.format_interval(max(self._total - steps, 0) / rate if rate else 0)
        shown = "  ".join(f"{name} {text}" for name, text in figures.items())
        say(f"epoch {epoch}  steps {steps:,}/{self._total:,}  {shown}  {left} left")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class PlainLines(logging.Formatter):
    """Log records as bare lines, with a label only on warnings and errors."""

    def format(self, record: logging.LogRecord) -> str:
        start = "\r\033[K" if is_terminal(sys.stderr) else ""  # over the bar, which redraws
        label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return start + label + super().format(record)


def say(line: str) -> None:
    """Print above the bar. A full disk, or a reader that has gone away, does not end the run."""
    if sys.stdout is None:
        return
    with contextlib.suppress(OSError):
        Bar.write(line, file=sys.stdout)
        sys.stdout.flush()
