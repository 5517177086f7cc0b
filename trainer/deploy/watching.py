"""`evaluate --watch`: the settings under which an evaluation plays in a window."""

import dataclasses

from gymnasium.wrappers import HumanRendering

from trainer.envs.vector.grouped import DummyVecEnv
from trainer.errors import ConfigError
from trainer.run import environments
from trainer.run.settings import Settings
from trainer.system.screen import can_open_a_window


def watched(settings: Settings) -> Settings:
    """The settings with one evaluation environment, which is in this process and shows itself."""
    if settings.has_only_data:
        environments.no_environment()
    factory = environments.evaluation_factory(settings, 0)
    if factory.is_vector or not factory.takes_render_mode:
        raise ConfigError(
            f"{factory.name} cannot be watched. That needs a single environment which takes a "
            "render_mode, of 'human' or 'rgb_array'."
        )
    if not can_open_a_window():
        raise ConfigError(
            "There is no screen here to watch on. Film it instead, with --video=a.gif."
        )

    wrappers = settings.wrappers if settings.eval_wrappers is None else settings.eval_wrappers
    mode = "human"
    modes = getattr(factory.source, "metadata", {}).get("render_modes", ())
    if "human" not in modes and "rgb_array" in modes:  # as `gymnasium.make` does for an id
        mode, wrappers = "rgb_array", [*wrappers, HumanRendering]
    return dataclasses.replace(
        settings,
        vec_env_class=DummyVecEnv,
        n_eval_envs=1,
        eval_env_kwargs=(settings.eval_env_kwargs or {}) | {"render_mode": mode},
        eval_wrappers=wrappers,
    )
