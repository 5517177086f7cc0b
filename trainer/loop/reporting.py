"""Everything that a run tells people: the terminal, metrics.jsonl and TensorBoard."""

import shlex

import numpy as np

from trainer.config.effective_config import EffectiveConfig
from trainer.loop.parts import Parts, subject_of
from trainer.loop.settings import HELD_OUT_LOSS
from trainer.storage import dashboards
from trainer.storage.metrics import MetricsLog
from trainer.system.progress import Progress, say

_LAYOUT = {
    "Episodes": {
        "Return": [r"(train|eval)/episode_return"],
        "Length": [r"(train|eval)/episode_length"],
    },
    "Speed": {"Steps per second": ["timing/fps"], "Seconds per epoch": [r"timing/.*_time"]},
    "Learning": {"Losses": ["loss/.*"]},
}
_SHOWN = {"fps": "timing/fps", "return": "train/episode_return", "eval": "eval/episode_return"}
_SHOWN |= {"held-out loss": HELD_OUT_LOSS}


class Reporter:
    def __init__(
        self, parts: Parts, config: EffectiveConfig, log_sizes: dict[str, int], step: int
    ) -> None:
        self._clock = parts.clock
        self.log = MetricsLog(parts.folder, log_sizes, step)
        if not log_sizes:
            self.log.write_summary(dashboards.layout(_LAYOUT), 0)
            self.log.write_summary(dashboards.hyperparameters(config.settings), 0)
        self.log.write_summary(dashboards.code("config", config.text()), step and step + 1)
        how = " offline" * parts.clock.offline
        subject = subject_of(parts.settings)
        say(f"Training {type(parts.algorithm).__name__}{how} on {subject} in {parts.folder}")
        say(f"Watch it with: tensorboard --logdir {shlex.quote(str(parts.folder))}")
        self.progress = Progress(parts.steps_taken, parts.clock.total_steps)
        self._figures = dict.fromkeys(["fps"] if parts.clock.offline else ["fps", "return"], "-")

    def end_epoch(self, metrics: dict[str, float]) -> None:
        clock = self._clock
        counters = {name: getattr(clock, name) for name in ("epoch", "env_steps", "gradient_steps")}
        self.log.write(counters, dict(sorted(metrics.items())), clock.steps)
        for name, tag in _SHOWN.items():
            if tag in metrics:
                value = metrics[tag]
                self._figures[name] = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        self.progress.end_epoch(clock.epoch, clock.steps, self._figures)

    def add_video(self, frames: list[np.ndarray], fps: float) -> None:
        self.log.write_summary(dashboards.video("eval/video", frames, fps), self._clock.steps)

    def close(self) -> None:
        self.progress.close()
        self.log.close()
