"""The process that imports torch once, and then forks a process for each job.

It never computes, so a fork inherits no thread pool. It ends when the other end of its pipe
closes, also because the command was killed, and has its jobs save and end first.
"""

import atexit
import contextlib
import gc
import importlib
import io
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from trainer.configuring import load_public_names
from trainer.experiments.jobs.job import FAILED, KILLED, STOPPED, Job, Outcome

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}  # blocked here; each job takes its own
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_SIGKILL = 9  # which Windows has no name for
_SAVE_SECONDS = 300.0  # that a job gets to end, once it is asked to


def serve(pipe: Connection) -> None:
    """The server's main function. A request is a `Job` to start, or the name of one to stop."""
    _on_stop_signals(lambda *_: None)  # for Windows, where they are not blocked
    if _START_METHOD == "fork":
        _preload()
    children: dict[str, _Child] = {}
    with contextlib.suppress(EOFError, OSError):
        while True:
            waiting = [source for child in children.values() for source in child.sources()]
            multiprocessing.connection.wait([pipe, *waiting], timeout=1)
            while pipe.poll():
                request = pipe.recv()
                if isinstance(request, Job):
                    children[request.name] = _Child(request, pipe)
                elif request in children:
                    children[request].stop()
            for name, child in list(children.items()):
                if outcome := child.outcome():
                    del children[name]
                    pipe.send((name, outcome))
    for child in children.values():
        child.stop()
    for child in children.values():
        while not child.outcome():
            time.sleep(0.02)
    os._exit(0)  # unloading torch takes a while, and nothing here needs it


def _preload() -> None:
    """Import and set up, once, everything that each run would otherwise do for itself."""
    load_public_names()
    importlib.import_module("trainer.experiments.jobs.tasks")
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()
    gc.freeze()  # or the jobs' garbage collectors would write to every shared page


class _Child:
    """The process of one job."""

    def __init__(self, job: Job, server_pipe: Connection) -> None:
        context: Any = multiprocessing.get_context(_START_METHOD)
        self._pipe, other_end = context.Pipe(duplex=False)
        stops, self._stops = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(job, other_end, stops, server_pipe))
        self._process.start()
        other_end.close()
        stops.close()
        self._reported: Outcome | None = None
        self._deadline = math.inf

    def sources(self) -> list[Any]:
        """What to wait on for news of it."""
        sentinel = self._process.sentinel
        return [sentinel] if self._pipe.closed else [sentinel, self._pipe]

    def stop(self) -> None:
        """Ask it to save and end. On Windows, `terminate` would leave it no time to."""
        with self._stops, contextlib.suppress(OSError):  # It has ended, or was asked before.
            self._stops.send(None)
        self._deadline = min(self._deadline, time.monotonic() + _SAVE_SECONDS)

    def outcome(self) -> Outcome | None:
        """The job's outcome, once its process has gone, and with it the lock on its folder."""
        code = self._process.exitcode
        if not self._pipe.closed and self._pipe.poll():
            with self._pipe, contextlib.suppress(EOFError, OSError):
                self._reported = self._pipe.recv()
        if code is None:
            if time.monotonic() > self._deadline:
                self._process.kill()
            return None
        self._pipe.close()
        self._stops.close()
        self._process.close()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        status = {STOPPED: STOPPED, -_SIGKILL: KILLED}.get(code, FAILED)
        return self._reported or Outcome(status, f"Its process {how}.")


def _run(job: Job, pipe: Connection, stops: Connection, server_pipe: Connection) -> None:
    """A job's main function."""
    server_pipe.close()
    atexit._clear()
    from trainer.experiments.jobs.tasks import perform

    _on_stop_signals(_leave)
    threading.Thread(target=_stop_if_asked_or_orphaned, args=(stops,), daemon=True).start()
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    outcome = perform(job)
    _on_stop_signals(lambda *_: None)
    with contextlib.suppress(OSError):
        pipe.send(outcome)
    _finish_as_python_would()


def _finish_as_python_would() -> None:
    """Run exit handlers and flush files, which a forked process skips and callbacks may need."""
    atexit._run_exitfuncs()
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                item.flush()


def _leave(*_: object) -> None:
    """End the job, only once: Ctrl-C comes from the terminal, and then again from the command."""
    _on_stop_signals(lambda *_: None)
    sys.exit(STOPPED)


def _on_stop_signals(handler: Callable[..., None]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def _stop_if_asked_or_orphaned(stops: Connection) -> None:
    server: Any = multiprocessing.parent_process()
    multiprocessing.connection.wait([stops, server.sentinel])
    if sys.platform == "win32":  # where os.kill ends a process without running its handler
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)
