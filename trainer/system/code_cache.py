"""The cache of machine code on disk, which both of our compilers use.

An entry's name is a hash of the LLVM that it was compiled from, and of all else that the code
depends on. That LLVM is written anew at every start, so no entry can be stale. An entry that is
damaged, or cannot be written, only costs the time to compile it again.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from trainer.system import host

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def key_of(text: str, optimization: int) -> str:
    """The name of the code that this LLVM compiles to here. `optimization` is as in -O2."""
    compiler = llvmlite.__version__, llvm.llvm_version_info, optimization, host.description()
    return hashlib.sha256(f"{compiler}\n{text}".encode()).hexdigest()


class CodeCache:
    """A folder of at most `max_files` object files, which any number of processes may share."""

    def __init__(self, name: str, max_files: int) -> None:
        self._name = name
        self._max_files = max_files

    @property
    def folder(self) -> Path:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(base, "rl-trainer", self._name)

    def read(self, key: str) -> bytes | None:
        """An entry's code, unless it is missing or damaged."""
        try:
            stored = (self.folder / f"{key}.o").read_bytes()
        except OSError:
            return None
        code = stored[_CHECKSUM_SIZE:]
        return code if stored[:_CHECKSUM_SIZE] == _checksum(key, code) else None

    def write(self, entries: Mapping[str, bytes]) -> None:
        """Store code by its keys, and delete the oldest files if there are then too many."""
        folder = self.folder
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for key, code in entries.items():
                with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                    file.write(_checksum(key, code) + code)
                os.replace(file.name, folder / f"{key}.o")  # so that no reader sees a part
        with contextlib.suppress(OSError):  # Also after a failure, which may leave a file behind.
            self._trim(folder)

    def _trim(self, folder: Path) -> None:
        names = os.listdir(folder)
        if len(names) <= self._max_files:
            return
        written = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
                written[name] = (folder / name).stat().st_mtime_ns
        kept = self._max_files * 3 // 4  # so that the next writes need not look at every file
        for name in sorted(written, key=written.__getitem__, reverse=True)[kept:]:
            (folder / name).unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    """A hash of both, so that sound code under the wrong name is refused too."""
    return hashlib.sha256(key.encode() + code).digest()
