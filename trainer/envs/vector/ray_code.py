"""Find the user's own code, and pack it with the trainer's for a cluster's machines."""

import contextlib
import importlib.util
import os
import site
import sys
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.envs.factory import EnvFactory
from trainer.errors import ConfigError

_MAX_BYTES = 256 << 20
_TRAINER = Path(__file__).parents[2]
_SOURCES = (".py", ".gin")


def own_modules(factory: EnvFactory) -> list[str]:
    """The paths of the imported modules and packages that pip did not install."""
    entry = getattr(factory.source, "entry_point", None)  # which only a worker imports
    names = [*sys.modules, *([entry.partition(":")[0]] if isinstance(entry, str) else [])]
    folders = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    installed = [*folders, site.getusersitepackages()]
    installed += map(os.path.realpath, list(installed))
    found = []
    for name in sorted({name.partition(".")[0] for name in names} - {"trainer", "rl_trainer"}):
        with contextlib.suppress(ImportError, ValueError, AttributeError):
            if not name.startswith("__") and (spec := importlib.util.find_spec(name)):
                file = [spec.origin] if spec.has_location and spec.origin else []
                found += [Path(p).absolute() for p in spec.submodule_search_locations or file]
    return [
        str(path)
        for path in found
        if not any(map(path.is_relative_to, installed))
        and not {"site-packages", "dist-packages"} & set(path.parts)
    ]


def write_package(target: Path, modules: Iterable[str]) -> None:
    """Equal code gives equal bytes, so a cluster that has it already keeps its copy."""
    files: dict[str, Path] = {}
    for module in [_TRAINER, *map(Path, modules)]:
        for path in _files_of(module):
            files.setdefault(path.relative_to(module.parent).as_posix(), path)
    try:
        sizes = {path: path.stat().st_size for path in files.values()}
        if sum(sizes.values()) > _MAX_BYTES:
            raise ConfigError(
                f"Your modules hold over {_MAX_BYTES >> 20} MiB, which is too much to send to the "
                f"cluster. The largest file is {max(sizes, key=sizes.__getitem__)}. Install its "
                "package on every node, or move its data out."
            )
        with zipfile.ZipFile(target, "w") as package:
            for name, path in sorted(files.items()):
                package.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise ConfigError(f"Cannot pack {error.filename} ({error.strerror}).") from None


def _files_of(module: Path) -> Iterator[Path]:
    """A package goes whole, with its data. A module takes the sources beside it, which it may
    import later, unless one has the name of a module that the user's would hide.
    """
    if module.is_file():
        yield module
        for path in sorted(module.parent.iterdir()):
            if path.suffix in _SOURCES and path.is_file() and not _hides_another(path):
                yield path
    for folder, children, names in os.walk(module):
        children[:] = [name for name in children if name[0] != "." and name != "__pycache__"]
        if "metrics.jsonl" in names:  # a run's folder
            children.clear()
            continue
        yield from (p for name in names if name[0] != "." and (p := Path(folder, name)).is_file())


def _hides_another(path: Path) -> bool:
    """Here the user's folders are searched last, and on the cluster they come first."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        if path.suffix == ".py" and path.stem.isidentifier():
            spec = importlib.util.find_spec(path.stem)
            return bool(spec and Path(spec.origin or "").resolve() != path.resolve())
    return False
