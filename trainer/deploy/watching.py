"""`evaluate --watch`: the settings under which an evaluation plays in a window."""

import contextlib
import dataclasses
from typing import Any

import gymnasium as gym

from trainer.envs.factory import EnvFactory
from trainer.envs.games.joint import JointEnv
from trainer.envs.vector.grouped import DummyVecEnv
from trainer.errors import ConfigError
from trainer.run import environments
from trainer.run.process_modes import users_side
from trainer.run.settings import Settings
from trainer.system.screen import can_open_a_window

_FRAMES_A_SECOND = 30  # for an environment that names no rate


def watched(settings: Settings) -> Settings:
    """The settings with one evaluation environment, which is in this process and shows itself."""
    if settings.has_only_data:
        environments.no_environment()
    factory = environments.evaluation_factory(settings, 0)
    mode = None if factory.is_vector else _render_mode(factory)
    if mode is None:
        raise ConfigError(
            f"{factory.name} cannot be watched. That needs a single environment which takes a "
            "render_mode, and lists 'human' or 'rgb_array' in its metadata['render_modes']."
        )
    if not can_open_a_window():
        raise ConfigError(
            "There is no screen here to watch on. Film it instead, with --video=a.gif."
        )

    wrappers = settings.wrappers if settings.eval_wrappers is None else settings.eval_wrappers
    rendering = {"render_mode": mode} if factory.takes_render_mode else {}
    return dataclasses.replace(
        settings,
        vec_env_class=DummyVecEnv,
        n_eval_envs=1,
        eval_env_kwargs=(settings.eval_env_kwargs or {}) | rendering,
        eval_wrappers=wrappers if mode == "human" else [*wrappers, _with_a_window],
    )


def _render_mode(factory: EnvFactory) -> str | None:
    """The mode in which to watch, if there is one. Only a made environment shows what it has."""
    with users_side(), contextlib.closing(factory.build(0)[0]) as env:
        is_game = isinstance(env, JointEnv)
        drawing: Any = env.env if is_game else env
        if not is_game and getattr(drawing, "render_mode", None) == "rgb_array":
            return "rgb_array"  # Its observations may be made of those frames.
        listed = getattr(drawing, "metadata", {}).get("render_modes", ())
    usable = ("human",) if is_game else ("human", "rgb_array")
    return next((mode for mode in usable if mode in listed and factory.takes_render_mode), None)


def _with_a_window(env: gym.Env) -> gym.Env:
    """The environment, showing its 'rgb_array' frames."""
    rate = env.metadata.get("render_fps") or _FRAMES_A_SECOND
    env.metadata = env.metadata | {"render_modes": ["rgb_array"], "render_fps": rate}
    return gym.wrappers.HumanRendering(env)
