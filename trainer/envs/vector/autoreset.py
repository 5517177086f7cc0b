"""When a vector environment resets one of its environments, whether it says so or not."""

from typing import Any

import gymnasium as gym
import numpy as np
from absl import logging

from trainer.errors import ConfigError

Mode = gym.vector.AutoresetMode
SETTING = "train_rl.autoreset_mode"
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def declared_mode(env: Any, setting: str | None) -> Mode | None:
    """The mode that the user's setting gives, or else the environment's metadata, or None."""
    if setting:
        return getattr(Mode, setting.upper())
    given = (env.metadata or {}).get("autoreset_mode")
    try:
        return None if given is None else Mode(given)
    except ValueError:
        message = f"metadata['autoreset_mode'] is {given!r}, not an AutoresetMode. Set {SETTING}."
        raise ConfigError(message, SETTING) from None


def mode_shown_by(info: dict[str, Any], name: str) -> Mode:
    """The mode of an environment that declares none, from a step in which an episode ended."""
    if final_observations(info) is not None:
        return Mode.SAME_STEP
    logging.warning(
        "%s has no metadata['autoreset_mode'], and gives no final observation in its info. It is "
        "taken to reset in the step after an episode's last. Set %s to say what it does.",
        name,
        SETTING,
    )
    return Mode.NEXT_STEP


def require_reset_step(reward: np.ndarray, ended: np.ndarray, name: str) -> None:
    """Refuse next-step mode, if what should be steps of resetting did more."""
    if reward.any() or ended.any():
        raise ConfigError(
            f"{name} gave a reward or ended an episode in the step after an episode's last, so it "
            f"does not spend that step on a reset. Set {SETTING} = 'same_step' if it resets as an "
            "episode ends, or 'disabled' if it waits to be reset.",
            SETTING,
        )


def final_observations(info: dict[str, Any]) -> Any:
    """The last observations of the episodes that a same-step environment has reset, or None."""
    return next((info[key] for key in _FINAL_KEYS if key in info), None)


def with_batched_final_info(info: dict[str, Any]) -> dict[str, Any]:
    """The info, whose 'final_info' may be a dict for each environment, as in Gymnasium 0.29."""
    each = info.get("final_info")
    if each is None or isinstance(each, dict):
        return info
    batched: dict[str, Any] = {}
    for row, one in enumerate(each):
        for key, value in (one or {}).items():
            batched.setdefault(key, np.full(len(each), None))[row] = value
            batched.setdefault(f"_{key}", np.zeros(len(each), bool))[row] = True
    return info | {"final_info": batched}
