"""Take over a run's folder: start it afresh, or check that the config fits it and resume."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import logging

from trainer.loop.parts import Parts
from trainer.loop.persistence import Persistence
from trainer.loop.settings import Settings
from trainer.run.archives import write_atomically
from trainer.run.config.writing import EffectiveConfig
from trainer.run.errors import ConfigError
from trainer.run.folder import CONFIG_FILE, CONFIG_HEADER


def effective_config(train_rl: Callable[..., Any], s: Settings) -> EffectiveConfig:
    config = EffectiveConfig()
    arguments = vars(s) | {"env_kwargs": s.env_kwargs or {}}
    config.add_call(train_rl, {k: v for k, v in arguments.items() if k != "output_dir"})
    config.add_user_bindings()
    config.fixed.add(
        "train_rl.algorithm"
    )  # which one it is; its own settings are marked one by one
    return config


def changes(stored: dict[str, str], config: EffectiveConfig, folder: Path) -> list[str]:
    """The harmless differences from a stored run. Any other is refused."""
    differences = {
        name: f"{name} = {value} (was {stored[name]})"
        for name, value in config.settings.items()
        if stored.get(name, value) != value
    }
    if refused := [text for name, text in differences.items() if name in config.fixed]:
        raise ConfigError(
            f"{folder} holds a run that this config does not fit. Nothing was changed.\n  "
            + "\n  ".join(refused)
            + f"\nChoose another --output_dir; add --init_from={folder} to start from its weights."
        )
    return list(differences.values())


def stored_settings(folder: Path) -> dict[str, str]:
    """From config.gin, which has one `name = value` on each line."""
    path, metrics = folder / CONFIG_FILE, folder / "metrics.jsonl"
    if not (metrics.exists() and metrics.stat().st_size):  # It failed at once: nothing to protect.
        return {}
    lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    pairs = (line.removeprefix("# Given from Python: ").partition(" = ") for line in lines)
    return {name: value for name, equals, value in pairs if equals}


def open_run(parts: Parts, persistence: Persistence, config: EffectiveConfig) -> bool:
    """Returns False if the run is finished already. The folder must be locked."""
    checkpoint, clock = persistence.find(), parts.clock
    changed = changes(checkpoint.facts["settings"] if checkpoint else {}, config, parts.folder)
    if checkpoint:
        persistence.read_standing(checkpoint)
        standing = persistence.standing
        if (standing.stopped and not changed) or standing.epoch_start >= clock.total_steps:
            return False
        standing.stopped = False
        persistence.restore(checkpoint)
        logging.info(
            "Resuming at step %s, after epoch %d.", f"{parts.experience.end:,}", clock.epoch
        )
        for change in changed:
            logging.info("Changed: %s", change)
        if persistence.was_stretched and parts.algorithm.set_schedules(clock):
            logging.warning(
                "The run's length has changed, so schedules over the whole run stretch."
            )
    persistence.standing.settings = config.settings
    write_atomically(parts.folder / CONFIG_FILE, (CONFIG_HEADER + config.text()).encode())
    return True
