"""A run's record in MLflow."""

import getpass
import os
import re
import tempfile
import time
from pathlib import Path

import filelock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from trainer.trackers.tracker import DEFAULT_PROJECT, Epoch, Order, step_of

_RECORD_TAG = "rl_trainer_record"
_LONGEST_VALUE = 6000  # characters of a parameter


class MLflowTracker:
    """MLflow chooses its own ids, so the record is found again by a tag."""

    def __init__(self, order: Order, settings: dict[str, str]) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # The uploader tries again.
        with _only_one_here():  # Runs of a sweep would each create the tables of a new store.
            self._client = client = MlflowClient(order.options["tracking_uri"])
        name = order.options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment = self._experiment_called(name or DEFAULT_PROJECT)
        found = client.search_runs([experiment], f"tags.{_RECORD_TAG} = '{order.record}'")
        values = {_as_key(name): text[:_LONGEST_VALUE] for name, text in settings.items()}
        if found and not found[0].data.metrics and found[0].data.params != values:
            # It failed in its first epoch, after which its folder takes any other config.
            client.delete_run(found.pop().info.run_id)
        tags = {_RECORD_TAG: order.record} | ({"group": order.group} if order.group else {})
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=order.name)
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        self.last_step = step_of(run.data.metrics)

        # A parameter cannot change, so a new value on resuming becomes a tag.
        stored = run.data.params
        params = [Param(key, text) for key, text in values.items() if key not in stored]
        changes = [RunTag(k, text) for k, text in values.items() if stored.get(k, text) != text]
        client.log_batch(self._id, params=params, tags=changes)

    def add(self, epoch: Epoch) -> None:
        for tag, path in epoch.videos.items():
            self._client.log_artifact(self._id, str(path), _as_key(tag))
        now = int(1000 * time.time())
        metrics = [Metric(_as_key(tag), x, now, epoch.step) for tag, x in epoch.scalars.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, policy: Path | None) -> None:
        if policy:
            self._client.log_artifacts(self._id, str(policy), "policy")
        self._client.set_terminated(self._id, "FINISHED" if policy else "KILLED")

    def _experiment_called(self, name: str) -> str:
        """Its id. Another run of a sweep may be creating it at this moment."""
        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return found.experiment_id


def _only_one_here() -> filelock.BaseFileLock:
    """A lock among this user's uploaders on this machine."""
    return filelock.FileLock(
        Path(tempfile.gettempdir(), f"rl-trainer-{getpass.getuser()}-mlflow.lock")
    )


def _as_key(name: str) -> str:
    """A name as MLflow takes it: a relative path of plain characters."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]
