"""A block of memory that workers attach to by path."""

import contextlib
import mmap
import os
import shutil
import tempfile


def create(size: int) -> str:
    """Make a block of zeros, and return its path.

    It is in /dev/shm only if there is room: a block that does not fit would crash when written.
    """
    has_room = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2 * size
    descriptor, path = tempfile.mkstemp(prefix="rl-trainer-", dir="/dev/shm" if has_room else None)
    with open(descriptor, "wb") as file:
        file.write(bytes(size))
    return path


def attach(path: str) -> mmap.mmap:
    """Map the block at `path` into this process."""
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def unlink(path: str) -> bool:
    """Remove a block's name, and return whether it is gone.

    The memory lives until its last user exits. Windows refuses while anyone is attached.
    """
    with contextlib.suppress(OSError):
        os.unlink(path)
    return not os.path.exists(path)
