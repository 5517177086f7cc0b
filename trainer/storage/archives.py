"""Nests of arrays and plain values as safetensors and JSON. Nothing here can run code."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from trainer.errors import ConfigError

_NEST = "__nest__"  # the tensor that holds the JSON


class DamagedError(Exception):
    """A stored file is missing, or is not what was written."""


def check_storable(nest: Any) -> None:
    """Raise a TypeError that names the first thing that an archive cannot hold."""
    _encode(nest, {}, "")


def same_content(one: Any, other: Any) -> bool:
    """Whether two nests would be stored as the same bytes."""
    return _as_bytes(one) == _as_bytes(other)


def write_archive(path: Path, nest: Any) -> str:
    """Write and sync one file, and return its checksum."""
    data = _as_bytes(nest)
    write_synced(path, data)
    return checksum(data)


def read_stored(path: Path) -> bytes:
    """A stored file's bytes. Only a missing file counts as damage: other failures may pass."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path.name} is missing") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def read_archive(path: Path, expected_checksum: str) -> Any:
    data = read_stored(path)
    if checksum(data) != expected_checksum:
        raise DamagedError(f"{path.name} does not match its checksum")
    arrays = safetensors.numpy.load(data)
    return _decode(json.loads(arrays[_NEST].tobytes()), arrays)


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        write_synced(partial, data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _as_bytes(nest: Any) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    described = json.dumps(_encode(nest, arrays, "")).encode()
    return safetensors.numpy.save({**arrays, _NEST: np.frombuffer(described, np.uint8)})


def _encode(value: Any, arrays: dict[str, np.ndarray], name: str) -> Any:
    """A nest as JSON, with its arrays moved into `arrays`.

    Every JSON object is a one-key tag, so no key of the user's is mistaken for one.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return {"tensor": _encode(value.detach().cpu().numpy(), arrays, name)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        while name in arrays or name == _NEST:
            name += "'"
        arrays[name] = np.asarray(value, order="C")  # safetensors ignores strides
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, dict):
        return {
            "dict": [
                [_encode(key, arrays, name), _encode(item, arrays, f"{name}/{key}".lstrip("/"))]
                for key, item in value.items()
            ]
        }
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays, f"{name}/{i}") for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, bytes):
        return {"bytes": _encode(np.frombuffer(value, np.uint8), arrays, name)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"'{name}' is a {type(value).__name__}, which a checkpoint cannot hold. A state_dict may "
        "contain numbers, text, bytes, arrays, tensors, and lists, tuples and dicts of them."
    )


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("array", "scalar"):
        return np.array(arrays[content]) if tag == "array" else arrays[content][()]
    content = _decode(content, arrays)
    if tag == "tensor":
        import torch

        return torch.from_numpy(content)
    makers: dict[str, Any] = {"dict": dict, "tuple": tuple, "bytes": bytes}
    return makers[tag](content)
