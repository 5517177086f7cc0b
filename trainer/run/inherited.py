"""What a run takes from a saved policy before it builds its own."""

import os
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.networks.conventions import Conventions
from trainer.run.offline import arguments_of
from trainer.run.settings import Settings
from trainer.storage.archives import DamagedError
from trainer.storage.checkpoints import Checkpoint, Checkpoints
from trainer.storage.team_archives import of_agent


def inherited_policy(
    settings: Settings, output_dir: Path, agent: str | None = None
) -> dict[str, Any] | None:
    """The description of the policy whose head the run goes on with: its own, or `init_from`'s.

    In a run with several agents, it is that agent's.
    """
    if own := _saved_description(output_dir, agent):
        return own
    takes_head = settings.init_parts is None or "head" in settings.init_parts
    return _saved_description(settings.init_from, agent) if takes_head else None


def conventions_of(settings: Settings, inherited: dict[str, Any] | None) -> Conventions:
    """The conventions under which the weights that the run takes were trained."""
    if inherited:
        return Conventions.of_saved(inherited)
    frozen_bonus = arguments_of(settings.curiosity).get("load_from") if settings.curiosity else None
    if source := _saved_description(settings.init_from) or _saved_description(frozen_bonus):
        return Conventions.of_saved(source)._replace(action_units=None)
    return Conventions()


def _saved_description(folder: Any, agent: str | None = None) -> dict[str, Any] | None:
    """That of any checkpoint, since all agree. Whoever loads the weights reports what is amiss."""
    if not isinstance(folder, str | os.PathLike) or not folder:
        return None
    checkpoints = Checkpoints(Path(folder).expanduser())
    for name in checkpoints.names():
        try:
            checkpoint = of_agent(Checkpoint(checkpoints.path / name), agent, or_only=True)
            return checkpoint.read("policy")["description"]
        except (DamagedError, ConfigError):
            continue
    return None
