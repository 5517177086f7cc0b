"""Keep standard output for a command's result."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def reserved_stdout() -> Iterator[None]:
    """A block in which only `sys.stdout` leads to standard output, and after which nothing does.

    Whatever else writes there reaches standard error: C libraries, child processes that start from
    here on, and what prints at the exit. A `sys.stdout` that the caller has replaced is left alone.
    """
    original = sys.__stdout__
    if original is None or sys.stdout is not original:
        yield
        return
    original.flush()
    with os.fdopen(os.dup(original.fileno()), "w") as own, contextlib.redirect_stdout(own):
        os.dup2(sys.stderr.fileno(), original.fileno())
        yield
