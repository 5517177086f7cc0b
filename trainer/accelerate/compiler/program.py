"""A graph, compiled."""

import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.jobs import ChunkedJobs, Fault, one_job, step_cycles, step_jobs
from trainer.accelerate.compiler.listing import listing
from trainer.accelerate.compiler.matrices import Scratch
from trainer.accelerate.compiler.passes import planned
from trainer.accelerate.compiler.routines import RowRoutine
from trainer.accelerate.compiler.splitting import Rows, split
from trainer.accelerate.compiler.tasks import Job, Lists
from trainer.accelerate.compiler.threads import helpers, runner, until_fault, with_denormals
from trainer.accelerate.generators import DRAWING
from trainer.accelerate.graph import Graph, Value
from trainer.accelerate.torch_fallback import TorchCall

# In processor cycles, roughly. Waking a thread pays only in a large graph, and handing it work only
# for a large step. Chunks pay sooner, since threads meet once for many steps. Each further thread
# is handed its work after the last, so their number grows as the root of the work.
_GRAPH_CYCLES_FOR_THREADS = 500_000
_SPLIT_CYCLES_FOR_THREADS = 50_000
_CYCLES_OF_A_HANDOVER = 2_000


class _Part(NamedTuple):
    """Work after which all threads meet: a step, a stage in chunks, or two branches."""

    work: list[Job] | ChunkedJobs | Callable[[], Any]
    is_check: bool = False


class _List(functools.partial):
    """A call that only runs a list."""

    words: list[int]


