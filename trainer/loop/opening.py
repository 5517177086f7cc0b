"""Take over a run's folder: start it afresh, or check that the config fits it and resume."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import logging

from trainer.config import registry
from trainer.config.effective_config import EffectiveConfig
from trainer.errors import ConfigError
from trainer.loop.environments import training_factory
from trainer.loop.parts import Parts, normalizes_observations
from trainer.loop.persistence import Persistence
from trainer.loop.settings import Settings
from trainer.storage.archives import write_atomically
from trainer.storage.folder import CONFIG_FILE, CONFIG_HEADER, written_settings


def effective_config(train_rl: Callable[..., Any], s: Settings) -> EffectiveConfig:
    config = EffectiveConfig()
    arguments = vars(s) | {"env_kwargs": s.env_kwargs or {}}
    arguments |= _absolute_paths(s) | {"normalize_observations": normalizes_observations(s)}
    if s.has_only_data:
        del arguments["vec_env_class"]  # whose settings would be reported as having no effect
    config.add_call(train_rl, {k: v for k, v in arguments.items() if k != "output_dir"})
    if environment := training_factory(s).configurable():  # also where an id names it
        config.add_fixed(environment)
    config.add_user_bindings()
    # Which algorithm it is cannot change. Its own settings are marked one by one.
    config.fixed.add("train_rl.algorithm")
    return config


def _absolute_paths(s: Settings) -> dict[str, Path]:
    """So that the run resumes from any working folder. A Minari id is no path."""
    paths = {"trajectory_dump_dir": s.trajectory_dump_dir}
    if s.dataset and Path(s.dataset).expanduser().exists():
        paths["dataset"] = s.dataset
    return {name: Path(path).expanduser().absolute() for name, path in paths.items() if path}


def changes(stored: dict[str, str], config: EffectiveConfig, folder: Path) -> list[str]:
    """The harmless differences from a stored run. Any other is refused."""
    differences = {
        name: f"{name} = {config.settings.get(name, 'unset')} (was {stored.get(name, 'unset')})"
        for name in sorted(stored | config.settings)
        if stored
        and stored.get(name) != config.settings.get(name)
        # One of ours is on one side only if it is new in this release, or its owner was swapped.
        and ((name in stored and name in config.settings) or _is_users(name))
    }
    if refused := [text for name, text in differences.items() if name in config.fixed]:
        raise ConfigError(
            f"{folder} holds a run that this config does not fit. Nothing was changed.\n  "
            + "\n  ".join(refused)
            + f"\nChoose another --output_dir; add --init_from={folder} to start from its weights."
        )
    return list(differences.values())


def _is_users(setting: str) -> bool:
    found = registry.matching(setting.rpartition(".")[0].split("/")[-1])
    return not (found and registry.is_ours(found[0]))


def stored_settings(folder: Path) -> dict[str, str]:
    metrics = folder / "metrics.jsonl"
    if not (metrics.exists() and metrics.stat().st_size):  # It failed at once: nothing to protect.
        return {}
    return written_settings(folder)


def open_run(parts: Parts, persistence: Persistence, config: EffectiveConfig) -> bool:
    """Returns False if the run is finished already. The folder must be locked."""
    checkpoint, clock = persistence.find(), parts.clock
    changed = changes(checkpoint.facts["settings"] if checkpoint else {}, config, parts.folder)
    if checkpoint:
        persistence.read_standing(checkpoint)
    persistence.open_recording(checkpoint)  # in a finished run too, which may have died publishing
    if checkpoint:
        standing = persistence.standing
        if (standing.stopped and not changed) or standing.epoch_start >= clock.total_steps:
            return False
        standing.stopped = False
        persistence.restore(checkpoint)
        logging.info("Resuming at step %s, after epoch %d.", f"{parts.steps_taken:,}", clock.epoch)
        for change in changed:
            logging.info("Changed: %s", change)
        learners = [parts.algorithm, *([parts.exploration.curiosity] if parts.exploration else [])]
        if persistence.was_stretched and any(one.depends_on_length for one in learners):
            logging.warning(
                "The run's length has changed, so schedules over the whole run stretch."
            )
    persistence.standing.settings = config.settings
    write_atomically(parts.folder / CONFIG_FILE, (CONFIG_HEADER + config.text()).encode())
    return True
