"""Files that a user has asked us to write."""

import os
from pathlib import Path

from trainer.errors import ConfigError
from trainer.storage.archives import write_atomically

MODEL_SUFFIXES = (".onnx", ".h")
VIDEO_SUFFIXES = (".gif", ".mp4")


def output_path(name: str | os.PathLike | None, flag: str, suffixes: tuple[str, ...]) -> Path:
    """The file that `flag` names, checked before the work is done."""
    path = Path(name or "").expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ConfigError(f"{flag} takes the name of a {' or '.join(suffixes)} file to write.")
    return path


def write_output(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
