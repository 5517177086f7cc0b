"""The callbacks that give a run a record in a tracker."""

import importlib.util
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import gin
from absl import logging

from trainer.config.setting_types import Positive, checked
from trainer.envs.suites import explaining_missing_extras
from trainer.storage.archives import write_atomically
from trainer.trackers.tracker import Order, own_file

if TYPE_CHECKING:
    from trainer.run.run_view import RunView

_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_default_group: str | None = None


def set_default_group(name: str | None) -> None:
    """Name the group of the run that this process trains, for a callback that names none."""
    global _default_group
    _default_group = name


class _Tracking:
    """Keeps an uploader running for as long as the run trains. Training never waits for it."""

    package: ClassVar[str]  # of the client

    def __init__(self, name: str | None, group: str | None, timeout: float, **options: Any) -> None:
        self._name = name
        self._group = group
        self._timeout = timeout
        self._options = options
        self._record: str | None = None  # the id, as a checkpoint or the run's folder has it
        self._uploader: subprocess.Popen | None = None

    def require_client(self) -> None:
        """Name a missing extra. `evaluate` and `export` make the callback too, and need none."""
        if importlib.util.find_spec(self.package) is None:
            with explaining_missing_extras():
                importlib.import_module(self.package)

    def on_start(self, run: "RunView") -> None:
        folder = run.output_dir
        environment = os.environ | _NO_TELEMETRY | {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            self._record = self._record_in(folder)
            own_file(folder, self.package, "complete").unlink(missing_ok=True)
            order = Order(
                self.package,
                str(folder),
                self._record,
                self._name or folder.name,
                self._group or self._default_group_in(folder),
                self._timeout,
                self._options,
            )
            self._uploader = subprocess.Popen(
                [sys.executable, "-P", "-m", "trainer.trackers.uploader", json.dumps(order)],
                stdin=subprocess.PIPE,  # whose end tells it that training is over, even by a kill
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            logging.warning("%s cannot start (%s). Training goes on.", type(self).__name__, error)

    def on_end(self, run: "RunView") -> None:
        if self._uploader:
            # A byte, since a forked process may hold the pipe open. It gives up after its timeout.
            self._uploader.communicate(b".")
            self._uploader = None

    def catch_up(self, run: "RunView") -> None:
        """Send what the record lacks of a run that is finished already."""
        if not own_file(run.output_dir, self.package, "complete").exists():
            self.on_start(run)
            self.on_end(run)

    def state_dict(self) -> dict[str, Any]:
        return {"record": self._record}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record = state["record"]

    def _record_in(self, folder: Path) -> str:
        """The id of the run's record. A file holds it too, for a kill before any checkpoint."""
        path = own_file(folder, self.package, "id")
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, (self._record or uuid.uuid4().hex).encode())
        return path.read_text("ascii")

    def _default_group_in(self, folder: Path) -> str | None:
        """The run's sweep or study. A file holds its name, for when the run is resumed alone."""
        path = own_file(folder, self.package, "group")
        if _default_group and not path.exists():
            write_atomically(path, os.fsencode(_default_group))
        return os.fsdecode(path.read_bytes()) if path.exists() else None


@gin.configurable(module="trainer")
class WandB(_Tracking):
    """A callback that sends a run's settings, scalars, videos and final policy to Weights & Biases.

    Add it with `train_rl.callbacks = [@WandB()]`, after `wandb login`.

    Args:
        project: The project. None is WANDB_PROJECT, or else 'rl-trainer'.
        entity: The user or team. None is the client's default.
        name: The run's name. None is that of its folder.
        group: The run's group. None is the name of its sweep's or study's folder, if any.
        tags: The run's tags.
        mode: 'online' or 'offline'. None is WANDB_MODE, or else 'online'.
        timeout: The seconds that the end of training waits for the last uploads.
    """

    package = "wandb"

    @checked
    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline"] | None = None,
        timeout: Positive = 60.0,
    ) -> None:
        super().__init__(name, group, timeout, project=project, entity=entity, tags=tags, mode=mode)


@gin.configurable(module="trainer")
class MLflow(_Tracking):
    """A callback that sends a run's settings, scalars, videos and final policy to MLflow.

    Add it with `train_rl.callbacks = [@MLflow()]`.

    Args:
        tracking_uri: The server or store. None is MLFLOW_TRACKING_URI, or the client's default.
        experiment: The experiment. None is MLFLOW_EXPERIMENT_NAME, or else 'rl-trainer'.
        name: The run's name. None is that of its folder.
        group: The run's tag 'group'. None is the name of its sweep's or study's folder, if any.
        timeout: The seconds that the end of training waits for the last uploads.
    """

    package = "mlflow"

    @checked
    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        group: str | None = None,
        timeout: Positive = 60.0,
    ) -> None:
        super().__init__(name, group, timeout, tracking_uri=tracking_uri, experiment=experiment)
