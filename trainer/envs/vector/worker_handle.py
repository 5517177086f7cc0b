"""The trainer's end of one worker process."""

import contextlib
import multiprocessing
import os
import signal
import time
from typing import Any

from trainer.config.parcels import Parcel
from trainer.envs.vector import processes, shared_memory, worker
from trainer.envs.vector.group import Group, GroupTask
from trainer.envs.vector.handoff import Waiter
from trainer.errors import ConfigError, RunError
from trainer.system.machine import free_file_handles, open_file_limit

_POLL_SECONDS = 0.1
_HANDLES_OF_A_WORKER = 3  # its pipe, and two that multiprocessing keeps
_SPARE_HANDLES = 16  # for starting a worker, and for logs, checkpoints and imports


def room_for_workers() -> int:
    """How many more workers the limit on open files allows."""
    return max((free_file_handles() - _SPARE_HANDLES) // _HANDLES_OF_A_WORKER, 0)


def require_room_for_workers(count: int) -> None:
    if count > (room := room_for_workers()):
        raise ConfigError(
            f"The limit of {open_file_limit()} open files leaves room for {room} more worker "
            f"processes, not {count}. Raise it with `ulimit -n`, or lower SubprocVecEnv.n_workers "
            "or train_rl.n_envs.",
            "SubprocVecEnv.n_workers",
        )


class WorkerLostError(Exception):
    """The worker died or hung. The message says which, as a predicate."""

    @classmethod
    def after(cls, timeout: float | None) -> "WorkerLostError":
        return cls(f"did not answer within {timeout:g} s (SubprocVecEnv.timeout)")


class WorkerHandle:
    """Starts a worker process, and exchanges one request and one reply with it at a time."""

    def __init__(self, parcel: Parcel, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        require_room_for_workers(1)
        self.indices = range(0)
        self._pipe, other_end = context.Pipe()
        try:
            go = context.Semaphore(0)
            done = context.Semaphore(0)
            shared_flags = context.RawArray("b", 2)
        except OSError as error:
            raise RunError(
                f"A worker cannot get shared memory ({error.strerror}). {shared_memory.ADVICE}"
            ) from None
        self._flags = memoryview(shared_flags).cast("B")
        self._named = [go, done]  # Their names live while these objects do.
        self._go = go.release
        self._done = Waiter(done)
        arguments = parcel, processes.worker_environment(), other_end, shared_flags, go, done
        self._process = processes.start(start_method, worker.serve, arguments, parcel.needs_main)
        other_end.close()
        self.is_busy = False

    def request_step(self) -> None:
        self._flags[worker.REQUEST] = worker.STEP
        self.is_busy = True
        self._go()

    def request(self, task: GroupTask, *args: Any) -> None:
        self._flags[worker.REQUEST] = worker.MESSAGE
        self.is_busy = True
        self._go()
        with contextlib.suppress(OSError):  # if it has died, `wait` says so
            self._pipe.send((task, args))

    def wait(self, timeout: float | None) -> bool:
        """Wait for the reply, and return whether it came in time."""
        if self._done.wait(_POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS)):
            return True
        started = time.monotonic() - _POLL_SECONDS
        while timeout is None or time.monotonic() - started < timeout:
            self.require_alive()
            if self._done.wait(_POLL_SECONDS):
                return True
        return False

    def read(self) -> Any:
        """The reply that `wait` saw. For a step: None, or the infos if any episode ended."""
        self.is_busy = False
        if self._named:
            self._named = []  # it has attached, so the names can go
        kind = self._flags[worker.REPLY]
        if kind != worker.MESSAGE:
            return None if kind == worker.STEP else {}
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerLostError(self._cause_of_death()) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def require_alive(self) -> None:
        if not self._process.is_alive():
            raise WorkerLostError(self._cause_of_death())

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the reply, and read it."""
        if not self.wait(timeout):
            raise WorkerLostError.after(timeout)
        return self.read()

    def pin(self, cores: set[int]) -> None:
        """Hold the worker's main thread to these cores."""
        with contextlib.suppress(OSError):  # it is only faster so
            os.sched_setaffinity(self._process.pid, cores)

    def ask_to_close(self) -> None:
        if self.is_busy:
            with contextlib.suppress(Exception):  # a failure now changes nothing
                self.result(_POLL_SECONDS)
        if not self.is_busy:
            self.request(Group.close)
        else:
            self.kill()

    def join(self, deadline: float) -> None:
        self._process.join(max(deadline - time.monotonic(), 0))
        self.kill()

    def kill(self) -> None:
        """Kill the worker, and whatever it started, such as a simulator."""
        with contextlib.suppress(AttributeError, OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _cause_of_death(self) -> str:
        self._process.join(1)
        code = self._process.exitcode or 0
        if code < 0:
            return f"died: its worker process was killed by {signal.Signals(-code).name}"
        return f"died: its worker process exited with status {code}"
