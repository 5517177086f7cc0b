"""Jobs on this machine's cores."""

import contextlib
import itertools
import multiprocessing
import os
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker

from trainer.envs.vector import processes
from trainer.errors import RunError
from trainer.experiments.jobs import fork_server
from trainer.experiments.jobs.job import Job, Outcome, cores_for
from trainer.system.machine import usable_cores


class LocalPool:
    """The pool of this machine's cores. With a `limit` it runs that many jobs at once."""

    def __init__(self, limit: int | None = None) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.limit = limit
        self.cores = usable_cores()
        self._running: dict[str, int] = {}  # their cores
        self._slots: dict[str, int] = {}
        self._ended: list[tuple[str, Outcome]] = []
        self._pipe, other_end = multiprocessing.Pipe()
        with _stop_signals_blocked():
            self._server = processes.start("spawn", fork_server.serve, (other_end,), run_main=False)
        other_end.close()

    def has_room(self, threads: int) -> bool:
        if self.limit:
            return len(self._running) < self.limit
        return sum(self._running.values()) + cores_for(threads, self.cores) <= self.cores

    def start(self, job: Job) -> None:
        self._running[job.name] = cores_for(job.threads, self.cores)
        self._slots[job.name] = next(n for n in itertools.count() if n not in self._slots.values())
        self._exchange(job._replace(slot=self._slots[job.name]))

    def stop(self, name: str) -> None:
        self._exchange(name)

    def wait(self, seconds: float) -> list[tuple[str, Outcome]]:
        self._exchange(seconds=0 if self._ended else seconds)
        ended, self._ended = self._ended, []
        for name, _ in ended:
            del self._running[name], self._slots[name]
        return ended

    def close(self) -> None:
        self._pipe.close()
        if not self._running:  # It may still be importing.
            self._server.kill()
        self._server.join()

    def _exchange(self, request: Job | str | None = None, seconds: float = 0) -> None:
        """Collect outcomes and then send a request, so that neither end waits on a full pipe."""
        try:
            while self._pipe.poll(seconds):
                self._ended.append(self._pipe.recv())
                seconds = 0
            if request is not None:
                self._pipe.send(request)
        except (EOFError, OSError):
            raise RunError(
                "The process that starts the runs has died. The same command resumes."
            ) from None


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A block whose new processes start with those signals blocked. Windows cannot block any."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # first, because starting it unblocks the signals
    before = signal.pthread_sigmask(signal.SIG_BLOCK, fork_server.STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
