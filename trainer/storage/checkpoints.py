"""The checkpoints/ folder: atomic writes, checksums, fallback and retention.

A checkpoint is a folder of archives and a manifest. Data that only grows goes into segments,
which are written once and shared by the checkpoints that list them.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import logging

from trainer.errors import ConfigError, RunError
from trainer.storage.archives import (
    DamagedError,
    checksum,
    read_archive,
    read_stored,
    write_archive,
    write_synced,
)

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"epoch-(\d+)(?:\+(\d+))?")
_SEGMENT_NAME = re.compile(r"[\w-]+\.safetensors")


def checkpoint_name(epoch: int, steps_beyond: int = 0) -> str:
    """After `epoch` epochs, and some steps of the next if a signal cut it short."""
    return f"epoch-{epoch:06d}" + (f"+{steps_beyond}" if steps_beyond else "")


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads(read_stored(path / _MANIFEST))
            version, content = manifest["format_version"] + 0, manifest.get("content")
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise DamagedError(f"{_MANIFEST} cannot be read ({error})") from None
        if manifest.get("checksum") != _manifest_checksum(version, content):
            raise DamagedError(f"{_MANIFEST} does not match its checksum")
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade rl-trainer."
            )
        self.facts: dict[str, Any] = content["facts"]
        self.segments: dict[str, str] = content["segments"]  # checksums by name, oldest first
        self._archives: dict[str, str] = content["archives"]

    def has(self, archive: str) -> bool:
        return archive in self._archives

    def read(self, archive: str) -> Any:
        return read_archive(self.path / f"{archive}.safetensors", self._archives[archive])

    def read_segments(self) -> Iterator[Any]:
        for name, expected in self.segments.items():
            if not _SEGMENT_NAME.fullmatch(name):
                raise DamagedError(f"'{name}' is not the name of a segment")
            yield read_archive(self.path.parent / "segments" / name, expected)


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "checkpoints"

    def names(self) -> list[str]:
        """Newest first."""
        found = filter(None, (_NAME.fullmatch(path.name) for path in self.path.glob("epoch-*")))
        return [m[0] for m in sorted(found, key=lambda m: (-int(m[1]), -int(m[2] or 0)))]

    def newest_whole(self, archives: tuple[str, ...], segments: bool = False) -> Checkpoint | None:
        """The newest checkpoint in which these parts are undamaged; None if there never was one."""
        problems = []
        for name in self.names():
            try:
                checkpoint = Checkpoint(self.path / name)
                for archive in filter(checkpoint.has, archives):
                    checkpoint.read(archive)
                for _ in checkpoint.read_segments() if segments else ():
                    pass
            except DamagedError as error:
                problems.append(f"{name}: {error}")
                continue
            for problem in problems:
                logging.warning("A checkpoint is damaged (%s). Using %s.", problem, name)
            return checkpoint
        if problems:
            raise ConfigError(
                f"Every checkpoint in {self.path} is damaged:\n  " + "\n  ".join(problems)
            )
        return None

    def add_segment(self, name: str, nest: Any) -> dict[str, str]:
        """Write a segment, and return its entry for `save`."""
        folder, name = self.path / "segments", f"{name}.safetensors"
        with self._writing(folder / ".partial"):
            folder.mkdir(parents=True, exist_ok=True)
            written = write_archive(folder / ".partial", nest)
            (folder / ".partial").replace(folder / name)
            _sync_folder(folder)
        return {name: written}

    def save(
        self, name: str, facts: dict[str, Any], archives: dict[str, Any], segments: dict[str, str]
    ) -> None:
        partial = self.path / ".partial"
        with self._writing(partial):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            sums = {k: write_archive(partial / f"{k}.safetensors", v) for k, v in archives.items()}
            content = {"facts": facts, "archives": sums, "segments": segments}
            manifest = {
                "format_version": FORMAT_VERSION,
                "checksum": _manifest_checksum(FORMAT_VERSION, content),
                "content": content,
            }
            write_synced(partial / _MANIFEST, json.dumps(manifest, indent=1).encode())
            _sync_folder(partial)
            partial.rename(self.path / name)
            _sync_folder(self.path)

    def set_aside_after(self, name: str) -> None:
        """Rename the checkpoints that a resumed run stepped back over. Parts may be whole."""
        names = self.names()
        for newer in names[: names.index(name)]:
            shutil.rmtree(self.path / f"damaged-{newer}", ignore_errors=True)
            (self.path / newer).rename(self.path / f"damaged-{newer}")

    def prune(self, keep: int, best: str | None) -> None:
        """Keep the newest `keep` whole. The best stays too, but holds no segments alive."""
        names = self.names()
        needed: set[str] = set()
        wanted = {best}
        for name in names[:keep]:
            with contextlib.suppress(DamagedError):
                checkpoint = Checkpoint(self.path / name)
                needed.update(checkpoint.segments)
                wanted.add(checkpoint.facts.get("best"))  # its best, should a run fall back to it
        for name in set(names[keep:]) - wanted:
            self._remove(name)
        for segment in self.path.glob("segments/*.safetensors"):
            if segment.name not in needed:
                segment.unlink()

    def _remove(self, name: str) -> None:
        """Renamed first, so that a kill never leaves half a checkpoint under its name."""
        doomed = self.path / ".removed"
        shutil.rmtree(doomed, ignore_errors=True)
        (self.path / name).rename(doomed)
        shutil.rmtree(doomed)

    @contextlib.contextmanager
    def _writing(self, partial: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            with contextlib.suppress(OSError):
                partial.unlink()
            raise RunError(
                f"Cannot write a checkpoint in {self.path}: {error.strerror}. Earlier checkpoints "
                "are whole; run the same command again to resume."
            ) from None


def _manifest_checksum(version: int, content: Any) -> str:
    return checksum(json.dumps([version, content]).encode())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
