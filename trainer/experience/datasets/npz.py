"""The arrays of an .npz file, read a piece at a time. `numpy.load` reads each one whole."""

import math
import shutil
import tempfile
import zipfile
from typing import Any

import numpy as np

from trainer.experience.datasets.base import BadDataError


class NpzArray:
    """An array that gives slices of rows. Reading forward takes linear time, even with overlap."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._name = member.removesuffix(".npy")
        self._file = archive.open(member)
        header = np.lib.format
        is_short = header.read_magic(self._file) == (1, 0)
        read = header.read_array_header_1_0 if is_short else header.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read(self._file)
        self._start = self._file.tell()
        self._row = self.dtype.itemsize * math.prod(self.shape[1:])  # bytes
        self._stored = archive.getinfo(member).file_size - self._start
        self._last = b""  # the row before the file's position
        self._mapped: Any = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._stored < self._row * self.shape[0]:
            raise BadDataError(f"'{self._name}' is truncated, at row {self._stored // self._row}")
        if self._by_column:
            return np.ascontiguousarray(self._unpacked()[rows])
        first, end, _ = rows.indices(self.shape[0])
        position = self._start + first * self._row
        kept = self._last if position + len(self._last) == self._file.tell() else b""
        self._file.seek(position + len(kept))
        data = kept + self._file.read((end - first) * self._row - len(kept))
        self._last = data[len(data) - self._row :]
        return np.frombuffer(data, self.dtype).reshape(end - first, *self.shape[1:])

    def _unpacked(self) -> np.ndarray:
        """In Fortran order, as pandas gives arrays, a row is spread over the whole file."""
        if self._mapped is None:
            with tempfile.TemporaryFile() as file:
                shutil.copyfileobj(self._file, file)
                file.flush()
                self._mapped = np.memmap(file, self.dtype, "r", shape=self.shape, order="F")
        return self._mapped


def arrays_of(archive: zipfile.ZipFile) -> dict[str, NpzArray]:
    members = (name for name in archive.namelist() if name.endswith(".npy"))
    return {name.removesuffix(".npy"): NpzArray(archive, name) for name in members}