class Program:
    """Calling it reads the graph's inputs and fills the arrays of `outputs`, each an `own_copy`."""

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[Value, np.ndarray],
        max_threads: int,
        rows: Rows | None = None,
    ) -> None:
        self._stages = split(graph, outputs, rows)
        # They own the memory that kernels address.
        self.plans = [planned(stage.graph, stage.outputs) for stage in self._stages]
        self._temporaries = [plan.temporaries for plan in self.plans]
        self._rows = rows
        self._lists = Lists()
        self._fault = Fault()
        self._parts = self._write_parts(max_threads)
        self._is_shared = False
        self._calls = self._linked(self._parts)
        # All of it as part of a list, unless it needs Python to call torch or to raise an error.
        only: Any = self._calls[0]
        self.words = only.words if len(self._calls) == 1 and type(only) is _List else []
        self._lock = helpers().in_use if self._is_shared else threading.Lock()
        self._draws = any(call.draws for call in self._in_torch())

    def __call__(self) -> None:
        if self._draws:
            with DRAWING:  # before the helpers' lock, as in a check, so that neither waits forever
                self._run(self._calls)
        else:
            self._run(self._calls)

    def run_list(self, address: int) -> None:
        """Run a list that holds its `words`."""
        with self._lock:
            runner()(address)

    def _run(self, calls: Sequence[Callable[[], Any]]) -> None:
        with self._lock:
            for call in calls:
                call()

    @property
    def torch_calls(self) -> list[str]:
        """The operators that have no kernel here and are called in torch, once for each call."""
        return [call.name for call in self._in_torch()]

    @functools.cached_property
    def row_routine(self) -> RowRoutine | None:
        """The last stage, if it was asked that rows stand alone and they do."""
        last = self._parts[-1].work
        if not (self._rows and self._rows.stand_alone and isinstance(last, ChunkedJobs)):
            return None
        numbers = {array.ctypes.data: number for number, array in enumerate(self._rows.arrays)}
        moving = last.stage.moving
        if any(one.memory.ctypes.data not in numbers for one in moving):
            return (
                None  # Rows differ in something else too, such as a table with an entry for each.
            )
        self._shared = last.regions.shared
        self._prologue = self._linked(self._parts[:-1])
        return RowRoutine(
            last.routine,
            last.stage.chunks or 1,
            rows=[(numbers[one.memory.ctypes.data], one.step) for one in moving],
            shared=[array.nbytes for array in last.regions.shared],
            constants=last.regions.constants,
            working=[array.nbytes for array in last.regions.working],
        )

    def shared_by_rows(self) -> list[np.ndarray]:
        """What all rows of `row_routine` read, brought up to date, as bytes."""
        self._run(self._prologue)
        return [array.reshape(-1).view(np.uint8) for array in self._shared]

    def listing(self) -> str:
        """The steps in the order in which they run, as text."""
        if len(self.plans) == 1 and not self._stages[0].chunks:
            return listing(self.plans[0])
        texts = []
        for number, (stage, plan) in enumerate(zip(self._stages, self.plans, strict=True)):
            how = f"for each of {stage.chunks} chunks of rows" if stage.chunks else "once"
            how += ", as a branch" * stage.is_branch
            texts.append(f"stage {number}, {how}\n{listing(plan)}")
        return "\n".join(texts)

    def release_memory(self) -> None:
        """Hand the temporaries' memory back until the next call, as before an eager run."""
        with self._lock:
            for pages in self._temporaries:
                pages.release()

    def _in_torch(self) -> list[TorchCall]:
        firsts = (step.values[0] for plan in self.plans for step in plan.steps)
        return [value.attributes["call"] for value in firsts if value.op == "Call"]

    def _write_parts(self, max_threads: int) -> list[_Part]:
        cycles = [[step_cycles(plan, step) for step in plan.steps] for plan in self.plans]
        totals = [sum(own) * (x.chunks or 1) for x, own in zip(self._stages, cycles, strict=True)]
        self.cycles = sum(totals)  # a rough cost
        is_split = any(stage.chunks or stage.is_branch for stage in self._stages)
        enough = _SPLIT_CYCLES_FOR_THREADS if is_split else _GRAPH_CYCLES_FOR_THREADS
        most = max_threads if self.cycles >= enough else 1
        self._scratches: list[Scratch] = []

        def scratches(cost: float, limit: int) -> list[Scratch]:
            count = int(np.clip((cost / _CYCLES_OF_A_HANDOVER) ** 0.5, 1, limit))
            self._scratches += [Scratch() for _ in range(count - len(self._scratches))]
            return self._scratches[:count]

        parts = []
        branches: list[Job] = []
        for stage, plan, own, total in zip(self._stages, self.plans, cycles, totals, strict=True):
            if stage.chunks:
                chunked = ChunkedJobs(stage, plan, scratches(total, min(most, stage.chunks)))
                self._temporaries += chunked.temporaries[1:]
                parts.append(_Part(chunked))
            elif stage.is_branch:
                branches.append(one_job(plan, scratches(math.inf, min(most, 2))[-len(branches)]))
                if len(branches) == 2:
                    parts.append(_Part(branches if most > 1 else [branches[0] + branches[1]]))
            else:
                for step, cost in zip(plan.steps, own, strict=True):
                    work = step_jobs(plan, step, scratches(cost, most), self._fault)
                    parts.append(_Part(work, is_check=step.values[0].op == "Check"))
        jit.addresses(kernel for part in parts for kernel in _kernels(part))  # all at once
        return parts

    def _linked(self, parts: Sequence[_Part]) -> list[Callable[[], Any]]:
        calls: list[Any] = []
        for in_torch, run in itertools.groupby(parts, lambda part: callable(part.work)):
            group = list(run)
            calls += [part.work for part in group] if in_torch else [self._one_call(group)]
        return calls

    def _one_call(self, parts: Iterable[_Part]) -> Callable[[], None]:
        """One call that runs consecutive parts, as far as the first check that fails."""
        keep, fault = self._lists.keep, self._fault
        lists: list[list[int]] = [[]]
        for work, is_check in parts:
            assert not callable(work)
            own, *others = work.words() if isinstance(work, ChunkedJobs) else self._words(work)
            offer, collect = helpers().share([*map(keep, others)]) if others else ([], [])
            self._is_shared |= bool(others)
            lists[-1] += offer + own + collect
            if is_check:
                lists.append([])
        words = lists[0]
        if len(lists) > 1:
            words = until_fault(ctypes.addressof(fault.words), [*map(keep, lists)])
        words = with_denormals(keep(words), flushed=True)
        run = _List(runner(), keep(words))
        run.words = words

        def run_and_raise() -> None:
            run()
            if fault.words[0]:
                raise fault.error()

        return run if len(lists) == 1 else run_and_raise

    def _words(self, jobs: list[Job]) -> list[list[int]]:
        return [self._lists.words(job) for job in jobs]


def _kernels(part: _Part) -> list[Any]:
    if isinstance(part.work, ChunkedJobs):
        return part.work.kernels
    return [] if callable(part.work) else [task.kernel for job in part.work for task in job]
