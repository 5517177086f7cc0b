"""The default command."""

from typing import Any

from trainer.commands.configuring import configured, stored_config, warn_of_unused


def main(flags: Any) -> None:
    names_only_a_run = (
        flags.output_dir and not flags.config_file and not _names_an_environment(flags)
    )
    with configured(flags, stored_config(flags) if names_only_a_run else None) as (
        settings,
        config,
    ):
        from trainer.training import train

        train(settings, when_built=lambda: warn_of_unused(config, settings))


def _names_an_environment(flags: Any) -> bool:
    return any(
        "env_name" in text or "env_class" in text or "include" in text for text in flags.config
    )
