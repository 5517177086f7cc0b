"""Keep a copy of a run's folder on another machine, while the run writes to it.

The copy can be resumed from at every moment. A checkpoint arrives whole, after the segments and
the lines of logs that it needs, and nothing is removed before what replaces it has arrived.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, NamedTuple

from trainer.experiments.jobs.job import LOG_FILE
from trainer.storage.folder import CONFIG_FILE, METRICS_FILE

_STAGE = ".incoming"
_CHUNK_BYTES = 8 << 20
_TAIL_BYTES = 4096
_GROWING = (METRICS_FILE, LOG_FILE, "events.out.")


class Change(NamedTuple):
    """One step of the copying: bytes to stage or to append, or a path to commit or to remove."""

    kind: Literal["stage", "commit", "append", "remove"]
    path: str
    offset: int = 0
    data: bytes = b""


class _Sent(NamedTuple):
    """What the other side has of a file or a checkpoint."""

    stamp: tuple[int, ...]
    size: int = 0
    tail: bytes = b""  # of a log, which a resumed run may cut back and write again


class Sender:
    """Finds the changes in a folder. With `is_copied`, the other side has what it holds now."""

    def __init__(self, folder: Path, is_copied: bool = False) -> None:
        self._folder = folder
        self._sent: dict[str, _Sent] = {}
        if not is_copied:
            return
        for name in self._units():
            path = folder / name
            if path.is_dir():
                self._sent[name] = _Sent(_stamp(path.stat()))
            else:
                with path.open("rb") as file:
                    self._sent[name] = _as_sent(name, file, os.fstat(file.fileno()))

    def batches(self) -> Iterator[list[Change]]:
        """What has changed since the last call, in pieces of a few megabytes."""
        batch: list[Change] = []
        size = 0
        with contextlib.suppress(FileNotFoundError):  # It was pruned. The next pass has newer ones.
            for change in self._changes():
                batch.append(change)
                size += len(change.data)
                if size >= _CHUNK_BYTES:
                    yield batch
                    batch = []
                    size = 0
        if batch:
            yield batch

    def _units(self) -> list[str]:
        """What is copied as a whole, in order. Checkpoints are listed first, and go last."""
        checkpoints = sorted(self._folder.glob("checkpoints/epoch-*"))
        files = []
        for folder, children, names in os.walk(self._folder):
            skipped = (".", "epoch-") if Path(folder) == self._folder / "checkpoints" else "."
            children[:] = [name for name in children if not name.startswith(skipped)]
            visible = [Path(folder, name) for name in names if not name.startswith(".")]
            files += [path for path in visible if path.is_file()]
        files.sort(key=lambda path: path.name != CONFIG_FILE)  # which marks the folder as a run's
        return [path.relative_to(self._folder).as_posix() for path in files + checkpoints]

    def _changes(self) -> Iterator[Change]:
        units = self._units()
        for name in units:
            path = self._folder / name
            old = self._sent.get(name)
            if old and old.stamp == _stamp(path.stat()):
                continue
            if path.is_dir():
                new = _Sent(_stamp(path.stat()))
                for part in sorted(os.listdir(path)):
                    with (path / part).open("rb") as file:
                        yield from _pieces("stage", f"{name}/{part}", file, 0)
                yield Change("commit", name)
            else:
                with path.open("rb") as file:
                    new = _as_sent(name, file, os.fstat(file.fileno()))
                    if old and old.tail and _tail(file, old.size) == old.tail:
                        yield from _pieces("append", name, file, old.size, new.size)
                    else:
                        yield from _pieces("stage", name, file, 0, new.size)
                        yield Change("commit", name)
            self._sent[name] = new
        for name in sorted(self._sent.keys() - units):  # checkpoints before their segments
            yield Change("remove", name)
            del self._sent[name]


def receive(folder: Path, changes: Iterable[Change]) -> None:
    """Apply a `Sender`'s changes to the copy in `folder`."""
    for kind, name, offset, data in changes:
        relative = PurePosixPath(name)
        if relative.is_absolute() or not relative.parts or ".." in relative.parts:
            raise ValueError(f"'{name}' is not inside a run's folder")
        path = folder / name
        staged = folder / _STAGE / name
        if kind in ("stage", "append"):
            target = staged if kind == "stage" else path
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("r+b" if offset else "wb") as file:
                file.seek(offset)
                file.write(data)
            continue
        if path.is_dir():  # Moved first, so that half a checkpoint never has its name.
            (folder / _STAGE).mkdir(exist_ok=True)
            path.rename(folder / _STAGE / ".removed")
        if kind == "commit":
            path.parent.mkdir(parents=True, exist_ok=True)
            staged.replace(path)
        else:
            path.unlink(missing_ok=True)
        shutil.rmtree(folder / _STAGE, ignore_errors=True)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _as_sent(name: str, file: BinaryIO, status: os.stat_result) -> _Sent:
    tail = _tail(file, status.st_size) if name.startswith(_GROWING) else b""
    return _Sent(_stamp(status), status.st_size, tail)


def _tail(file: BinaryIO, size: int) -> bytes:
    file.seek(max(size - _TAIL_BYTES, 0))
    return file.read(min(size, _TAIL_BYTES))


def _pieces(
    kind: Literal["stage", "append"], name: str, file: BinaryIO, start: int, end: int | None = None
) -> Iterator[Change]:
    end = os.fstat(file.fileno()).st_size if end is None else end
    for offset in range(start, max(end, start + 1), _CHUNK_BYTES):  # an empty file too
        file.seek(offset)
        data = file.read(max(min(_CHUNK_BYTES, end - offset), 0))
        yield Change(kind, name, offset, data)
