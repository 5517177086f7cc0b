"""Start worker processes quickly, and without the trainer's memory or threads."""

import contextlib
import multiprocessing
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

# A fork server imports NumPy and Gymnasium once, and workers share those pages. It forks only
# itself, never the trainer. Elsewhere forking is unsafe or absent.
DEFAULT_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def worker_environment() -> dict[str, str]:
    """Our environment variables, with one thread for each numerical library unless set."""
    return {**dict.fromkeys(_ONE_THREAD, "1"), **os.environ}


def warm_up(start_method: str = DEFAULT_START_METHOD) -> None:
    """Start the fork server now, so that its imports overlap with ours. Returns at once."""
    if start_method == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(["trainer.envs.vector.fork_server"])
        with _launch_conditions(run_main=False):
            forkserver.ensure_running()


def start(start_method: str, target: Any, args: tuple[Any, ...], run_main: bool) -> Any:
    """Start a process. With `run_main`, it first runs the main script, as Python would."""
    warm_up(start_method)
    context: Any = multiprocessing.get_context(start_method)
    process = context.Process(target=target, args=args)  # not a daemon: it may have children
    with _launch_conditions(run_main):
        process.start()
    return process


@contextlib.contextmanager
def _launch_conditions(run_main: bool) -> Iterator[None]:
    """The environment and the `__main__` that a new process should inherit.

    Left alone, multiprocessing runs the main script again in each worker, torch and all.
    """
    main, environment = sys.modules["__main__"], dict(os.environ)
    os.environ.update(worker_environment(), PYTHONPATH=os.pathsep.join(filter(None, sys.path)))
    if not run_main:
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        for name in (*_ONE_THREAD, "PYTHONPATH"):
            os.environ.pop(name)
        os.environ.update(environment)
