"""Keeping Python's garbage collector out of the way of large imports."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 50_000


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """A block without garbage collection, which is then on or off as it was before.

    Importing torch makes many objects and little garbage. The collector would walk them again and
    again, and then once for each generation that they pass through.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # which puts them all in the oldest generation, without a walk
        if was_enabled:
            gc.enable()
