"""Compare the settings that something was stored with to those that it is given now."""

import re
from collections.abc import Callable, Mapping

# Settings that an earlier release did not have, each with the value that its runs amount to.
_LATER_OF_RUNS = {
    "train_rl.info_keys": "[]",
    "train_rl.init_parts": "None",
    "train_rl.one_env_per_process": "None",
    "train_rl.autoreset_mode": "None",
    "train_rl.unique_env_indices": "True",
    "train_rl.teams": "None",
    "train_rl.fixed_agents": "{}",
    "train_rl.self_play": "None",
    "train_rl.eval_fixed_agents": "None",
}
_LATER_OF_LEARNERS = {"optimizer_class": "None", "optimizer_kwargs": "None"}
_LATER_OF_SAC = {"recurrent": "False", "recurrent_size": "64", "sequence_length": "16"}
_LATER_BY_ROLE = {
    "algorithm": _LATER_OF_LEARNERS | {"head_class": "None"},
    "curiosity": _LATER_OF_LEARNERS,
}


def with_later_settings(stored: Mapping[str, str]) -> dict[str, str]:
    """A run's stored settings, completed with those that did not exist when it was stored."""
    if not stored:
        return {}
    later = dict(_LATER_OF_RUNS)
    for role, settings in _LATER_BY_ROLE.items():
        owner = stored.get(f"train_rl.{role}", "").removeprefix("@")
        if f"{owner}.learning_rate" in stored:
            later |= {f"{owner}.{name}": value for name, value in settings.items()}
        if f"{owner}.log_std_init" in stored:  # The default, under which a run keeps its units.
            later[f"{owner}.rescale_actions"] = "True"
        if owner in ("SAC", "REDQ", "DroQ"):  # A user's subclass may have those names already.
            later |= {f"{owner}.{name}": value for name, value in _LATER_OF_SAC.items()}
    return {**stored, **{name: value for name, value in later.items() if name not in stored}}


def setting_changes(
    stored: Mapping[str, str], current: Mapping[str, str], matters_alone: Callable[[str], bool]
) -> dict[str, str]:
    """For each setting that differs, by name, a line such as 'PPO.gamma = 0.9 (was 0.99)'.

    A setting that only one side has may just be new in this release, so it counts only if
    `matters_alone` says so of its name.
    """
    changes = {}
    for name in sorted({*stored, *current}):
        old, new = stored.get(name), current.get(name)
        is_on_both_sides = old is not None and new is not None
        if not _is_same(old, new) and (is_on_both_sides or matters_alone(name)):
            changes[name] = f"{name} = {new or 'unset'} (was {old or 'unset'})"
    return changes


def _is_same(old: str | None, new: str | None) -> bool:
    """The first release stored a function that was named 'module:make' as `<make>`."""
    if old is None or new is None or "<" not in old:
        return old == new
    return _with_bare_names(old) == _with_bare_names(new)


def _with_bare_names(text: str) -> str:
    return re.sub(r"'[\w.]+:([\w.]+)'", r"<\1>", text)
