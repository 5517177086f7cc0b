"""The config that a run's folder keeps, and whether another one fits it."""

import dataclasses
from pathlib import Path

from trainer.config import registry
from trainer.config.effective_config import EffectiveConfig
from trainer.config.setting_changes import setting_changes, with_later_settings
from trainer.config.setting_types import Reference
from trainer.config.unread_settings import unread_settings
from trainer.errors import ConfigError
from trainer.run.environments import training_factory
from trainer.run.games.fixed_agents import fixed_agents_as_stored
from trainer.run.offline import normalizes_observations
from trainer.run.settings import Settings


def effective_config(train_rl: Reference, settings: Settings) -> EffectiveConfig:
    """Every setting in effect, as arguments of `train_rl` and of all that they refer to."""
    fields = dataclasses.fields(settings)
    arguments = {field.name: getattr(settings, field.name) for field in fields}
    arguments |= _absolute_paths(settings)
    arguments["env_kwargs"] = settings.env_kwargs or {}
    arguments |= fixed_agents_as_stored(settings)
    arguments["normalize_observations"] = normalizes_observations(settings)
    del arguments["output_dir"]
    if settings.has_only_data:
        del arguments["vec_env_class"]  # whose settings would be reported as having no effect

    config = EffectiveConfig()
    config.add_call(train_rl, arguments)
    if environment := training_factory(settings).configurable():  # also where an id names it
        config.add_fixed(environment)
    config.add_user_bindings()
    # Which algorithm it is cannot change. Its own settings are marked one by one.
    config.fixed.add("train_rl.algorithm")
    return config


def harmless_changes(stored: dict[str, str], config: EffectiveConfig, folder: Path) -> list[str]:
    """How a config differs from the settings of the run in `folder`, one line each.

    A change to a setting that is fixed is refused.
    """
    if not stored:
        return []
    # A value that was passed from Python, and not bound, did reach the workers.
    unread = {name: value for name, value in unread_settings(stored).items() if _is_bound(name)}
    stored = with_later_settings(stored) | unread
    # One of ours is on one side only if it is new in this release, or its owner was swapped.
    changes = setting_changes(stored, config.settings, matters_alone=is_users_setting)
    if refused := [text for name, text in changes.items() if name in config.fixed]:
        if unread:
            refused.append(
                f"The release that trained it did not send {', '.join(unread)} to its workers, "
                "which used the default. To go on as it was trained, give only --output_dir."
            )
        raise ConfigError(
            f"{folder} holds a run that this config does not fit. Nothing was changed.\n  "
            + "\n  ".join(refused)
            + f"\nChoose another --output_dir; add --init_from={folder} to start from its weights."
        )
    return list(changes.values())


def is_users_setting(name: str) -> bool:
    """Whether a setting, such as 'scope/Maze.size', belongs to a configurable of the user's."""
    owner = name.rpartition(".")[0].split("/")[-1]
    found = registry.matching(owner)
    return not (found and registry.is_ours(found[0]))


def _is_bound(name: str) -> bool:
    scope, _, setting = name.rpartition("/")
    owner, _, parameter = setting.partition(".")
    return parameter in registry.bindings().get((scope, f"trainer.{owner}"), {})


def _absolute_paths(settings: Settings) -> dict[str, Path]:
    """The paths that must be absolute, so that the run resumes from any working folder."""
    paths = {"trajectory_dump_dir": settings.trajectory_dump_dir}
    if settings.dataset and Path(settings.dataset).expanduser().exists():  # else it is a Minari id
        paths["dataset"] = settings.dataset
    return {name: Path(path).expanduser().absolute() for name, path in paths.items() if path}
