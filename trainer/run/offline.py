"""Whether a run is offline, and which settings go together with that."""

import functools
from typing import Any

from trainer.algorithms.core.off_policy import OffPolicy
from trainer.config import registry
from trainer.config.setting_types import Reference
from trainer.errors import ConfigError
from trainer.run.settings import Settings

_OFFLINE = "@BC, @CQL, @IQL, or @TD3 with TD3.bc_alpha = 2.5"


def learns_offline(settings: Settings) -> bool:
    """Whether the run only learns, and never collects. Refuses settings that do not go together."""
    algorithm = settings.algorithm_class
    name = algorithm.__name__
    offline = False
    if issubclass(algorithm, OffPolicy):
        offline = algorithm.is_offline(arguments_of(settings.algorithm))
        if offline and settings.dataset is None:
            subject = name if algorithm.offline else f"{name} with bc_alpha"
            raise ConfigError(
                f"{subject} learns from recorded data. Set train_rl.dataset to a Minari id or "
                "folder, or an .npz or .hdf5 file. Any run records one with --trajectory_dump_dir.",
                "train_rl.algorithm",
            )
    elif settings.dataset is not None:
        raise ConfigError(
            f"{name} learns only from its own latest steps, so it cannot use a dataset. To learn "
            f"offline, set train_rl.algorithm to {_OFFLINE}. @DQN, @SAC and @TD3 put a dataset "
            "into their replay, and then train online.",
            "train_rl.dataset",
        )
    if settings.has_only_data and not offline:
        raise ConfigError(
            f"{name} puts a dataset into its replay and then trains online, so it needs an "
            f"environment. Set train_rl.env_name, or learn from the data alone with {_OFFLINE}.",
            "train_rl.algorithm",
        )
    if settings.held_out and not offline:
        raise ConfigError(f"train_rl.held_out is for {_OFFLINE}.", "train_rl.held_out")
    if offline and settings.trajectory_dump_dir is not None:
        raise ConfigError(
            f"{name} collects no episodes here, so there are none for --trajectory_dump_dir. Give "
            "that flag to `evaluate` afterwards."
        )
    if offline and settings.async_mode:
        message = "An offline run collects nothing, so --async_mode has nothing to overlap."
        raise ConfigError(message, "train_rl.async_mode")
    return offline


def normalizes_observations(settings: Settings) -> bool:
    """The setting, or by default whether the run is offline, as the published methods have it."""
    if settings.normalize_observations is None:
        return learns_offline(settings)
    return settings.normalize_observations


def info_keys_of(settings: Settings) -> tuple[str, ...]:
    """`train_rl.info_keys`, and then those that the algorithm needs."""
    needed = settings.algorithm_class.needed_info_keys(arguments_of(settings.algorithm))
    return tuple(dict.fromkeys([*settings.info_keys, *needed]))


def arguments_of(algorithm: Reference) -> dict[str, Any]:
    """The arguments that an algorithm will be built with, from gin and `functools.partial`."""
    if isinstance(algorithm, functools.partial):
        return arguments_of(algorithm.func) | algorithm.keywords
    reference = registry.scoped_references().get(id(algorithm))
    configurable = reference.configurable if reference else registry.configurable_of(algorithm)
    if not configurable:
        return {}
    scopes = reference.scopes if reference else []
    bindings = registry.bindings()
    arguments = {}
    for depth in range(len(scopes) + 1):
        scope = "/".join(scopes[:depth])
        for name, value in bindings.get((scope, configurable.selector), {}).items():
            while key := registry.macro_key(value):
                value = bindings[key]["value"]
            arguments[name] = value
    return arguments
