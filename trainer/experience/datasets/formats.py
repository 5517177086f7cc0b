"""Find a dataset by its path or Minari id, and open it in its format."""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.envs.suites import explaining_missing_extras
from trainer.errors import ConfigError, nearest
from trainer.experience.datasets.arrays import Arrays
from trainer.experience.datasets.base import BadDataError, Dataset
from trainer.experience.datasets.minari_reader import MinariEpisodes
from trainer.experience.datasets.minari_writer import METADATA, minari_root
from trainer.experience.datasets.npz import arrays_of

_MINARI_ID = re.compile(r"[\w-][\w/-]*-v\d+")
_HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
# What zipfile, NumPy, h5py and Minari raise on a file that is not what it should be.
_DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError, AssertionError, RuntimeError)


@contextlib.contextmanager
def reading(name: str | os.PathLike) -> Iterator[None]:
    """A block that turns whatever is wrong with the dataset into a ConfigError that names it."""
    try:
        yield
    except ConfigError:
        raise
    except BadDataError as error:
        problem = str(error)
    except PermissionError as error:
        problem = f"it cannot be read ({error.strerror})"
    except ImportError as error:  # Minari's other formats say what they need.
        problem = str(error).rstrip(".")
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        problem = f"it is truncated or damaged ({type(error).__name__}: {error})"
    else:
        return
    end = "" if problem.endswith("?") else "."
    raise ConfigError(f"Dataset {os.fspath(name)}: {problem}{end}", "train_rl.dataset")


def open_dataset(name: str | os.PathLike, files: contextlib.ExitStack) -> Dataset:
    """The dataset with this path or Minari id. `files` closes what it opens."""
    path = _locate(os.fspath(name))
    if path.name == "main_data.hdf5" and (path.parent / METADATA).is_file():
        path = path.parent
    if path.is_dir():
        for folder in (path / "data", path):
            if (folder / METADATA).is_file():
                return MinariEpisodes(folder)
        raise BadDataError(f"the folder is no Minari dataset: it has no data/{METADATA}")
    if path.suffix.lower() == ".npz":
        return Arrays(arrays_of(files.enter_context(zipfile.ZipFile(path))))
    if path.suffix.lower() not in _HDF5_SUFFIXES:
        raise BadDataError("a dataset is a Minari id or folder, an .npz file or an .hdf5 file")
    with explaining_missing_extras():
        import h5py

    arrays: dict[str, Any] = {}
    files.enter_context(h5py.File(path, "r")).visititems(
        lambda key, item: arrays.update({key: item} if isinstance(item, h5py.Dataset) else {})
    )
    return Arrays(arrays)


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if not _MINARI_ID.fullmatch(name):
        beside = [other.name for other in path.parent.glob("*")]
        meant = nearest(path.name, beside, 0.8)
        hint = f". Did you mean '{path.with_name(meant)}'?" if meant else ""
        raise BadDataError(f"there is no such file or folder{hint}")
    if not (minari_root() / name).is_dir():
        raise BadDataError(
            f"there is no such folder, here or in {minari_root()}. Nothing is downloaded unasked; "
            f"to fetch a public dataset, run: minari download {name}"
        )
    return minari_root() / name
