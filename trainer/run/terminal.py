"""What a run shows in the terminal while it trains."""

import shlex

from trainer.run import environments
from trainer.run.live_run import LiveRun
from trainer.run.settings import HELD_OUT_LOSS
from trainer.system.progress import Progress, say

_FIGURES = {
    "fps": "timing/fps",
    "return": "train/episode_return",
    "eval": "eval/episode_return",
    "held-out loss": HELD_OUT_LOSS,
}


class Terminal:
    """Announces a run, shows its progress and its latest figures, and says how it ended."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._figures = {"fps": "-"} if run.clock.offline else {"fps": "-", "return": "-"}
        self._progress: Progress | None = None

    def start(self) -> None:
        """Announce the run, unless that has been done."""
        if self._progress:
            return
        run = self._run
        what = type(run.agent.algorithm).__name__
        if run.clock.offline:
            what += " offline"
        else:
            environments.mention_native_version(run.settings)
        say(f"Training {what} on {environments.subject_of(run.settings)} in {run.output_dir}")
        say(f"Watch it with: tensorboard --logdir {shlex.quote(str(run.output_dir))}")
        self._progress = Progress(run.cycle.steps_taken, run.clock.total_steps)

    def advance(self, steps: int) -> None:
        assert self._progress
        self._progress.advance(steps)

    def end_epoch(self) -> None:
        assert self._progress
        run = self._run
        for name, tag in _FIGURES.items():
            if tag in run.metrics:
                value = run.metrics[tag]
                self._figures[name] = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        self._progress.end_epoch(run.clock.epoch, run.clock.steps, self._figures)

    def advise(self, text: str) -> None:
        say(f"advice: {text}")

    def say_stopped(self) -> None:
        say(f"Stopped and saved at step {self._run.cycle.steps_taken:,}. The same command resumes.")

    def say_finished(self) -> None:
        run = self._run
        self.close()
        say(f"Finished after {run.clock.steps:,} steps. The policy is saved in {run.output_dir}")
        for line in run.cycle.recorder.summary():
            say(line)

    def close(self) -> None:
        if self._progress:
            self._progress.close()
