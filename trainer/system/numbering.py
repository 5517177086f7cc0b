"""Hand out whole numbers so that no two holders on this machine have the same one."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_GUARD = "guard"  # the lock that is held while a claim is chosen or given up


@contextlib.contextmanager
def claimed_numbers(purpose: str, count: int, lowest: int) -> Iterator[int]:
    """Hold the first `count` free numbers in a row from `lowest` up, and give the first of them.

    Each `purpose` has numbers of its own. A claim is a locked file, such as 'KEY-8-16', so the
    system ends it when its holder dies.
    """
    user = os.getuid() if hasattr(os, "getuid") else ""
    folder = Path(tempfile.gettempdir(), f"rl-trainer-numbers-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    key = hashlib.sha256(os.fsencode(purpose)).hexdigest()[:16]
    with filelock.FileLock(folder / _GUARD):
        first = lowest
        for start, end in sorted(_held(folder, key)):
            if start < first + count and first < end:
                first = end
        path = folder / f"{key}-{first}-{first + count}"
        claim = filelock.FileLock(path, thread_local=False)
        claim.acquire()
    try:
        yield first
    finally:
        with filelock.FileLock(folder / _GUARD):
            claim.release()
            path.unlink(missing_ok=True)


def _held(folder: Path, key: str) -> Iterator[tuple[int, int]]:
    """The start and the end of each claim whose holder is alive. Dead ones' files are removed."""
    for path in list(folder.glob(f"{key}-*")):
        try:
            with filelock.FileLock(path, timeout=0):
                pass
            path.unlink(missing_ok=True)
        except filelock.Timeout:
            _, start, end = path.name.split("-")
            yield int(start), int(end)
