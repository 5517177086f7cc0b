"""Compare the settings that something was stored with to those that it is given now."""

from collections.abc import Callable, Mapping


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
        if old != new and (is_on_both_sides or matters_alone(name)):
            changes[name] = f"{name} = {new or 'unset'} (was {old or 'unset'})"
    return changes
