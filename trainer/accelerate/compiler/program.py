"""A graph, compiled."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.fusion import Step
from trainer.accelerate.compiler.indexing import check_jobs, gather_jobs, scatter_jobs
from trainer.accelerate.compiler.listing import listing
from trainer.accelerate.compiler.loops import loop_cycles, loop_jobs
from trainer.accelerate.compiler.matrices import Scratch, product_jobs, transpose_jobs
from trainer.accelerate.compiler.passes import planned
from trainer.accelerate.compiler.scans import scan_jobs
from trainer.accelerate.compiler.tasks import Job
from trainer.accelerate.compiler.threads import checking_runner, helpers, runner
from trainer.accelerate.generators import DRAWING
from trainer.accelerate.graph import Graph, Value
from trainer.accelerate.torch_fallback import TorchCall

# In processor cycles, roughly. Waking a thread pays only in a large graph, and handing it work only
# for a large step.
_GRAPH_CYCLES_FOR_THREADS = 500_000
_STEP_CYCLES_FOR_EACH_THREAD = 4_000


class Program:
    """Calling it reads the graph's inputs and fills the arrays of `outputs`, each an `own_copy`."""

    def __init__(self, graph: Graph, outputs: Mapping[Value, np.ndarray], max_threads: int) -> None:
        self._plan = plan = planned(graph, outputs)  # it owns the memory that kernels address
        self._tables: list[np.ndarray] = []
        self._checks: list[Value] = []
        self._fault = (ctypes.c_int64 * 2)()  # which check failed, counted from 1, and its index
        cycles = [self._cycles(step) for step in plan.steps]
        most = max_threads if sum(cycles) >= _GRAPH_CYCLES_FOR_THREADS else 1
        self._scratches = [Scratch() for _ in range(most)]
        stages = [
            self._stage(step, int(np.clip(cost // _STEP_CYCLES_FOR_EACH_THREAD, 1, most)))
            for step, cost in zip(plan.steps, cycles, strict=True)
        ]
        compiled = [stage for stage in stages if isinstance(stage, list)]
        self._addresses = jit.addresses(
            task.kernel for jobs in compiled for job in jobs for task in job
        )
        is_shared = any(len(jobs) > 1 for jobs in compiled)
        self._lock = helpers().in_use if is_shared else threading.Lock()
        self._draws = any(call.draws for call in self._in_torch())
        self._calls: list[Callable[[], Any]] = []
        pairs: Any = zip(plan.steps, stages, strict=True)
        for is_compiled, run in itertools.groupby(pairs, lambda pair: isinstance(pair[1], list)):
            if is_compiled:
                self._calls.append(self._linked(run))
            else:
                self._calls += [call for _, call in run]

    def __call__(self) -> None:
        if self._draws:
            with DRAWING:  # before the helpers' lock, as in a check, so that neither waits forever
                self._run()
        else:
            self._run()

    def _run(self) -> None:
        # Adam's moments for dead units decay through the denormal range, where arithmetic is many
        # times slower. The mode is per thread, and environments in this thread must not see it.
        torch.set_flush_denormal(True)
        try:
            with self._lock:
                for call in self._calls:
                    call()
        finally:
            torch.set_flush_denormal(False)

    @property
    def torch_calls(self) -> list[str]:
        """The operators that have no kernel here and are called in torch, once for each call."""
        return [call.name for call in self._in_torch()]

    def listing(self) -> str:
        """The steps in the order in which they run, as text."""
        return listing(self._plan)

    def release_memory(self) -> None:
        """Hand the temporaries' memory back until the next call, as before an eager run."""
        with self._lock:
            self._plan.temporaries.release()

    def _in_torch(self) -> list[TorchCall]:
        firsts = (step.values[0] for step in self._plan.steps)
        return [value.attributes["call"] for value in firsts if value.op == "Call"]

    def _cycles(self, step: Step) -> float:
        value = step.values[0]
        if step.shape is not None:
            return loop_cycles(step, self._plan.stored(step))
        if value.op == "MatMul":
            return value.inputs[0].size * -(-value.shape[-1] // 16) / 2
        if value.op == "Scatter":
            return value.inputs[1].size / 3
        return value.size / 3 if value.op in ("Transposed", "Gather") else 0

    def _stage(self, step: Step, threads: int) -> list[Job] | Callable[[], Any]:
        value, array = step.values[0], self._plan.array
        if step.shape is not None:
            return loop_jobs(step, self._plan.stored(step), array, threads)
        operands, out = [array(x) for x in value.inputs], array(value)
        match value.op:
            case "MatMul":
                return product_jobs(operands[0], operands[1], out, self._scratches[:threads])
            case "Transposed":
                return transpose_jobs(operands[0], out, threads)
            case "Gather":
                return gather_jobs(value, operands[0], operands[1], out, threads)
            case "Scatter":
                return scatter_jobs(value, *operands)
            case "Scan":
                return scan_jobs(value.attributes["by"], operands[0], out)
            case "Check":
                self._checks.append(value)
                fault = ctypes.addressof(self._fault)
                return check_jobs(value, operands[0], out, fault, code=len(self._checks))
        results = {x.attributes["index"]: torch.from_numpy(array(x)) for x in step.values}
        return value.attributes["call"].bind([*map(torch.from_numpy, operands)], results)

    def _linked(self, stages: Iterable[tuple[Step, list[Job]]]) -> Callable[[], None]:
        """One call that runs consecutive steps, as far as the first check that fails."""
        lists: list[list[int]] = [[]]
        for step, jobs in stages:
            others = [self._keep(self._words(job)) for job in jobs[1:]]
            offer, collect = helpers().share(others) if others else ([], [])
            lists[-1] += offer + self._words(jobs[0]) + collect
            if step.values[0].op == "Check":
                lists.append([])
        if len(lists) == 1:
            return functools.partial(runner(), self._keep(lists[0]))
        run, fault, checks = checking_runner(), self._fault, self._checks
        arguments = self._keep([ctypes.addressof(fault), *map(self._keep, lists)])

        def run_and_raise() -> None:
            run(arguments)
            if fault[0]:
                check = checks[fault[0] - 1].attributes
                raise IndexError(
                    f"{check['operator']}: index {fault[1]} is out of range "
                    f"for an axis of size {check['size']}"
                )

        return run_and_raise

    def _words(self, job: Job) -> list[int]:
        words = []
        for kernel, arguments in job:
            self._tables += [x for x in arguments if type(x) is np.ndarray]
            words += [self._addresses[kernel], len(arguments)]
            words += [x.ctypes.data if type(x) is np.ndarray else x for x in arguments]
        return words

    def _keep(self, words: list[int]) -> int:
        self._tables.append(np.array([*words, 0], np.int64))
        return self._tables[-1].ctypes.data
