"""A block of memory that workers attach to by path."""

import contextlib
import mmap
import os
import shutil
import tempfile

from trainer.errors import RunError
from trainer.system.machine import in_units, usable_memory

ADVICE = (
    "Make room in /dev/shm (in Docker, with --shm-size), lower train_rl.n_envs, or use "
    "--vec_env_class=DummyVecEnv."
)
_PIECE_BYTES = 1 << 20


def create(size: int) -> str:
    """Make a block of zeros, and return its path.

    It is in /dev/shm only if there is room: a block that does not fit would crash when written.
    """
    if (memory := usable_memory()) and size > memory:
        raise RunError(
            f"One step of the environments takes {in_units(size)}, and memory holds "
            f"{in_units(memory)}. Lower train_rl.n_envs."
        )
    has_room = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2 * size
    descriptor, path = tempfile.mkstemp(prefix="rl-trainer-", dir="/dev/shm" if has_room else None)
    try:
        with open(descriptor, "wb") as file:
            for start in range(0, size, _PIECE_BYTES):
                file.write(bytes(min(_PIECE_BYTES, size - start)))
    except OSError as error:
        unlink(path)
        raise RunError(
            f"The workers need {in_units(size)} of shared memory, which neither /dev/shm nor "
            f"{tempfile.gettempdir()} can hold ({error.strerror}). {ADVICE}"
        ) from None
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
