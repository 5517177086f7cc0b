"""What we know of the standard suites: who registers their ids, and which extra installs them."""

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from trainer.errors import ConfigError

_REGISTERED_BY = {
    r"ALE/|\w+(NoFrameskip|Deterministic)-v|(Pong|Breakout)-v": "ale_py",
    r"MiniGrid-|BabyAI-": "minigrid",
    r"\w+BulletEnv-": "pybullet_envs_gymnasium",
    r"Vizdoom": "vizdoom.gymnasium_wrapper",
    r"MinAtar/": "trainer.envs.minatar_games",
}
_STANDARD_PACKAGES = (
    "trainer",
    "gymnasium",
    "minatar",
    "mpe2",
    "pettingzoo",
    *(module.partition(".")[0] for module in _REGISTERED_BY.values()),
)
_EXTRAS = {
    "ale_py": "atari",
    "cv2": "atari",
    "minatar": "minatar",
    "minigrid": "minigrid",
    "mpe2": "pettingzoo",
    "pettingzoo": "pettingzoo",
    "pybullet_envs_gymnasium": "pybullet",
    "mujoco": "mujoco",
    "Box2D": "box2d",
    "envpool": "envpool",
    "pygame": "video",
    "imageio": "video",
    "imageio_ffmpeg": "video",
    "vizdoom": "vizdoom",
    "minari": "offline",
    "h5py": "offline",
    "matplotlib": "report",
    "mlflow": "mlflow",
    "wandb": "wandb",
    "optuna": "tune",
    "ray": "ray",
}


def is_standard(module: str | None) -> bool:
    """Whether a module is in a package whose environments are known to keep to themselves."""
    if module == gym.make.__module__:  # which makes anyone's
        return False
    return re.split(r"[.:]", module or "")[0] in _STANDARD_PACKAGES


def import_suite_of(env_id: str) -> str:
    """Import the package that registers this id, if we know one, and return its name."""
    for pattern, module in _REGISTERED_BY.items():
        if re.match(pattern, env_id):
            with explaining_missing_extras():
                importlib.import_module(module)
            return module
    return ""


@contextlib.contextmanager
def explaining_missing_extras() -> Iterator[None]:
    """Turn the failed import of an optional package into the command that installs it."""
    try:
        yield
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        missing = str(getattr(error.__cause__ or error, "name", "")).partition(".")[0]
        if missing not in _EXTRAS:
            raise
        raise ConfigError(
            f"This needs the package {missing}: pip install 'rl-trainer[{_EXTRAS[missing]}]' "
            f"(in a checkout, pip install -e '.[{_EXTRAS[missing]}]')."
        ) from None


def render(find: Callable[[str], Any]) -> Any:
    """A frame, or None from an environment that cannot draw."""
    with explaining_missing_extras(), contextlib.suppress(NotImplementedError):
        return (find("render") or (lambda: None))()


def step_limit(find: Callable[[str], Any]) -> int | None:
    """The steps that the outermost TimeLimit wrapper allows, if there is one."""
    return find("_max_episode_steps")


def true_observation_space(env: Any) -> Any:
    """The observation space, corrected where a suite declares a misleading one.

    MiniGrid declares its grid as an image, but it holds codes: object, colour and state.
    """
    space = env.observation_space
    bases = type(getattr(env, "unwrapped", env)).__mro__
    if not any(base.__name__ == "MiniGridEnv" for base in bases):
        return space
    core = env.unwrapped
    grids = [(core.agent_view_size, core.agent_view_size, 3), (core.width, core.height, 3)]

    def corrected(part: Any) -> Any:
        if isinstance(part, gym.spaces.Dict):
            return gym.spaces.Dict([(key, corrected(item)) for key, item in part.items()])
        if isinstance(part, gym.spaces.Box) and part.dtype == np.uint8 and part.shape[-3:] in grids:
            return gym.spaces.MultiDiscrete(np.broadcast_to([11, 6, 4], part.shape), np.uint8)
        return part

    return corrected(space)
