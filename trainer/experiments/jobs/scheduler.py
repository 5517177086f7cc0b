"""Feed jobs to a pool as it has room, and stop them all on a signal."""

import collections
from collections.abc import Iterable, Iterator

from trainer.experiments.jobs.job import Job, Outcome, Pool
from trainer.system.progress import say
from trainer.system.signals import StopRequested, StopSignal

_POLL_SECONDS = 0.1


class Scheduler:
    """A queue of jobs in front of a pool. It moves on only when `step` is called."""

    def __init__(self, pool: Pool, signal: StopSignal) -> None:
        self.pool = pool
        self._signal = signal
        self.running: dict[str, Job] = {}
        self._queue: collections.deque[Job] = collections.deque()

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self._queue)

    def has_room(self, threads: int) -> bool:
        return not self._queue and self.pool.has_room(threads)

    def submit(self, job: Job) -> None:
        self._queue.append(job)
        self._start_what_fits()

    def step(self) -> list[tuple[Job, Outcome]]:
        """Wait a moment, and return the jobs that have ended. On a signal it does not return."""
        self._start_what_fits()
        ended = self._wait()
        try:
            self._signal.check()
        except StopRequested:
            stopped = [*self.running.values(), *(job for job, _ in ended)]
            self.stop_all()
            if any(job.task == "train" for job in stopped):
                say("Stopped and saved. The same command resumes.")
            self._signal.exit()
        return ended

    def each(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Run them all, and yield each as it ends."""
        self._queue.extend(jobs)
        while self.is_busy:
            yield from self.step()

    def stop_all(self) -> None:
        """Forget the queued jobs, and wait while the running ones save and end."""
        self._queue.clear()
        for name in self.running:
            self.pool.stop(name)
        while self.running:
            self._wait()

    def _start_what_fits(self) -> None:
        while (
            self._queue and not self._signal.number and self.pool.has_room(self._queue[0].threads)
        ):
            job = self._queue.popleft()
            self.running[job.name] = job
            self.pool.start(job)

    def _wait(self) -> list[tuple[Job, Outcome]]:
        return [(self.running.pop(name), result) for name, result in self.pool.wait(_POLL_SECONDS)]
