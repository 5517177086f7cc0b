"""Write an HDF5 file on a disk that may fill.

After one failed write, the HDF5 library crashes the process when the file is closed. So it is
never told: what the disk refuses is kept in memory, and the error is raised by this module.
"""

import io
from pathlib import Path
from typing import Any


class Hdf5Output:
    """An HDF5 file that is open for writing, as `root`, in h5py's mode 'w' or 'r+'."""

    def __init__(self, path: Path, mode: str) -> None:
        import h5py

        self._file = _ForgivingFile(path, "w+" if mode == "w" else mode)
        self.root = h5py.File(self._file, mode)

    def check(self) -> None:
        """Raise the `OSError` of a write that has failed, if one has."""
        if self._file.error:
            raise self._file.error

    def close(self) -> None:
        """Close the file, and raise an `OSError` unless all of it was written."""
        with self._file:
            self.root.close()
        self.check()


class _ForgivingFile(io.FileIO):
    """A file that, from its first `error` on, keeps what is written in memory and reads it back."""

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []  # each piece's position and content

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest and not self.error:
            try:
                rest = rest[super().write(rest) :]
            except OSError as error:
                self.error = error.with_traceback(None)
        if rest:
            self._unwritten.append((self.tell(), bytes(rest)))
            self.seek(len(rest), io.SEEK_CUR)
        return size

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start = self.tell()
        count = super().readinto(target) or 0
        if not self._unwritten:
            return count
        target[count:] = bytes(len(target) - count)
        for position, piece in self._unwritten:
            low, high = max(position, start), min(position + len(piece), start + len(target))
            if low < high:
                target[low - start : high - start] = piece[low - position : high - position]
        self.seek(start + len(target))
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return size or 0
