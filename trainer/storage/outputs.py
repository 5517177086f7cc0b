"""Files that a command is asked to write."""

from pathlib import Path

from trainer.errors import ConfigError
from trainer.storage.archives import write_atomically


def output_path(name: str | None, flag: str, suffixes: tuple[str, ...]) -> Path:
    """Checked before the work is done."""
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
