"""Write a Minari dataset that a kill at any moment leaves whole.

An HDF5 file that is being changed can be lost entirely, so none that a reader can see ever is.
Episodes go into parts, each written once. Minari's main_data.hdf5 holds only links into them, and
it and metadata.json are replaced by renaming.
"""

import ast
import contextlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from gymnasium import spaces

from trainer.envs.spaces import Leaf
from trainer.envs.spec import MASK, EnvSpec
from trainer.envs.suites import explaining_missing_extras
from trainer.errors import ConfigError, RunError
from trainer.experience.datasets.episodes import RecordedEpisode
from trainer.experience.datasets.hdf5_output import Hdf5Output
from trainer.storage.archives import write_atomically
from trainer.storage.folder import written_settings

FORMAT_VERSION = 1
METADATA, _INDEX, _NOTES = "metadata.json", "main_data.hdf5", "rl_trainer"
_MINARI_VERSION = "0.5.4"  # whose layout this is, whichever is installed


def minari_root() -> Path:
    """Where Minari looks up ids. Its own function for this creates the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def our_notes(metadata: Any, folder: Path) -> dict[str, Any]:
    """What we add to the metadata. Empty for a dataset that something else wrote."""
    notes = metadata.get(_NOTES, {}) if isinstance(metadata, dict) else {}
    if notes.get("format_version", 0) > FORMAT_VERSION:
        raise ConfigError(f"{folder} was recorded by a later release. Upgrade rl-trainer.")
    return notes


class Origin(NamedTuple):
    """Where a recording's episodes come from."""

    run: Path | None = None  # the folder of the training run, if it is one
    state: dict[str, Any] | None = None  # what `seal` returned, at the checkpoint that it resumes
    may_go_back: bool = False  # whether that is an older one, because the latest is damaged


_NO_RUN = Origin()


