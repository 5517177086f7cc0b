"""A run's record in Weights & Biases."""

import ast
import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import wandb

from trainer.trackers.tracker import DEFAULT_PROJECT, Epoch, Order, step_of

_CONNECT_SECONDS = 20


class WandBTracker:
    """An offline record cannot be continued, so it is written again, and replaces the old one."""

    def __init__(self, order: Order, settings: dict[str, str]) -> None:
        options = order.options
        folder = Path(order.folder, "trackers")
        self._earlier = list(folder.glob(f"wandb/offline-run-*-{order.record}"))
        is_offline = (options["mode"] or os.environ.get("WANDB_MODE")) == "offline"
        self._run = wandb.init(
            project=options["project"] or os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            entity=options["entity"],
            dir=folder,
            id=order.record,
            name=order.name,
            group=order.group,
            tags=options["tags"] or None,
            mode=options["mode"],
            resume=None if is_offline else "allow",
            # What the client would note by itself is about the uploader, and not the run.
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                init_timeout=_CONNECT_SECONDS,
            ),
        )
        config = {name: _as_value(text) for name, text in settings.items()}
        self._run.config.update(config, allow_val_change=True)
        self.last_step = step_of(dict(self._run.summary)) if self._run.resumed else 0
        if not is_offline:
            print(f"Weights & Biases: {self._run.url}", file=sys.stderr)

    def add(self, epoch: Epoch) -> None:
        videos = {tag: wandb.Video(str(path), format="gif") for tag, path in epoch.videos.items()}
        self._run.log(epoch.scalars | videos, step=epoch.step, commit=True)

    def finish(self, policy: Path | None) -> None:
        if policy:
            artifact = wandb.Artifact(f"policy-{self._run.id}", type="model")
            for file in filter(Path.is_file, policy.rglob("*")):  # `add_dir` is never silent
                artifact.add_file(str(file), file.relative_to(policy).as_posix())
            self._run.log_artifact(artifact)
        own = Path(self._run.dir).parent
        is_offline = self._run.offline
        self._run.finish(exit_code=0 if policy else 1)
        for folder in self._earlier if is_offline else ():
            if folder != own:
                shutil.rmtree(folder)


def _as_value(text: str) -> Any:
    """A setting as a number, a flag or text, so that the dashboard can sort and filter by it."""
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(value := ast.literal_eval(text), int | float | str):
            return value
    return text
