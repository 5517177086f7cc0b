"""One display for many runs: a bar, or a line now and then when output is redirected."""

import sys
import time
from collections.abc import Iterable

from absl import logging

from trainer.experiments.jobs.job import LOG_FILE, Job, Outcome
from trainer.experiments.records import Metrics
from trainer.system.progress import Bar, is_terminal, say

_SECONDS_BETWEEN_LINES = 30


class Display:
    """The progress of several runs. `lengths` holds each one's steps, its share of the bar."""

    def __init__(self, lengths: Iterable[int], noun: str = "runs") -> None:
        lengths = list(lengths)
        self._count = len(lengths)
        self._total = sum(lengths) or 1
        self._noun = noun
        self._ended = 0
        self._ended_steps = 0
        self._warnings: set[str] = set()  # each is shown once
        self._watched: dict[str, tuple[Metrics, int]] = {}
        self._said_at = time.monotonic()
        self._bar = None
        if is_terminal(sys.stdout):
            self._bar = Bar(
                total=self._total,
                file=sys.stdout,
                dynamic_ncols=True,
                leave=False,
                smoothing=0,
                bar_format="{percentage:3.0f}%|{bar}| {desc}, {remaining} left",
            )

    def follow(self, job: Job, length: int) -> Metrics:
        """Count a running job's progress, and return its metrics so far."""
        if job.name not in self._watched:
            metrics = Metrics(job.folder).read()
            self._watched[job.name] = metrics, length
            if self._bar is not None:  # What a run resumes with says nothing of the speed.
                self._bar.initial += min(metrics.steps, length)
        return self._watched[job.name][0].read()

    def refresh(self) -> None:
        running = sum(min(metrics.steps, length) for metrics, length in self._watched.values())
        steps = self._ended_steps + running
        text = f"{self._ended} of {self._count} {self._noun} over, {len(self._watched)} running"
        if self._bar is not None:
            self._bar.n = min(steps, self._total)
            self._bar.set_description_str(text)
        elif time.monotonic() - self._said_at >= _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            say(f"{steps / self._total:.0%}: {text}")

    def end(self, job: Job, length: int, outcome: Outcome, result: str) -> None:
        """Print a job's result, and those of its warnings that are new."""
        self._watched.pop(job.name, None)
        self._ended += 1
        self._ended_steps += length
        say(f"[{self._ended}/{self._count}] {job.name}: {result}")
        for warning in outcome.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                logging.warning("%s: %s", job.name, warning)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def cause(outcome: Outcome) -> str:
    """Why a job failed, in one line: a traceback's last, or else the message's first."""
    lines = outcome.message.strip().splitlines() or [""]
    tracebacks = [n for n, line in enumerate(lines) if line.startswith("Traceback")]
    after = lines[tracebacks[-1] + 1 :] if tracebacks else lines
    return next((line for line in after if line[:1] != " "), lines[0])


def failures(failed: list[tuple[Job, Outcome]], total: int, noun: str = "runs") -> str:
    """A message that lists the failed jobs by folder, with one traceback."""
    lines = [f"  {job.folder}: {cause(outcome)}" for job, outcome in failed]
    longer = [f"In {job.name}: {end.message}" for job, end in failed if "\n" in end.message]
    heading = f"{len(failed)} of {total} {noun} failed. Each one's output is in its {LOG_FILE}."
    return "\n".join([heading, *lines, *longer[:1]])


def figure(value: float) -> str:
    """A score as text, in about four digits."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
