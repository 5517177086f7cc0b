"""Save a run's parts to its checkpoints, and bring them back."""

import dataclasses
import time
from typing import Any

import torch
from absl import logging

from trainer.envs.differences import FROM_DATA, data_differences, spec_differences
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError, RunError
from trainer.loop import generators
from trainer.loop.callbacks import WantedMetric
from trainer.loop.parts import Parts
from trainer.loop.saved_policy import find_checkpoint
from trainer.storage.checkpoints import Checkpoint, Checkpoints, checkpoint_name

_SECONDS_BETWEEN_CHECKPOINTS = 60


@dataclasses.dataclass
class Standing:
    """Where the run stands, beyond its clock. Kept readable in each checkpoint's manifest."""

    epoch_start: int = 0  # the step at which the current epoch began
    stopped: bool = False  # by a callback
    best: str | None = None  # a checkpoint's name
    best_score: float | None = None
    best_by: str = ""
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # of the last epoch
    log_sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    dataset: str | None = None  # its checksum


class Persistence:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._checkpoints = parts, Checkpoints(parts.folder)
        self.standing = Standing(dataset=parts.data.checksum if parts.data else None)
        self.was_stretched = False
        self._best_metric = WantedMetric(parts.settings.best_metric, "train_rl.best_metric")
        self._segments: dict[str, str] = {}
        self._saved_name, self._saved_at = "", time.monotonic()
        self._saved_time = parts.experience.given  # a dataset's rows are read again, not saved

    @property
    def name(self) -> str:
        """Of a checkpoint saved now."""
        beyond = self._parts.steps_taken - self.standing.epoch_start
        return checkpoint_name(self._parts.clock.epoch, beyond)

    def is_due(self) -> bool:
        if every := self._parts.settings.checkpoint_every:
            return self._parts.clock.epoch % every == 0
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS

    def note_if_best(self, metrics: dict[str, float]) -> bool:
        s, standing = self._parts.settings, self.standing
        if not self._best_metric.is_in(metrics):
            return False
        score, by = (
            metrics[s.best_metric] * (1 if s.best_mode == "max" else -1),
            f"{s.best_mode} {s.best_metric}",
        )
        if standing.best_score is None or standing.best_by != by or score > standing.best_score:
            standing.best, standing.best_score, standing.best_by = self.name, score, by
        return standing.best == self.name

    def save(self) -> None:
        if self.name == self._saved_name:
            return
        parts, experience, policy = (
            self._parts,
            self._parts.experience,
            self._parts.algorithm.policy,
        )
        algorithm = parts.algorithm_state.state_dict()
        for name, tensor in algorithm["modules"].items():
            if not torch.isfinite(tensor).all():
                raise RunError(
                    f"{name} holds NaN or an infinity at step {parts.steps_taken:,}, so "
                    "no checkpoint is written. Try a lower learning_rate, or normalisation."
                )
        segments = {
            k: v for k, v in self._segments.items() if _last_row(k) >= experience.oldest_needed
        }
        for segment in experience.segments(since=self._saved_time) if parts.collector else ():
            segments |= self._checkpoints.add_segment(
                f"{self.name}-rows-{segment['last']}".replace("+", "_"), segment
            )
        self._segments = segments
        archives = {
            "policy": {"description": policy.describe(), "weights": policy.state_dict()},
            "training": {
                "algorithm": algorithm,
                "normalization": parts.normalization.state_dict(),
                "collector": parts.collector and parts.collector.state_dict(),
                "overlap": parts.overlap and parts.overlap.state_dict(),
                "eval_envs": parts.evaluator.envs.own_states() if parts.evaluator else [],
                "means": parts.algorithm.setup.means.state_dict(),
                "callbacks": callback_states(parts),
                "generators": generators.state_dict(),
            },
        }
        if parts.recording:
            archives["recording"] = parts.recording.seal()
        if parts.exploration:
            archives["curiosity"] = parts.exploration.state_dict()
        facts = dataclasses.asdict(self.standing) | {"clock": dataclasses.asdict(self._parts.clock)}
        try:
            self._checkpoints.save(self.name, facts, archives, self._segments)
        except TypeError as error:
            raise RunError(f"Cannot write a checkpoint: {error}") from None
        if parts.recording:  # Readers see only episodes that a resumed run will not play again.
            parts.recording.publish()
        self._checkpoints.prune(self._parts.settings.keep_checkpoints, self.standing.best)
        self._mark_saved()

    def has_checkpoints(self) -> bool:
        return bool(self._checkpoints.names())

    def find(self) -> Checkpoint | None:
        archives = ("policy", "training", "recording", "curiosity")
        return self._checkpoints.newest_whole(archives, segments=True)

    def read_standing(self, checkpoint: Checkpoint) -> None:
        facts, clock = dict(checkpoint.facts), self._parts.clock
        vars(clock).update(facts.pop("clock"))
        self.standing, planned = Standing(**facts), clock.total_steps
        _require_same_dataset(self._parts, self.standing.dataset)
        self._parts.set_length(self.standing.epoch_start)
        self.was_stretched = clock.total_steps != planned

    def open_recording(self, checkpoint: Checkpoint | None) -> None:
        if self._parts.recording:
            self._parts.recording.open(_recording_state(checkpoint))
        elif checkpoint and checkpoint.has("recording"):
            logging.warning("This run was recording. Without --trajectory_dump_dir, it stops.")

    def restore(self, checkpoint: Checkpoint) -> None:
        parts, state = self._parts, checkpoint.read("training")
        _require_fit(parts, checkpoint, f"The run in {parts.folder} cannot resume")
        try:
            parts.algorithm_state.load_state_dict(state["algorithm"])
        except RuntimeError as error:
            raise ConfigError(
                f"The networks do not fit the run in {parts.folder}. {error}"
            ) from None
        for segment in checkpoint.read_segments():
            parts.experience.load_segment(segment)
        parts.normalization.load_state_dict(state["normalization"])
        if parts.exploration and checkpoint.has("curiosity"):
            parts.exploration.load_state_dict(checkpoint.read("curiosity"))
        parts.algorithm.setup.means.load_state_dict(state["means"])
        for key, callback in _stateful(parts.callbacks).items():
            if key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][key])
        if parts.collector:
            parts.collector.load_state_dict(state["collector"], parts.settings.restore_envs)
        if parts.overlap and state.get("overlap"):
            parts.overlap.load_state_dict(state["overlap"])
        if parts.evaluator:
            parts.evaluator.envs.load_own_states(state["eval_envs"])
        generators.load_state_dict(state["generators"])
        self._segments = dict(checkpoint.segments)
        self._checkpoints.set_aside_after(checkpoint.path.name)
        self._mark_saved()

    def _mark_saved(self) -> None:
        self._saved_name, self._saved_at = self.name, time.monotonic()
        # The rows of an unfinished cycle are saved again, because a bonus may yet change them.
        self._saved_time = self._parts.experience.time - self._parts.cycle_position


