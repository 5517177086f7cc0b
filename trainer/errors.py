"""The errors that the command line reports without a traceback of ours."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A mistake in flags, config or data, or in what was asked of a run or a policy.

    `message` says what was found and what to do. `setting` is the one at fault, such as
    'PPO.gamma', if there is one.
    """

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.message = message  # gin appends a paragraph of its own to str(error)
        self.setting = setting


class RunError(RuntimeError):
    """A failure while running. The message includes the traceback that caused it, if any."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error: the nearest choice, or all of them if they are few."""
    choices = sorted(set(choices))
    if match := nearest(name, choices):
        return f" Did you mean '{match}'?"
    return f" The choices are {', '.join(choices)}." if 0 < len(choices) <= 30 else ""
