"""Find an id in PettingZoo's registries."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.envs.registration import load_env_creator

from trainer.envs.suites import explaining_missing_extras

_REGISTERED_BY = {"mpe/": "mpe2", "(atari|butterfly|classic|sisl)/": "pettingzoo"}


class RegisteredGame(NamedTuple):
    """What makes a registered PettingZoo environment."""

    creator: Callable[..., Any]
    kwargs: dict[str, Any]


def registered_games(name: str) -> dict[str, Any]:
    """PettingZoo's entries by id, if `name` or the user imports it. Parallel ones are preferred."""
    for pattern, module in _REGISTERED_BY.items():
        if re.match(pattern, name):
            with explaining_missing_extras():
                importlib.import_module(module)
    pettingzoo = sys.modules.get("pettingzoo")
    return getattr(pettingzoo, "aec_registry", {}) | getattr(pettingzoo, "parallel_registry", {})


def find_game(name: str) -> RegisteredGame | None:
    """The game with this id, whose version may be written '-v3' or '_v3', or left out."""
    entries = registered_games(name)
    versions = [entry for entry in entries.values() if entry.id.rpartition("-v")[0] == name]
    latest = max(versions, key=lambda entry: entry.version, default=None)
    entry = entries.get(re.sub(r"_v(\d+)$", r"-v\1", name), latest)
    if entry is None:
        return None
    with explaining_missing_extras():
        creator = entry.entry_point
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
    limit = {} if entry.max_cycles in (None, -1) else {"max_cycles": entry.max_cycles}
    return RegisteredGame(creator, limit | entry.kwargs)
