"""One side's process: it builds a case, finds its fastest way, and times that turn by turn."""

import contextlib
import functools
import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks import processes
from benchmarks.components.cases import CASES

_TRIAL_SHARE = 0.25  # of a turn, for each warm-up and each trial


def cpu_seconds(workers: list[psutil.Process]) -> float:
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def calls_per_second(call: Callable[[], Any], seconds: float, clock: Callable[[], float]) -> float:
    """The clock is read between batches that double, so that reading it costs next to nothing."""
    started, calls, batch = clock(), 0, 1
    while True:
        for _ in range(batch):
            call()
        calls, elapsed = calls + batch, clock() - started
        if elapsed >= seconds:
            return calls / elapsed
        batch = calls if elapsed < seconds / 8 else batch


class Server:
    def __init__(self, side: str) -> None:
        self._name, self.stack = side, contextlib.ExitStack()
        self._clock: Callable[[], float] = time.perf_counter

    @functools.cached_property
    def _side(self) -> Any:
        return importlib.import_module(f"benchmarks.components.side_{self._name}")

    def start(self, **options: Any) -> dict[str, str]:
        """`options` reach the side as its `OPTIONS`."""
        self._options = options
        getattr(self._side, "OPTIONS", {}).update(options)
        return processes.versions("numpy", "gymnasium", *self._side.PACKAGES)

    def open(self, name: str, seconds: float) -> str | None:
        """Returns the name of the fastest way, or None where the library has no such component."""
        case, trials = CASES[name], {}
        self._use_threads(1)  # workers are forked from a process with no threads at work
        build = getattr(self._side, case.kind, None)
        ways = build(self.stack, **case.arguments) if build else {}
        if self._options["cpu_time"]:
            self._clock = functools.partial(cpu_seconds, psutil.Process().children(recursive=True))
        uses_torch = case.kind != "stepping" and self._name not in ("ours", "gymnasium")
        counts = sorted({1, self._options["threads"]}) if uses_torch else [0]
        for way, threads in ((way, threads) for way in ways for threads in counts):
            self._use_threads(threads)
            for _ in range(getattr(self._side, "WARM_UP_CALLS", {}).get(case.kind, 1)):
                ways[way]()  # it may compile
            for _ in range(2):
                trials[way, threads] = calls_per_second(
                    ways[way], seconds * _TRIAL_SHARE, self._clock
                )
        if not trials:
            return None
        way, threads = max(trials, key=lambda key: trials[key])
        self._use_threads(threads)
        self._call = ways[way]
        return f"{way}/{threads}" if threads else way

    def turn(self, seconds: float) -> float:
        return calls_per_second(self._call, seconds, self._clock)

    def close(self) -> None:
        vars(self).pop("_call", None)
        self.stack.close()

    def _use_threads(self, count: int) -> None:
        if count and (torch := sys.modules.get("torch")):
            torch.set_num_threads(count)


if __name__ == "__main__":
    with contextlib.closing(Server(sys.argv[1])) as server:
        for method, arguments in processes.requests():
            with processes.replying_to_errors():
                processes.reply(getattr(server, method)(**arguments))
