"""Tell in plain words that the machine has run out of something."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from trainer.errors import ConfigError, RunError
from trainer.system.machine import in_units, open_file_limit, usable_memory

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Torch, NumPy and Python have no type of error for these, so they are known by their words.
_NO_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|out of memory|std::bad_alloc|array is too big"
    r"|Storage size calculation overflowed|Maximum allowed (dimension|size) exceeded"
)


def shortage(error: BaseException) -> str | None:
    """What ran out and what to do about it, if that is what `error` means."""
    if isinstance(error, ConfigError | RunError):
        return None
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, OSError) and number in _NO_SPACE:
        return (
            f"Cannot write {error.filename or 'a file'}: {os.strerror(number)}. Make room, and run "
            "the same command again."
        )
    # A library that cannot be loaded for this reason raises an ImportError.
    if number in (errno.EMFILE, errno.ENFILE) or os.strerror(errno.EMFILE) in str(error):
        return (
            f"Too many files are open: the limit is {open_file_limit()}. Raise it with "
            "`ulimit -n`, or lower train_rl.n_envs or SubprocVecEnv.n_workers."
        )
    if isinstance(error, MemoryError) or number == errno.ENOMEM or _NO_MEMORY.search(str(error)):
        return _out_of_memory(str(error))
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return (
            "The system allows no more threads. Lower train_rl.n_envs or train_rl.num_threads, or "
            "raise `ulimit -u` or `ulimit -v`."
        )
    return None


@contextlib.contextmanager
def explaining_shortages(kind: type[ConfigError | RunError] = RunError) -> Iterator[None]:
    """Turn a lack of memory, disk space, file handles or threads into an error of this kind."""
    try:
        yield
    except Exception as error:
        if message := shortage(error):
            raise kind(message) from error
        raise


def _out_of_memory(said: str) -> str:
    if "CUDA" in said:
        problem = "The GPU is out of memory"
    elif memory := usable_memory():
        problem = f"Out of memory, of which this process may use {in_units(memory)}"
    else:
        problem = "Out of memory"
    if wanted := re.search(r"allocate (\d+) bytes", said):
        problem += f": one array needs {in_units(int(wanted[1]))}"
    elif wanted := re.search(r"allocate ([\d.]+ \w+)", said):
        problem += f": one array needs {wanted[1]}"
    return (
        f"{problem}. Lower whichever size is too large, such as hidden_sizes, batch_size, "
        "n_steps, buffer_size or n_envs."
    )
