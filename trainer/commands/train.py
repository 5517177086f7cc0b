"""`train`, the default command: train a new run, or resume one."""

from pathlib import Path

from absl.flags import FlagValues

from trainer.commands.arguments import configured, stored_config, warn_of_unused
from trainer.storage.folder import CONFIG_FILE


def main(flags: FlagValues) -> None:
    names_only_a_run = flags.output_dir and not flags.config_file and not _names_a_task(flags)
    stored = stored_config(flags) if names_only_a_run else None
    with configured(flags, stored) as (settings, config):
        from trainer.training import train

        train(settings, when_built=lambda: warn_of_unused(config, settings))


def _names_a_task(flags: FlagValues) -> bool:
    """Whether the bindings describe a run by themselves, and do not just change a stored one."""
    words = ["env_name", "env_class", "include"]
    if not (Path(flags.output_dir).expanduser() / CONFIG_FILE).is_file():
        words.append("dataset")  # For a run that exists, it says where the data has moved.
    return any(word in text for word in words for text in flags.config)
