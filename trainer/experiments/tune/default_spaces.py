"""The space that `tune` searches where the config gives none."""

import re
from collections.abc import Collection
from typing import Any

from trainer.errors import ConfigError
from trainer.experiments.jobs.job import Description
from trainer.experiments.records import literal

_GAMMA = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
_LAMBDA = [0.8, 0.9, 0.95, 0.98, 1.0]
_STEPS = [16, 32, 64, 128, 256, 512, 1024, 2048]
_OFFLINE = {"return_steps": None, "gamma": None}  # None takes away what a base class gave

# These joined the default space after the first release.
NORMALIZATION = ("train_rl.normalize_observations", "train_rl.normalize_rewards")

# By class. Each adds to those of its bases, so a user's algorithm has the space of what it extends.
_SPACES: dict[str, dict[str, Any]] = {
    "Algorithm": {"learning_rate": ("log", 3e-5, 1e-2), "gamma": _GAMMA},
    "OnPolicy": {"n_steps": _STEPS, "ent_coef": ("log", 1e-6, 0.05)},
    "PPO": {
        "batch_size": [64, 128, 256, 512],
        "n_epochs": [4, 10, 20],
        "gae_lambda": _LAMBDA,
        "clip_range": [0.1, 0.2, 0.3],
    },
    "A2C": {"n_steps": [5, 8, 16, 32, 64], "gae_lambda": _LAMBDA},
    "REINFORCE": {"n_steps": _STEPS[2:], "gae_lambda": None},
    "AWR": {"n_steps": None, "ent_coef": None, "gae_lambda": _LAMBDA, "beta": ("log", 0.05, 5.0)},
    "PQN": {
        "ent_coef": None,
        "n_steps": _STEPS[:4],
        "batch_size": [64, 128, 256, 512],
        "n_epochs": [1, 2, 4],
        "q_lambda": [0.3, 0.65, 0.8, 0.95],
        "exploration_fraction": ("uniform", 0.02, 0.5),
        "exploration_final_eps": ("uniform", 0.0, 0.2),
    },
    "OffPolicy": {
        "batch_size": [64, 128, 256, 512],
        "tau": ("log", 0.002, 0.05),
        "return_steps": [1, 3, 5],
    },
    "DQN": {
        "batch_size": [32, 64, 128, 256],
        "tau": None,
        "target_update_interval": ("log_int", 100, 20_000),
        "exploration_fraction": ("uniform", 0.02, 0.5),
        "exploration_final_eps": ("uniform", 0.0, 0.15),
    },
    "TD3": {"action_noise": ("uniform", 0.05, 0.5)},
    "SAC": {"ent_coef_init": ("log", 0.05, 1.0)},
    "TD7": {
        "tau": None,
        "action_noise": ("uniform", 0.05, 0.5),
        "target_update_interval": ("log_int", 50, 500),
    },
    "CrossQ": {"tau": None, "ent_coef_init": ("log", 0.05, 1.0)},
    "TQC": {"ent_coef_init": ("log", 0.05, 1.0), "top_quantiles_to_drop_per_net": ("int", 0, 5)},
    "BC": {**_OFFLINE, "tau": None},
    "CQL": {**_OFFLINE, "conservative_weight": ("log", 0.1, 20.0)},
    "IQL": {**_OFFLINE, "expectile": ("uniform", 0.6, 0.95), "beta": ("log", 0.5, 10.0)},
    "Curiosity": {"learning_rate": ("log", 1e-4, 3e-3), "scale": ("log", 1e-4, 1.0)},
    "EpisodicCuriosity": {"scale": ("log", 3e-3, 0.3), "k": ("int", 2, 8)},
    "ICM": {"scale": ("log", 3e-4, 0.1), "beta": ("uniform", 0.05, 0.8)},
    "RND": {"scale": ("log", 3e-4, 0.1)},
}


def default_space(found: Description, total_steps: int, pinned: Collection[str]) -> dict[str, Any]:
    """The space for a config's algorithm and bonus. `pinned` names the settings to leave alone."""
    settings = found.settings
    space: dict[str, Any] = {}
    for role, classes in found.classes.items():
        owner = settings[f"train_rl.{role}"].removeprefix("@")
        merged: dict[str, Any] = {}
        for base in reversed(classes):
            merged |= _SPACES.get(base, {})
        if merged.get("n_steps"):
            merged["n_steps"] = _rollouts_that_fit(merged["n_steps"], settings, total_steps)
        if literal(settings.get(f"{owner}.bc_alpha")):  # TD3 offline, where it does not explore
            merged |= {**_OFFLINE, "action_noise": None, "bc_alpha": ("log", 0.3, 10.0)}
        if "SAC" in classes and literal(settings.get(f"{owner}.recurrent")):
            length = literal(settings[f"{owner}.sequence_length"])
            sizes = sorted({max(size // length, 1) * length for size in merged["batch_size"]})
            merged |= {"return_steps": None, "batch_size": sizes}
        for parameter, values in merged.items():
            name = f"{owner}.{parameter}"
            if values and name in settings and name not in pinned:
                if ramp := re.fullmatch(r"@(.*\b(?:linear|exponential))\(\)", settings[name]):
                    name = f"{ramp[1]}.start"  # A schedule keeps its shape.
                if name not in pinned and not settings[name].startswith("@"):
                    space.setdefault(name, values)
    space |= {name: [False, True] for name in _normalization(settings) if name not in pinned}
    if not space:
        raise ConfigError(
            "There is nothing to search by default: --config holds every such setting, or the "
            "algorithm lacks @gin.configurable. Give a space, as in "
            "tune.space = {'PPO.learning_rate': ('log', 1e-5, 1e-2)}"
        )
    return space


def _normalization(settings: dict[str, str]) -> list[str]:
    """Those of `NORMALIZATION` that can vary, and matter."""
    observations, rewards = NORMALIZATION
    algorithm, bonus = (
        settings.get(f"train_rl.{role}", "")[1:] for role in ("algorithm", "curiosity")
    )
    names = []
    # Weights from another run need the normalisation that they were trained with.
    if not literal(settings.get("train_rl.init_from")):
        if not literal(settings.get(f"{bonus}.load_from")):
            names.append(observations)
        if f"{algorithm}.gamma" in settings:  # BC reads no reward.
            names.append(rewards)
    return [name for name in names if name in settings]


def _rollouts_that_fit(choices: list[int], settings: dict[str, str], total_steps: int) -> list[int]:
    """The choices of `n_steps` that fit in an epoch, if there are at least two.

    A longer rollout would give its trial more steps, or fewer evaluations.
    """
    room = min(literal(settings["train_rl.steps_per_epoch"]), total_steps)
    fitting = [n for n in choices if n * literal(settings["train_rl.n_envs"]) <= room]
    return fitting if len(fitting) > 1 else []
