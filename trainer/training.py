"""`train_rl`: the epoch loop."""

import contextlib
import inspect
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gin

from trainer.config.effective_config import EffectiveConfig
from trainer.config.setting_types import checked
from trainer.loop import environments, generators, opening
from trainer.loop.callbacks import Run
from trainer.loop.collection import add_episodes
from trainer.loop.parts import Parts, choose_folder
from trainer.loop.persistence import Persistence, check_resumable, start_from
from trainer.loop.reporting import Reporter
from trainer.loop.settings import Settings
from trainer.storage.folder import holds_a_run, locked
from trainer.storage.metrics import Means
from trainer.system.progress import say
from trainer.system.signals import StopRequested, StopSignal


class Result(NamedTuple):
    output_dir: Path
    metrics: dict[str, float]  # of the last epoch


def _train_rl(*args: Any, **kwargs: Any) -> Result:
    """Train, or resume the run in `output_dir`. docs/configuration.md lists the parameters."""
    return train(Settings(*args, **kwargs))


_train_rl.__signature__ = inspect.signature(Settings)  # type: ignore[attr-defined]
_train_rl.__name__ = _train_rl.__qualname__ = "train_rl"
train_rl = gin.configurable(module="trainer")(checked(_train_rl))


def train(settings: Settings, when_built: Any = lambda: None) -> Result:
    folder = choose_folder(settings)
    with contextlib.ExitStack() as cleanup:
        exists = holds_a_run(folder)
        if exists:  # refuse before building anything; a new folder is made only after all is built
            cleanup.enter_context(locked(folder))
            opening.changes(
                opening.stored_settings(folder),
                opening.effective_config(train_rl, settings),
                folder,
            )
        parts = Parts(settings, folder, cleanup)
        persistence, config = Persistence(parts), opening.effective_config(train_rl, settings)
        if settings.init_from and not persistence.has_checkpoints():
            start_from(parts, settings.init_from)
        when_built()
        if not exists:
            check_resumable(parts)
            cleanup.enter_context(locked(folder))
        if opening.open_run(parts, persistence, config):
            if parts.collector:
                environments.mention_native_version(settings, parts.factory)
            _Loop(parts, persistence, config).run()
            say(f"Finished after {parts.clock.steps:,} steps. The policy is saved in {folder}")
            if parts.recording:
                say(parts.recording.summary())
        else:
            say(
                f"The run in {folder} is finished, after {parts.clock.steps:,} steps. To train "
                "further, raise train_rl.total_steps or train_rl.n_epochs."
            )
        return Result(folder, persistence.standing.metrics)


class _Loop:
    def __init__(self, parts: Parts, persistence: Persistence, config: EffectiveConfig) -> None:
        self.parts, self.persistence, self.standing = parts, persistence, persistence.standing
        self.reporter = Reporter(parts, config, self.standing.log_sizes, self.standing.epoch_start)
        self.stop = StopSignal()
        self.seconds = dict.fromkeys(["collect", "update", "eval", "checkpoint"], 0.0)

    def run(self) -> None:
        clock, standing = self.parts.clock, self.standing
        with contextlib.closing(self.reporter), self.stop:
            try:
                while standing.epoch_start < clock.total_steps and not standing.stopped:
                    self.epoch()
            except StopRequested:
                self.save()
                say(
                    f"Stopped and saved at step {self.parts.steps_taken:,}. "
                    "The same command resumes."
                )
                self.stop.exit()

    def epoch(self) -> None:
        parts, clock, standing, s = self.parts, self.parts.clock, self.standing, self.parts.settings
        end = min(standing.epoch_start + parts.epoch_size, clock.total_steps)
        first_step, started = parts.steps_taken, time.perf_counter()
        while clock.steps < end or parts.cycle_position:
            self.cycle()
        elapsed = time.perf_counter() - started

        is_last = clock.steps >= clock.total_steps
        is_due = parts.evaluator and (is_last or (clock.epoch + 1) % s.eval_every == 0)
        metrics = self.evaluate(interruptible=True) if is_due else {}
        if parts.data:
            with self.timing("eval"):
                metrics |= parts.data.held_out_losses(parts.eval_seed)
        metrics |= parts.algorithm.setup.means.take()
        metrics |= {
            "timing/epoch_time": elapsed,
            "timing/fps": (clock.steps - first_step) / elapsed,
        }
        clock.epoch, standing.epoch_start = clock.epoch + 1, clock.steps

        eval_envs = parts.evaluator.envs if parts.evaluator else None
        run = Run(clock.epoch, clock.env_steps, metrics, parts.folder, parts.envs, eval_envs)
        run.gradient_steps = clock.gradient_steps
        for callback in parts.callbacks:
            callback(run)
        standing.stopped, standing.metrics = run.stopped, metrics
        if run.stopped and parts.evaluator and not is_due:
            metrics |= self.evaluate(interruptible=False)

        metrics |= {f"timing/{name}_time": value for name, value in self.seconds.items()}
        self.seconds = dict.fromkeys(self.seconds, 0.0)
        self.reporter.end_epoch(metrics)
        # A checkpoint includes its epoch's line of metrics, so its own time shows in the next.
        if (
            self.persistence.note_if_best(metrics)
            or is_last
            or run.stopped
            or self.persistence.is_due()
        ):
            self.save()

    def cycle(self) -> None:
        """Collect, then learn. Offline there is nothing to collect, and a cycle is one update."""
        parts, algorithm, clock = self.parts, self.parts.algorithm, self.parts.clock
        started = time.perf_counter()
        scheduled = algorithm.set_schedules(clock)
        algorithm.prepare(clock)
        if parts.overlap:
            parts.overlap.begin()
        if parts.collector:
            parts.collector.collect(self.stop)
        else:
            self.stop.check()
        collected = time.perf_counter()

        clock.env_steps = parts.experience.collected
        if parts.exploration:
            parts.exploration.add_bonus()
        parts.normalization.before_learning()
        metrics = (
            parts.overlap.run(self.learn, self.collect_ahead) if parts.overlap else self.learn()
        )
        parts.normalization.after_learning()

        for name, value in scheduled.items():
            algorithm.setup.means.add(f"diagnostics/{name}", value)
        for tag, value in metrics.items():
            algorithm.setup.means.add(tag, float(value))
        self.reporter.progress.advance(clock.steps)
        self.seconds["collect"] += collected - started
        self.seconds["update"] += time.perf_counter() - collected

    def learn(self) -> dict[str, Any]:
        return self.parts.algorithm.learn(self.parts.experience, self.parts.clock) or {}

    def collect_ahead(self) -> None:
        if self.parts.collector and self.parts.clock.steps < self.parts.clock.total_steps:
            self.parts.collector.collect_ahead(self.stop)

    def evaluate(self, interruptible: bool) -> dict[str, float]:
        parts, s, means = self.parts, self.parts.settings, Means()
        assert parts.evaluator
        with self.timing("eval"):
            check = self.stop.check if interruptible else lambda: None
            add_episodes(
                means, "eval", parts.evaluator.run(s.eval_episodes, parts.eval_seed, check)
            )
            if parts.camera:
                with generators.seeded(parts.eval_seed):
                    policy, device = parts.algorithm.policy, parts.accelerator.device
                    frames = parts.camera.film(
                        policy, device, s.eval_deterministic, parts.eval_seed
                    )
                self.reporter.add_video(frames, parts.camera.fps)
        return means.take()

    def save(self) -> None:
        with self.timing("checkpoint"):
            self.standing.log_sizes = self.reporter.log.sync()
            self.persistence.save()

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - started
