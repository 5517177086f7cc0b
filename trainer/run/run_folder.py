"""A run on disk: its lock, its config, its logs and its checkpoints."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from absl import logging

from trainer.config.effective_config import EffectiveConfig
from trainer.errors import ConfigError, RunError
from trainer.run.best_checkpoint import BestCheckpoint
from trainer.run.environments import subject_of
from trainer.run.evaluators import EpochReport
from trainer.run.live_run import LiveRun
from trainer.run.recording import SavedRecording
from trainer.run.run_view import COUNTERS
from trainer.run.settings import Settings
from trainer.run.stored_config import harmless_changes
from trainer.storage import dashboards, folder
from trainer.storage.archives import write_atomically
from trainer.storage.checkpoints import (
    Checkpoint,
    Checkpoints,
    checkpoint_name,
    is_revision_of,
    next_revision,
)
from trainer.storage.metrics import MetricsLog, keep_later_logs

_SECONDS_BETWEEN_CHECKPOINTS = 60
_ARCHIVES = ("policy", "training", "recording", "curiosity")
_USUAL_CHARTS = ("train/episode_return", "eval/episode_return", "timing/fps")


class RunFolder:
    """Everything that a run keeps on disk. It writes nothing before `lock`."""

    def __init__(self, settings: Settings) -> None:
        self.path = _chosen_path(settings)
        self.holds_a_run = folder.holds_a_run(self.path)
        self._settings = settings
        self._checkpoints = Checkpoints(self.path)
        self._best = BestCheckpoint(settings)
        self._open_files = contextlib.ExitStack()
        self._log: MetricsLog | None = None  # None in a run that was found finished
        self._log_sizes: dict[str, int] = {}  # in bytes by file, at the latest checkpoint
        self._config_settings: dict[str, str] = {}  # those that the run was last trained with
        self._charted = dict.fromkeys(_USUAL_CHARTS)  # the tags that TensorBoard's layout knows

        self._segments: dict[str, str] = {}  # of the latest checkpoint
        self._saved_name = ""
        self._saved_at = time.monotonic()
        self._rows_saved_until: list[int] = []  # a time of each ring
        self._checkpoint_seconds = 0.0  # since the latest line of metrics

    def lock(self) -> None:
        """Create the folder, and hold it against other trainers until `close`."""
        self._open_files.enter_context(folder.locked(self.path))

    def close(self) -> None:
        self._open_files.close()

    def check_config(self, config: EffectiveConfig) -> None:
        """Refuse a config that does not fit the stored run. It needs nothing built."""
        metrics = self.path / folder.METRICS_FILE
        if metrics.exists() and metrics.stat().st_size:  # or it failed at once: nothing to protect
            harmless_changes(folder.written_settings(self.path), config, self.path)

    def check_data(self, run: LiveRun) -> None:
        """Refuse another dataset than the stored run's, or a recording that is not its own."""
        checkpoint = self._checkpoints.newest_whole(("recording",))
        if checkpoint:
            run.check_facts(checkpoint.facts)
        run.cycle.recorder.check(self._recording_of(checkpoint))

    def start_or_resume(
        self, run: LiveRun, config: EffectiveConfig, load_if_finished: bool
    ) -> None:
        """Bring a newly built run to where the folder's stands, and open the logs.

        Of a run that is finished, only the counters and the last metrics are read, unless
        `load_if_finished`.
        """
        if checkpoint := self._checkpoints.newest_whole(_ARCHIVES, segments=True):
            self._resume(run, checkpoint, config)
            if load_if_finished and run.is_finished:
                self._restore(run, checkpoint)
        else:
            run.cycle.recorder.open(None)
            # A dataset is read again.
            self._rows_saved_until = [agent.experience.given for agent in run.agents]
        if not run.is_finished:
            self._keep_later_logs(has_checkpoint=checkpoint is not None)
            self._config_settings = config.settings
            text = folder.CONFIG_HEADER + config.text()
            write_atomically(self.path / folder.CONFIG_FILE, text.encode())
            self._log = self._open_log(config, run.clock.epoch_start)

    def log(self, run: LiveRun, report: EpochReport) -> dict[str, Any]:
        """Write a finished epoch to the logs, and return its line of metrics.jsonl."""
        assert self._log
        # A checkpoint includes its epoch's line of metrics, so its own time shows in the next.
        report.metrics["timing/checkpoint_time"] = self._checkpoint_seconds
        self._checkpoint_seconds = 0.0
        for tag, video in report.videos.items():
            self._log.write_summary(dashboards.video(tag, video.frames, video.fps), run.clock.steps)
        if not self._charted.keys() >= report.metrics.keys():
            self._charted |= dict.fromkeys(sorted(report.metrics))
            self._log.write_summary(dashboards.layout(list(self._charted)), run.clock.steps)
        counters = {name: getattr(run.clock, name) for name in COUNTERS}
        return self._log.write(counters, dict(sorted(report.metrics.items())), run.clock.steps)

    def log_text(self, run: LiveRun, tag: str, text: str) -> None:
        """Write to TensorBoard's Text tab."""
        assert self._log
        # What a resumed run writes comes after the step of its checkpoint.
        step = run.clock.steps
        self._log.write_summary(dashboards.code(tag, text), step + 1 if step else 0)

    def save_if_due(self, run: LiveRun) -> None:
        """After an epoch, save if it is the best or the last, or the last save is old enough."""
        is_best = self._best.consider(_name_now(run), run.metrics)
        if every := self._settings.checkpoint_every:
            is_due = run.clock.epoch % every == 0
        else:
            is_due = time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS
        if is_best or is_due or run.is_finished:
            self._write_checkpoint(run, _name_now(run))

    def save(self, run: LiveRun) -> None:
        """Write a checkpoint, unless the latest already holds the run as it is.

        A user may change the algorithm between two steps. It is then saved under a new name, so
        that an epoch's checkpoint, which may be the best, stays what its metrics describe.
        """
        name = _name_now(run)
        if not is_revision_of(self._saved_name, name):
            self._write_checkpoint(run, name)
        elif run.differs_from(Checkpoint(self._checkpoints.path / self._saved_name).read_all()):
            self._write_checkpoint(run, next_revision(self._saved_name))

    def _resume(self, run: LiveRun, checkpoint: Checkpoint, config: EffectiveConfig) -> None:
        facts = checkpoint.facts
        changes = harmless_changes(facts["settings"], config, self.path)
        run.load_facts(facts)
        self._best.load_facts(facts)
        self._log_sizes = facts["log_sizes"]
        self._config_settings = facts["settings"]
        # In a finished run too, which may have died while it was publishing its episodes.
        run.cycle.recorder.open(self._recording_of(checkpoint))
        if changes:  # A run that a callback stopped goes on once any setting changes.
            run.stopped = False
        if run.is_finished:
            if changes:
                logging.warning(
                    "The run in %s had finished, so these settings were not used to "
                    "train it:\n  %s",
                    self.path,
                    "\n  ".join(changes),
                )
            return

        self._restore(run, checkpoint)
        step, epoch = run.cycle.steps_taken, run.clock.epoch
        logging.info("Resuming at step %s, after epoch %d.", f"{step:,}", epoch)
        for change in changes:
            logging.info("Changed: %s", change)
        is_stretched = run.clock.total_steps != facts["clock"]["total_steps"]
        if is_stretched and any(learner.depends_on_length for learner in run.learners):
            logging.warning(
                "The run's length has changed, so schedules over the whole run stretch."
            )

    def _restore(self, run: LiveRun, checkpoint: Checkpoint) -> None:
        run.load_state_dict(checkpoint.read_all(), checkpoint.read_segments())
        self._segments = dict(checkpoint.segments)
        self._checkpoints.set_aside_after(checkpoint.path.name)
        self._mark_saved(run, checkpoint.path.name)

    def _recording_of(self, checkpoint: Checkpoint | None) -> SavedRecording | None:
        if checkpoint is None or not checkpoint.has("recording"):
            return None
        is_fallback = checkpoint.path.name != self._checkpoints.names()[0]
        return SavedRecording(**checkpoint.read("recording"), is_fallback=is_fallback)

    def _keep_later_logs(self, has_checkpoint: bool) -> None:
        """Set aside the epochs that were logged after the checkpoint, and will be trained anew."""
        stem = keep_later_logs(self.path, self._log_sizes)
        if stem and has_checkpoint:
            logging.info("What was logged after that checkpoint is kept as %s.*", self.path / stem)
        elif stem:
            logging.warning(
                "The run in %s has no checkpoint, so it starts again. Its logs and its config are "
                "kept there, as %s.*",
                self.path,
                stem,
            )

    def _open_log(self, config: EffectiveConfig, step: int) -> MetricsLog:
        log = MetricsLog(self.path, self._log_sizes, step)
        self._open_files.callback(log.close)
        if not self._log_sizes:
            log.write_summary(dashboards.hyperparameters(config.settings), 0)
        # What a resumed run writes comes after the step of its checkpoint.
        log.write_summary(dashboards.code("config", config.text()), step + 1 if step else 0)
        return log

    def _write_checkpoint(self, run: LiveRun, name: str) -> None:
        started = time.perf_counter()
        if self._log:
            self._log_sizes = self._log.sync()
        archives = run.state_dict()
        for number, agent in enumerate(run.agents):
            ring = agent.experience
            new = run.cycle.segments(ring, since=self._rows_saved_until[number])
            self._segments = self._checkpoints.extend_segments(
                name, self._segments, new, ring.oldest_needed, number
            )
        facts = run.facts() | self._best.facts()
        facts |= {"log_sizes": self._log_sizes, "settings": self._config_settings}
        try:
            self._checkpoints.save(name, facts, archives, self._segments)
        except TypeError as error:
            raise RunError(f"Cannot write a checkpoint: {error}") from None
        run.cycle.recorder.publish()
        self._checkpoints.prune(self._settings.keep_checkpoints, self._best.name)
        self._mark_saved(run, name)
        self._checkpoint_seconds += time.perf_counter() - started

    def _mark_saved(self, run: LiveRun, name: str) -> None:
        self._saved_name = name
        self._saved_at = time.monotonic()
        # The rows of an unfinished cycle are saved again, because a bonus may yet change them.
        self._rows_saved_until = [
            agent.experience.time - run.cycle.position for agent in run.agents
        ]


def _name_now(run: LiveRun) -> str:
    """The name that a checkpoint saved now would get."""
    return checkpoint_name(run.clock.epoch, run.cycle.steps_taken - run.clock.epoch_start)


def _chosen_path(settings: Settings) -> Path:
    if settings.output_dir is None:
        label = f"{settings.algorithm_class.__name__}_{subject_of(settings)}"
        return folder.new_folder_name(label.lower())
    if not os.fspath(settings.output_dir):
        raise ConfigError("--output_dir is empty. Leave it out to get a new folder under runs/.")
    return Path(settings.output_dir).expanduser()
