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
    """Announces a run, and then shows its progress and its latest figures."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._figures = {"fps": "-"}
        what = type(run.agent.algorithm).__name__
        if run.clock.offline:
            what += " offline"
        else:
            self._figures["return"] = "-"
            environments.mention_native_version(run.settings)
        say(f"Training {what} on {environments.subject_of(run.settings)} in {run.output_dir}")
        say(f"Watch it with: tensorboard --logdir {shlex.quote(str(run.output_dir))}")
        self.progress = Progress(run.cycle.steps_taken, run.clock.total_steps)

    def end_epoch(self) -> None:
        run = self._run
        for name, tag in _FIGURES.items():
            if tag in run.metrics:
                value = run.metrics[tag]
                self._figures[name] = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        self.progress.end_epoch(run.clock.epoch, run.clock.steps, self._figures)

    def close(self) -> None:
        self.progress.close()
