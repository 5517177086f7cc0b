"""Read the numbers that `train_rl.info_keys` names from a step's `info`."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.envs.spec import BadOutputError
from trainer.errors import ConfigError

SETTING = "train_rl.info_keys"
_LARGEST = float(np.finfo(np.float32).max)
_ABSENT = object()


def read_number(info: Any, key: str, who: str) -> float:
    """The number under `key` in one environment's info. Errors call the environment `who`."""
    value = _look_up(info, key)
    if value is _ABSENT:
        raise missing_key(info, key, who)
    if type(value) is not float:
        value = _as_float(value, info, key, who)
    if not abs(value) <= _LARGEST:  # which a NaN fails too
        raise BadOutputError(f"info['{key}'] is {value}, which is not a finite float32")
    return value


def read_numbers(info: dict[str, Any], key: str, rows: np.ndarray, name: str) -> np.ndarray:
    """The numbers under `key` in a vector environment's info, where `rows` is true."""
    values = _column(info, key, rows)
    if values is not None:
        return values
    # Row by row, which takes any type of number and names the environment that is at fault.
    found = []
    for row in rows.nonzero()[0].tolist():
        try:
            found.append(read_number(row_of(info, row), key, f"Environment {row} ({name})"))
        except BadOutputError as error:
            raise BadOutputError(f"in environment {row}, {error}") from None
    return np.array(found, np.float64)


def row_of(info: dict[str, Any], row: int) -> dict[str, Any]:
    """One environment's part of a vector info.

    A vector info holds an array for each key, and under '_key' the rows in which the key is set.
    """
    found = {}
    for key, value in info.items():
        if str(key).startswith("_"):
            continue
        has_row = isinstance(value, np.ndarray) and value.ndim > 0 and len(value) > row
        if not has_row and not isinstance(value, dict):
            continue
        if f"_{key}" not in info or info[f"_{key}"][row]:
            found[key] = value[row] if has_row else row_of(value, row)
    return found


def missing_key(info: Any, key: str, who: str) -> ConfigError:
    """The error for an info that lacks `key`."""
    return ConfigError(
        f"{who} gave no '{key}' in the info of a step. {_keys_in_words(info)} Every step must give "
        f"a number for each of {SETTING}, and for an algorithm's cost_key; 0 will do.",
        SETTING,
    )


def _look_up(info: Any, key: str) -> Any:
    """The value under `key`, in which '/' may lead into a nested dict."""
    if type(info) is not dict and not isinstance(info, Mapping):
        return _ABSENT
    if key in info:
        return info[key]
    outer, slash, inner = key.partition("/")
    return _look_up(info.get(outer), inner) if slash else _ABSENT


def _as_float(value: Any, info: Any, key: str, who: str) -> float:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, int | float | numbers.Real):
        return float(value)
    raise ConfigError(
        f"{who} gave info['{key}'] = {value!r:.60}, but each of {SETTING} must be one number. "
        f"{_keys_in_words(info)}",
        SETTING,
    )


def _column(info: dict[str, Any], key: str, rows: np.ndarray) -> np.ndarray | None:
    """The usual case of `read_numbers`, a good number in every row, or else None."""
    values = _look_up(info, key)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return None
    if values.shape not in ((len(rows),), (len(rows), 1)):
        return None
    outer, slash, inner = key.rpartition("/")
    is_set = _look_up(info, f"_{key}" if key in info else f"{outer}{slash}_{inner}")
    if is_set is not _ABSENT and not np.asarray(is_set)[rows].all():
        return None
    wanted = values.ravel()[rows].astype(np.float64)
    return wanted if (np.abs(wanted) <= _LARGEST).all() else None


def _keys_in_words(info: Any) -> str:
    keys = _keys_of(info) if isinstance(info, Mapping) else []
    return f"Its keys are {', '.join(map(repr, keys))}." if keys else "It has no keys."


def _keys_of(info: Mapping[Any, Any]) -> list[str]:
    keys = []
    for key, value in info.items():
        if isinstance(value, Mapping) and value and value is not info:
            keys += [f"{key}/{inner}" for inner in _keys_of(value)]
        else:
            keys.append(str(key))
    return keys
