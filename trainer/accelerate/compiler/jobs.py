"""From a stage's steps to the jobs that threads run."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer.accelerate.compiler.arena import Pages
from trainer.accelerate.compiler.fusion import Step
from trainer.accelerate.compiler.indexing import check_jobs, gather_jobs, scatter_jobs
from trainer.accelerate.compiler.loops import loop_cycles, loop_jobs
from trainer.accelerate.compiler.matrices import (
    Scratch,
    product_cycles,
    product_jobs,
    transpose_jobs,
)
from trainer.accelerate.compiler.memory import Plan
from trainer.accelerate.compiler.routines import Routine
from trainer.accelerate.compiler.scans import scan_jobs
from trainer.accelerate.compiler.stages import Stage
from trainer.accelerate.compiler.tasks import Job, shares
from trainer.accelerate.graph import Value


class Fault:
    """Where a program's checks of indices report the first that fails."""

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * 2)()  # which check failed, counted from 1, and its index
        self.checks: list[Value] = []

    def error(self) -> IndexError:
        check = self.checks[self.words[0] - 1].attributes
        return IndexError(
            f"{check['operator']}: index {self.words[1]} is out of range "
            f"for an axis of size {check['size']}"
        )


def step_cycles(plan: Plan, step: Step) -> float:
    """A rough cost, in processor cycles."""
    value = step.values[0]
    if step.shape is not None:
        return loop_cycles(step, plan.stored(step))
    if value.op == "MatMul":
        return product_cycles(value)
    if value.op == "Scatter":
        return value.inputs[1].size / 3
    return value.size / 3 if value.op in ("Transposed", "Gather") else 0


def step_jobs(
    plan: Plan, step: Step, scratches: Sequence[Scratch], fault: Fault
) -> list[Job] | Callable[[], Any]:
    """A step as at most one job for each scratch, or as a call in torch."""
    value, array, threads = step.values[0], plan.array, len(scratches)
    if step.shape is not None:
        return loop_jobs(step, plan.stored(step), array, threads)
    operands, out = [array(x) for x in value.inputs], array(value)
    match value.op:
        case "MatMul":
            return product_jobs(operands[0], operands[1], out, scratches)
        case "Transposed":
            return transpose_jobs(operands[0], out, threads)
        case "Gather":
            return gather_jobs(value, operands[0], operands[1], out, threads)
        case "Scatter":
            return scatter_jobs(value, *operands)
        case "Scan":
            return scan_jobs(value.attributes["by"], operands[0], out)
        case "Check":
            fault.checks.append(value)
            address = ctypes.addressof(fault.words)
            return check_jobs(value, operands[0], out, address, code=len(fault.checks))
    results = {x.attributes["index"]: torch.from_numpy(array(x)) for x in step.values}
    return value.attributes["call"].bind([*map(torch.from_numpy, operands)], results)


def one_job(plan: Plan, scratch: Scratch) -> Job:
    """All the steps for a single thread. None of them may be a check, or a call in torch."""
    job: Job = []
    for step in plan.steps:
        jobs = step_jobs(plan, step, [scratch], Fault())
        assert isinstance(jobs, list)
        job += jobs[0]
    return job


class Regions(NamedTuple):
    """The memory that one chunk of a stage addresses."""

    moving: list[np.ndarray]
    shared: list[np.ndarray]
    constants: list[np.ndarray]
    working: list[np.ndarray]


class ChunkedJobs:
    """A stage in chunks. It is compiled once, and each thread has its own temporary values."""

    def __init__(self, stage: Stage, plan: Plan, scratches: Sequence[Scratch]) -> None:
        self.stage = stage
        self._scratches = scratches
        size = len(plan.temporaries.bytes)
        self.temporaries = [plan.temporaries, *(Pages(size) for _ in scratches[1:])]
        moving = [one.stand_in for one in stage.moving]
        given: dict[str, list[np.ndarray]] = {"input": [], "constant": []}
        for value in dict.fromkeys(x.base for step in plan.steps for x in step.operands):
            data = value.attributes.get("data")
            if data is not None and not any(np.may_share_memory(data, x) for x in moving):
                given[value.op].append(data)
        self.regions = Regions(moving, given["input"], given["constant"], self._working(0))
        job = one_job(plan, scratches[0])
        self.kernels = [task.kernel for task in job]
        self.routine = Routine(job, [array for kind in self.regions for array in kind])

    def words(self) -> list[list[int]]:
        """For each thread, the words that run its chunks."""
        fixed = [x.ctypes.data for x in self.regions.shared + self.regions.constants]
        moving = [(one.memory.ctypes.data, one.step) for one in self.stage.moving]
        lists = []
        for thread, chunks in enumerate(shares(self.stage.chunks or 1, len(self._scratches))):
            own = [x.ctypes.data for x in self._working(thread)]
            starts = [[at + chunk * step for at, step in moving] + fixed + own for chunk in chunks]
            lists.append(self.routine.words(starts))
        return lists

    def _working(self, thread: int) -> list[np.ndarray]:
        scratch = self._scratches[thread]
        return [self.temporaries[thread].bytes, scratch.left, scratch.right]
