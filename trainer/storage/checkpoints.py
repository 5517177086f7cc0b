"""The checkpoints/ folder: atomic writes, checksums, fallback and retention.

A checkpoint is a folder of archives and a manifest. Data that only grows goes into segments,
which are written once and shared by the checkpoints that list them.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from absl import logging

from trainer.errors import ConfigError, RunError, suggestion
from trainer.storage.archives import (
    DamagedError,
    checksum,
    read_archive,
    read_stored,
    write_archive,
    write_synced,
)

Archives = dict[str, Any]  # what goes into each file of a checkpoint, by the file's name

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"epoch-(\d+)(?:\+(\d+))?(?:\.(\d+))?")  # epochs, steps beyond them, revision
_SEGMENT_NAME = re.compile(r"[\w-]+\.safetensors")


def checkpoint_name(epoch: int, steps_beyond: int = 0) -> str:
    """The name for `epoch` epochs, and some steps of the next if a signal cut that short."""
    return f"epoch-{epoch:06d}" + (f"+{steps_beyond}" if steps_beyond else "")


def next_revision(name: str) -> str:
    """The name for another checkpoint of the same step: 'epoch-000012.1' after 'epoch-000012'."""
    step, _, revision = name.partition(".")
    return f"{step}.{int(revision or 0) + 1}"


def is_revision_of(name: str, original: str) -> bool:
    """Whether `name` is `original`, or a later checkpoint of the same step."""
    return name.partition(".")[0] == original


class Checkpoint:
    """One checkpoint, whose manifest has been read and checked."""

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

    def read_if_any(self, archive: str) -> Any:
        return self.read(archive) if self.has(archive) else None

    def read_all(self) -> Archives:
        return {archive: self.read(archive) for archive in self._archives}

    def read_segments(self) -> Iterator[Any]:
        """Each segment, with the number of its 'ring'."""
        for name, expected in self.segments.items():
            if not _SEGMENT_NAME.fullmatch(name):
                raise DamagedError(f"'{name}' is not the name of a segment")
            segment = read_archive(self.path.parent / "segments" / name, expected)
            yield segment | {"ring": _ring_of(name)}


class Checkpoints:
    """All the checkpoints of one run."""

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "checkpoints"

    def names(self) -> list[str]:
        """The checkpoints' names, newest first."""
        found = filter(None, (_NAME.fullmatch(path.name) for path in self.path.glob("epoch-*")))
        ordered = sorted(found, key=lambda match: [int(number) for number in match.groups("0")])
        return [match[0] for match in reversed(ordered)]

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

    def extend_segments(
        self,
        name: str,
        earlier: dict[str, str],
        new: Iterable[dict[str, Any]],
        first_needed: int,
        ring: int = 0,
    ) -> dict[str, str]:
        """Write a ring's `new` segments of a checkpoint, and return all that it needs, for `save`.

        Each segment says which row is its 'last'. That ring's earlier ones that end before
        `first_needed` go. Only a run with several teams has more than one ring.
        """
        segments = {
            file: written
            for file, written in earlier.items()
            if _ring_of(file) != ring or _last_row(file) >= first_needed
        }
        folder = self.path / "segments"
        stem = re.sub(r"[^\w-]", "_", name) + (f"-ring-{ring}" if ring else "")
        for segment in new:
            file = f"{stem}-rows-{segment['last']}.safetensors"
            with self._writing(folder / ".partial"):
                folder.mkdir(parents=True, exist_ok=True)
                segments[file] = write_archive(folder / ".partial", segment)
                (folder / ".partial").replace(folder / file)
                _sync_folder(folder)
        return segments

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
        """Delete a checkpoint. It is renamed first, so that a kill leaves no half of it."""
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


def find_checkpoint(
    folder: str | os.PathLike, which: str | int, archives: tuple[str, ...]
) -> Checkpoint:
    """A run's 'last' or 'best' checkpoint, or an epoch's, in which these archives are whole."""
    checkpoints = Checkpoints(Path(folder).expanduser())
    newest = checkpoints.newest_whole(archives)
    if newest is None:
        raise ConfigError(
            f"{folder} holds no checkpoint. Give the folder of a run, as in --output_dir."
        )
    if which == "last":
        return newest
    if which == "best":
        name = newest.facts["best"]
        if not name:
            raise ConfigError(
                f"{folder} has no best checkpoint: its best_metric was never measured."
            )
    else:
        name = _name_of_epoch(checkpoints, str(which), folder)
    try:
        found = Checkpoint(checkpoints.path / Path(name).name)
        for archive in archives:
            found.read(archive)
    except DamagedError as error:
        raise ConfigError(f"The checkpoint {name} of {folder} is damaged: {error}.") from None
    return found


def _name_of_epoch(checkpoints: Checkpoints, epoch: str, folder: str | os.PathLike) -> str:
    names = checkpoints.names()
    if epoch.isdecimal() and checkpoint_name(int(epoch)) in names:
        return checkpoint_name(int(epoch))
    numbers = (name.removeprefix("epoch-") for name in names)
    choices = ["last", "best", *(str(int(number)) for number in numbers if number.isdecimal())]
    hint = suggestion("" if epoch.isdecimal() else epoch, choices)  # No number is near another.
    raise ConfigError(f"{folder} has no checkpoint '{epoch}'.{hint}")


def _ring_of(segment_file: str) -> int:
    found = re.search(r"-ring-(\d+)-", segment_file)
    return int(found[1]) if found else 0


def _last_row(segment_file: str) -> int:
    return int(segment_file.removesuffix(".safetensors").rpartition("-")[2])


def _manifest_checksum(version: int, content: Any) -> str:
    return checksum(json.dumps([version, content]).encode())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
