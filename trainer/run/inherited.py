"""What a run takes from a saved policy before it builds its own."""

import os
from pathlib import Path
from typing import Any

from trainer.networks.conventions import Conventions
from trainer.run.offline import arguments_of
from trainer.run.settings import Settings
from trainer.storage.archives import DamagedError
from trainer.storage.checkpoints import Checkpoint, Checkpoints


def inherited_policy(settings: Settings, output_dir: Path) -> dict[str, Any] | None:
    """The description of the policy whose head the run goes on with: its own, or `init_from`'s."""
    if own := _saved_description(output_dir):
        return own
    takes_head = settings.init_parts is None or "head" in settings.init_parts
    return _saved_description(settings.init_from) if takes_head else None


def conventions_of(settings: Settings, inherited: dict[str, Any] | None) -> Conventions:
    """The conventions under which the weights that the run takes were trained."""
    if inherited:
        return Conventions.of_saved(inherited)
    frozen_bonus = arguments_of(settings.curiosity).get("load_from") if settings.curiosity else None
    if source := _saved_description(settings.init_from) or _saved_description(frozen_bonus):
        return Conventions.of_saved(source)._replace(action_units=None)
    return Conventions()


def _saved_description(folder: Any) -> dict[str, Any] | None:
    """That of any checkpoint, since all agree. Whoever loads the weights reports what is amiss."""
    if not isinstance(folder, str | os.PathLike) or not folder:
        return None
    checkpoints = Checkpoints(Path(folder).expanduser())
    for name in checkpoints.names():
        try:
            return Checkpoint(checkpoints.path / name).read("policy")["description"]
        except DamagedError:
            continue
    return None