def check_resumable(parts: Parts) -> None:
    """Refuse another dataset, or a folder that is not this run's recording. Writes nothing."""
    checkpoint = Checkpoints(parts.folder).newest_whole(("recording",))
    if checkpoint:
        _require_same_dataset(parts, checkpoint.facts.get("dataset"))
    if parts.recording:
        parts.recording.check(_recording_state(checkpoint))


def _recording_state(checkpoint: Checkpoint | None) -> Any:
    return checkpoint.read("recording") if checkpoint and checkpoint.has("recording") else None


def _require_same_dataset(parts: Parts, saved: str | None) -> None:
    if (checksum := parts.data and parts.data.checksum) == saved:
        return
    began = "on a dataset" if saved else "without a dataset"
    found = f"{parts.settings.dataset} holds other data" if saved else "this config has one"
    found = found if checksum else "this config has none"
    raise ConfigError(
        f"The run in {parts.folder} began {began}, and {found}. Nothing was changed. Choose "
        f"another --output_dir; add --init_from={parts.folder} to start from its weights.",
        "train_rl.dataset",
    )


def start_from(parts: Parts, other_run: Any) -> None:
    """Take another run's weights and normalisers, and nothing else."""
    checkpoint = find_checkpoint(other_run, "last", ("policy", "training"))
    _require_fit(parts, checkpoint, f"--init_from={other_run} does not fit")
    state = checkpoint.read("training")
    parts.algorithm_state.load_weights(state["algorithm"])
    parts.normalization.load_statistics(state["normalization"])
    logging.info("Starting from the weights of %s.", checkpoint.path)


def _require_fit(parts: Parts, checkpoint: Checkpoint, heading: str) -> None:
    saved, own = checkpoint.read("policy"), parts.algorithm.policy
    theirs, ours = saved["description"]["arguments"], own.describe()["arguments"]
    spec = EnvSpec(saved["description"]["spec"])
    # Limits that were read from data matter only to a head that scales its actions by them.
    is_loose = spec.description.get(FROM_DATA) and theirs["head"] == "stochastic"
    differences = (data_differences if is_loose else spec_differences)(parts.spec, spec)
    for name in ("head", "hidden_sizes", "activation", "normalize", "keys", "memory"):
        if theirs[name] != ours[name]:
            what = {"normalize": "train_rl.normalize_observations"}.get(
                name, f"the policy's {name}"
            )
            differences.append(f"{what} is {ours[name]}, not {theirs[name]}")
    shapes = [{k: x.shape for k, x in w.items()} for w in (saved["weights"], own.state_dict())]
    if not differences and shapes[0] != shapes[1]:
        name = min(k for k in shapes[0] | shapes[1] if shapes[0].get(k) != shapes[1].get(k))
        differences.append(f"the policy's {name} has another shape, or is missing on one side")
    if differences:
        raise ConfigError(f"{heading}: here, " + "; ".join(differences) + ".")


def _last_row(segment_name: str) -> int:
    return int(segment_name.removesuffix(".safetensors").rpartition("-")[2])


def callback_states(parts: Parts) -> dict[str, Any]:
    return {key: callback.state_dict() for key, callback in _stateful(parts.callbacks).items()}


def _stateful(callbacks: list[Any]) -> dict[str, Any]:
    """By class and rank within it, so that adding another callback does not shift the states."""
    found: dict[str, Any] = {}
    for callback in callbacks:
        if hasattr(callback, "state_dict"):
            key = type(callback).__name__
            found[key + "'" * sum(other.rstrip("'") == key for other in found)] = callback
    return found
