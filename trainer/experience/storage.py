"""Where the ring's arrays live: in memory, or memory-mapped on disk."""

import math
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from trainer.errors import ConfigError
from trainer.system.machine import in_units, usable_memory

Layout = dict[str, tuple[tuple[int, ...], np.dtype]]


def is_large(layout: Layout, rows: int) -> bool:
    """Whether so many rows belong on disk. Their final observations may take as much again."""
    row = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
    return row * rows > (usable_memory() or math.inf) / 4


def allocate(layout: Layout, folder: Path | None) -> dict[str, np.ndarray]:
    """Zeroed arrays, on disk if there is a `folder`. Memory is committed as it is written."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in layout.items()}
    needed = sum(sizes.values())
    if folder is None:
        if needed > (room := usable_memory() or math.inf):
            raise ConfigError(
                f"The experience buffer needs {in_units(needed)}, and memory holds "
                f"{in_units(room)}."
            )
        return {name: np.zeros(*described) for name, described in layout.items()}
    folder = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    if needed > (room := shutil.disk_usage(folder).free):
        raise ConfigError(
            f"The experience buffer needs {in_units(needed)}, and {folder} has {in_units(room)} "
            "free."
        )
    try:
        return {name: np.ndarray(*layout[name], _mapped(folder, sizes[name])) for name in layout}
    except OSError as error:
        raise ConfigError(
            f"The experience buffer needs {in_units(needed)}, and {folder} cannot hold it "
            f"({error.strerror})."
        ) from None


def _mapped(folder: Path, size: int) -> mmap.mmap:
    """The file has no name, so it goes when the process does. Checkpoints hold their own copy.

    Its blocks are reserved now: a mapped page that finds the disk full kills the process.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(max(size, 1))
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, max(size, 1))
        return mmap.mmap(file.fileno(), 0)