class MinariWriter:
    """A recording's writer: `add` episodes, `seal` them on the disk, then `publish` them.

    Nothing is written before `open`. `facts` go into the metadata.
    """

    def __init__(self, folder: str | os.PathLike, spec: EnvSpec, facts: dict[str, Any]) -> None:
        with explaining_missing_extras():
            import h5py
            from minari.serialization import serialize_space

        if not os.fspath(folder):
            raise _refusal("it is empty. Give a folder")
        self.folder = Path(folder).expanduser()
        self._data = self.folder / "data"
        self._spec = spec
        self._h5py = h5py
        self._metadata = facts | {
            "dataset_id": _dataset_id(self.folder),
            "minari_version": _MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": serialize_space(_storable(spec.observation_space)),
            "action_space": serialize_space(_storable(spec.action_space)),
        }
        self._observations = [_place("observations", leaf) for leaf in spec.observations]
        self._actions = [_place("actions", leaf) for leaf in spec.actions]
        self._lock = filelock.FileLock(self._data / ".lock", timeout=0)
        self._id = uuid.uuid4().hex
        self._run: str | None = None  # the run that records, as a path from the dataset's folder
        self.episodes = 0
        self.steps = 0
        self._edges = [0]  # part i holds the episodes from edge i up to edge i + 1
        self._linked = 0  # parts
        self._part: Hdf5Output | None = None

    def continues(self, origin: Origin) -> bool:
        """Whether the folder holds the recording that `origin` resumes. Other data is refused."""
        run, state = origin.run, origin.state
        try:
            existing = next(p for p in (self._data, *self._data.absolute().parents) if p.exists())
            if not existing.is_dir():
                raise _refusal(f"{existing} is a file, not a folder")
            metadata = _read_json(self._data / METADATA)
            notes = our_notes(metadata, self.folder)
            if state and notes.get("id") == state["id"]:
                self._require_own(origin, metadata)
                return True
            found = [*self._data.glob("[!.]*")]
            if not (run and run.resolve().is_relative_to(self.folder.resolve())):
                found += (path for path in self.folder.glob("[!.]*") if path != self._data)
        except OSError as error:
            raise _refusal(f"cannot use {self.folder} ({error.strerror})") from None
        if found and not (notes and metadata["total_episodes"] == 0):
            what = "a dataset" if metadata else f"'{found[0].name}'"
            raise _refusal(
                f"{self.folder} holds {what} that is not this recording's. Nothing was changed. "
                "Choose a new or empty folder"
            )
        return False

    def open(self, origin: Origin = _NO_RUN) -> bool:
        """Start a recording, or return to where that of `origin` stood. Returns True for that."""
        state = origin.state
        self.continues(origin)
        try:
            self._data.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise _refusal(f"another process is recording into {self.folder}") from None
        except OSError as error:
            raise _refusal(f"cannot write in {self.folder} ({error.strerror})") from None
        found = _read_json(self._data / METADATA)
        if resumed := self.continues(origin):  # again, now that nobody else can change it
            assert state
            self._id, self._edges, self.steps = state["id"], list(state["edges"]), state["steps"]
            self.episodes, self._metadata = self._edges[-1], found | self._metadata
        if origin.run:
            self._run = os.path.relpath(origin.run.resolve(), self.folder.resolve())
        parts = {self._data / _part_name(first) for first in self._edges[:-1]}
        if missing := sorted(path for path in parts if not path.is_file()):
            raise _refusal(f"{missing[0]} is missing. Put it back, or choose a new folder")
        with self._writing():
            # The metadata may never count an episode that the index lacks.
            if found.get("total_episodes", 0) >= self.episodes:
                self._write_metadata()
            self._write_index()
            self._write_metadata()
            for path in set(self._data.glob("episodes-*.hdf5")) - parts:
                path.unlink()
        return resumed

    def add(self, episode: RecordedEpisode) -> None:
        count, spec = len(episode.reward), self._spec
        is_last = np.arange(count) == count - 1
        leaves = [episode.obs[leaf.name] for leaf in spec.observations]
        arrays = {
            **dict(zip(self._observations, leaves, strict=True)),
            **dict(zip(self._actions, spec.unpack_leaves(episode.action), strict=True)),
            **({f"infos/{MASK}": episode.obs[MASK]} if spec.masked else {}),
            "rewards": episode.reward,
            "terminations": is_last & episode.terminated,
            "truncations": is_last & (not episode.terminated),
        }
        with self._writing():
            if self._part is None:
                self._part = Hdf5Output(self._data / ".part.partial", "w")
            group = self._part.root.create_group(f"episode_{self.episodes}")
            group.attrs.update(id=self.episodes, total_steps=count)
            for name, array in arrays.items():
                is_image = array.dtype == np.uint8 and array.ndim > 2
                group.create_dataset(name, data=array, compression=1 if is_image else None)  # gzip
            self._part.check()
        self.episodes, self.steps = self.episodes + 1, self.steps + count

    def seal(self) -> dict[str, Any]:
        """Put the added episodes on the disk for good, and return a state that `open` takes."""
        if self._part is not None:
            with self._writing():
                self._part.close()
                self._part = None
                _put_in_place(self._data / ".part.partial", _part_name(self._edges[-1]))
            self._edges.append(self.episodes)
        return {"id": self._id, "edges": list(self._edges), "steps": self.steps}

    def publish(self) -> None:
        """Let readers see the sealed episodes. Called straight after `seal`."""
        if self._linked < len(self._edges) - 1:
            with self._writing():
                self._write_index()
                self._write_metadata()

    def close(self) -> None:
        """Drops the episodes that are not sealed."""
        if self._part is not None:
            with contextlib.suppress(OSError, RuntimeError):
                self._part.close()
            (self._data / ".part.partial").unlink(missing_ok=True)
            self._part = None
        self._lock.release()

    def _require_own(self, origin: Origin, metadata: dict[str, Any]) -> None:
        """Refuse a recording that a run shares only its past with, as a copy of a run does."""
        assert origin.run and origin.state
        notes = metadata[_NOTES]
        if metadata["total_episodes"] != notes["episodes"]:
            raise _refusal(f"something else has added to {self.folder}. Choose a new folder")
        owner = (self.folder / notes["run"]).resolve() if notes.get("run") else None
        known = origin.state["edges"][-1]
        if owner and owner != origin.run.resolve() and _records_into(owner, self.folder):
            problem = f"is the recording of {owner}, and {origin.run} is a copy of that run"
        elif notes["episodes"] > known and not origin.may_go_back:
            problem = (
                f"holds {notes['episodes']:,} episodes, and the last checkpoint in {origin.run} "
                f"knows only {known:,}, as an earlier copy of the run would"
            )
        else:
            return
        raise _refusal(
            f"{self.folder} {problem}. Nothing was changed. Give this run a new folder, or set "
            "train_rl.trajectory_dump_dir = None"
        )

    def _write_index(self) -> None:
        partial = self._data / ".index.partial"
        if self._linked:
            shutil.copyfile(self._data / _INDEX, partial)
        with contextlib.closing(Hdf5Output(partial, "r+" if self._linked else "w")) as index:
            for first, end in itertools.pairwise(self._edges[self._linked :]):
                for name in (f"episode_{number}" for number in range(first, end)):
                    index.root[name] = self._h5py.ExternalLink(_part_name(first), name)
        _put_in_place(partial, _INDEX)
        self._linked = len(self._edges) - 1

    def _write_metadata(self) -> None:
        notes = {"format_version": FORMAT_VERSION, "id": self._id, "spec": self._spec.description}
        notes["episodes"] = self.episodes  # Minari's count grows if someone adds through Minari.
        notes["run"] = self._run
        size = sum(path.stat().st_size for path in self._data.glob("*.hdf5"))
        totals = {"total_episodes": self.episodes, "total_steps": self.steps}
        metadata = self._metadata | totals | {"dataset_size": round(size / 1e6, 1), _NOTES: notes}
        write_atomically(self._data / METADATA, json.dumps(metadata).encode())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RunError(
                f"Cannot write the dataset in {self.folder}: {cause}. Its episodes so far are "
                "whole; run the same command again to go on."
            ) from None


