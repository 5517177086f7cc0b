"""A graph, compiled."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.fusion import Step
from trainer.accelerate.compiler.listing import listing
from trainer.accelerate.compiler.loops import loop_cycles, loop_jobs
from trainer.accelerate.compiler.matrices import product_jobs, transpose_jobs
from trainer.accelerate.compiler.memory import Plan
from trainer.accelerate.compiler.tasks import Job
from trainer.accelerate.compiler.threads import helpers, runner
from trainer.accelerate.graph import Graph, Value

# In processor cycles, roughly. Waking a thread pays only in a large graph, and handing it work only
# for a large step.
_GRAPH_CYCLES_FOR_THREADS = 500_000
_STEP_CYCLES_FOR_EACH_THREAD = 4_000


class Program:
    """Calling it reads the graph's inputs and fills the arrays of `outputs`, each an `own_copy`."""

    def __init__(self, graph: Graph, outputs: Mapping[Value, np.ndarray], max_threads: int) -> None:
        self._plan = plan = Plan(graph, outputs)  # it owns memory of which kernels hold addresses
        self._tables: list[np.ndarray] = []
        cycles = [self._cycles(step) for step in plan.steps]
        most = max_threads if sum(cycles) >= _GRAPH_CYCLES_FOR_THREADS else 1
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
        self._calls: list[Callable[[], Any]] = []
        words: list[int] = []
        for stage in [*stages, None]:
            if isinstance(stage, list):
                others = [self._keep(self._words(job)) for job in stage[1:]]
                offer, collect = helpers().share(others) if others else ([], [])
                words += offer + self._words(stage[0]) + collect
                continue
            if words:
                self._calls.append(functools.partial(runner(), self._keep(words)))
            self._calls += [stage] if stage else []
            words = []

    def __call__(self) -> None:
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
        firsts = (step.values[0] for step in self._plan.steps)
        return [value.attributes["call"].name for value in firsts if value.op == "Call"]

    def listing(self) -> str:
        """The steps in the order in which they run, as text."""
        return listing(self._plan)

    def _cycles(self, step: Step) -> float:
        value = step.values[0]
        if step.shape is not None:
            return loop_cycles(step, self._plan.stored(step))
        if value.op == "MatMul":
            return value.inputs[0].size * -(-value.shape[-1] // 16) / 2
        return value.size / 3 if value.op == "Transposed" else 0

    def _stage(self, step: Step, threads: int) -> list[Job] | Callable[[], Any]:
        value, array = step.values[0], self._plan.array
        if step.shape is not None:
            return loop_jobs(step, self._plan.stored(step), array, threads)
        operands = [array(x) for x in value.inputs]
        if value.op == "Call":
            results = {x.attributes["index"]: torch.from_numpy(array(x)) for x in step.values}
            return value.attributes["call"].bind([*map(torch.from_numpy, operands)], results)
        make: Any = product_jobs if value.op == "MatMul" else transpose_jobs
        return make(*operands, array(value), threads)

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