def _refusal(problem: str) -> ConfigError:
    return ConfigError(f"--trajectory_dump_dir: {problem}.", "train_rl.trajectory_dump_dir")


def _records_into(run: Path, folder: Path) -> bool:
    """Whether there is a run in `run` that records into `folder`. One that has moved is not."""
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError):
        setting = written_settings(run).get("train_rl.trajectory_dump_dir", "None")
        return folder.samefile(ast.literal_eval(setting))
    return False


def _part_name(first: int) -> str:
    return f"episodes-{first:09d}.hdf5"


def _put_in_place(partial: Path, name: str) -> None:
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(partial.with_name(name))


def _read_json(path: Path) -> Any:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def _dataset_id(folder: Path) -> str:
    """Under Minari's root, the id by which Minari finds the folder."""
    folder, root = folder.resolve(), minari_root().resolve()
    inside = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else ""
    if re.fullmatch(r"([\w-][\w/-]*[\w-]/)?[\w-]+-v\d+", inside):
        return inside
    name = re.sub(r"[^\w-]+", "_", folder.name) or "recording"
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _storable(space: Any) -> Any:
    """The space without its text, which the trainer never sees."""
    if isinstance(space, spaces.Dict):
        if odd := [k for k in space if not isinstance(k, str) or "/" in k or k in ("", ".")]:
            raise _refusal(f"Minari cannot store the key {odd[0]!r}. Rename it with a wrapper")
        parts = [(k, _storable(x)) for k, x in space.items() if not isinstance(x, spaces.Text)]
        return spaces.Dict([(key, part) for key, part in parts if part != spaces.Dict()])
    if isinstance(space, spaces.Tuple):
        if any(isinstance(part, spaces.Text) for part in space):
            raise _refusal("text inside a Tuple cannot be recorded. Remove it with a wrapper")
        return spaces.Tuple(map(_storable, space))
    return space


def _place(root: str, leaf: Leaf) -> str:
    """The path of a leaf's array in an episode's group. A number is a position in a Tuple."""
    return "/".join([root, *(k if isinstance(k, str) else f"_index_{k}" for k in leaf.path)])
