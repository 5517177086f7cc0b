"""One fused loop: elementwise values and reductions over the same elements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.accelerate.compiler.functions import Functions
from trainer.accelerate.compiler.fusion import Step
from trainer.accelerate.compiler.ir import Function, Kernel, Vector, literal
from trainer.accelerate.compiler.jit import processor
from trainer.accelerate.compiler.tasks import Job, Task, shares
from trainer.accelerate.graph import FLOAT32_FUNCTIONS, Value

# An axis's size, whether it is reduced, and each array's bytes a step.
Axis = tuple[int, bool, list[int]]

_CACHED = 65_536  # elements, which the second-level cache holds in whatever order they are walked
_NARROW, _ROWS_FOR_LANES = 4, 16  # entries of a row, and rows
_BAND = 16  # rows, which the processor can fetch ahead side by side


def loop_cycles(step: Step, stored: Sequence[Value]) -> float:
    """A rough cost."""
    each = sum(
        4 if value.op in (*FLOAT32_FUNCTIONS, "Div", "Sqrt") else 0.3 for value in step.values
    )
    return step.values[0].inputs[0].size / 16 * (each + 2 * len(step.operands) + 2 * len(stored))


def loop_jobs(
    step: Step, stored: Sequence[Value], array_of: Callable[[Value], np.ndarray], threads: int
) -> list[Job]:
    """Threads share an axis that is not reduced, so their number changes no result."""
    loaded = [x for x in step.operands if x.number is None]
    arrays = [array_of(value) for value in [*loaded, *stored]]
    walked = [x.shape for x in loaded] + [value.inputs[0].shape for value in stored]
    strides = [
        [stride for stride, size in zip(array.strides, shape, strict=True) if size != 1]
        for array, shape in zip(arrays, walked, strict=True)
    ]
    axes = merged_axes(
        [
            (size, axis in step.axes, [own[axis] for own in strides])
            for axis, size in enumerate(step.shape or ())
        ]
    ) or [(1, False, [0] * len(arrays))]
    if len(axes) > 1 and axes[-1][0] <= _NARROW and axes[-2][0] >= _ROWS_FOR_LANES:
        axes[-2:] = axes[-1], axes[-2]  # A few options of each row would leave most lanes empty.
    addresses = [array.ctypes.data for array in arrays]
    split = next((number for number, axis in enumerate(axes) if not axis[1]), None)
    write = functools.partial(_Writer, step, loaded, stored)
    if split is None:
        return [[Task(write(axes).kernel, addresses)]]
    size, _, steps = axes[split]
    jobs = []
    for share in shares(size, threads, processor().lanes if split == len(axes) - 1 else 1):
        axes[split] = (len(share), False, steps)
        starts = _moved(addresses, share.start, steps)
        if _sums_long_columns(axes):
            jobs.append(_in_bands(write, axes, starts))
        else:
            jobs.append([Task(write(axes).kernel, starts)])
    return jobs


def _moved(addresses: list[int], count: int, steps: list[int]) -> list[int]:
    return [address + count * step for address, step in zip(addresses, steps, strict=True)]


def _sums_long_columns(axes: list[Axis]) -> bool:
    """Whether it reduces the rows of a matrix that is too large to walk column by column."""
    if [is_reduced for _, is_reduced, _ in axes] != [True, False]:
        return False
    rows, columns = axes[0][0], axes[1][0]
    return columns > 4 * processor().lanes and rows * columns > _CACHED


def _in_bands(write: "Callable[..., _Writer]", axes: list[Axis], starts: list[int]) -> Job:
    """A few rows at a time, each band going on from the last one's totals, in the same order."""
    (rows, _, steps), columns = axes

    @functools.cache
    def kernel(height: int, resumes: bool) -> Kernel:
        return write([(height, True, steps), columns], resumes).kernel

    return [
        Task(kernel(min(_BAND, rows - row), row > 0), _moved(starts, row, steps))
        for row in range(0, rows, _BAND)
    ]


def merged_axes(axes: list[Axis]) -> list[Axis]:
    """The same walk, with each run of axes that continue each other in every array as one."""
    merged: list[Axis] = []
    for size, is_reduced, steps in axes:
        if merged and merged[-1][1:] == (is_reduced, [size * step for step in steps]):
            size *= merged.pop()[0]
        merged.append((size, is_reduced, steps))
    return merged


class _Writer:
    """The last axis runs in the lanes of a vector. Reduced axes are walked innermost."""

    def __init__(
        self,
        step: Step,
        loaded: Sequence[Value],
        stored: Sequence[Value],
        axes: list[Axis],
        resumes: bool = False,
    ) -> None:
        self._resumes = resumes  # whether reductions go on from the results in memory
        self._step, self._loaded, self._stored, self._last = step, loaded, stored, axes[-1]
        self._f = Function()
        self._math = Functions(self._f)
        self._reductions = [value for value in step.values if value.op == "Reduce"]
        # Several vectors at once hide the latency of a running total.
        is_long_sum = any(is_reduced and size > _NARROW for size, is_reduced, _ in axes)
        self._lanes = processor().lanes * (4 if is_long_sum and len(step.values) < 3 else 1)
        pointers = self._f.arguments(["ptr"] * (len(loaded) + len(stored)))
        widths = {min(self._last[0], self._lanes), self._last[0] % self._lanes} - {0}
        self._scalars = {
            lanes: {
                x: self._f.load(pointer, x.dtype, lanes, stride=0)
                for x, pointer in zip(loaded, pointers, strict=False)
                if not any(x.strides)
            }
            for lanes in sorted(widths)
        }
        self._walk(sorted(axes, key=lambda axis: axis[1]), pointers, 1, None)
        self.kernel: Kernel = self._f.finish()

    def _walk(
        self, axes: list[Axis], pointers: list[str], lanes: int, totals: list[Vector] | None
    ) -> list[Vector]:
        if axes and axes[0][1] and totals is None:
            first = self._reloaded(pointers, lanes) if self._resumes else self._identities(lanes)
            results = self._walk(axes, pointers, lanes, first)
            self._store(dict(zip(self._reductions, results, strict=True)), pointers)
            return []
        if not axes:
            return self._compute(pointers, lanes, totals or [])
        size, is_reduced, steps = axes[0]

        def run(start: int, count: int, width: int, lanes: int, carried: Any) -> list[Vector]:
            first = [
                self._f.moved(p, "i8", start * n) for p, n in zip(pointers, steps, strict=True)
            ]

            def body(index: Any, current: list[Vector]) -> list[Vector]:
                moved = [
                    self._f.moved(p, "i8", index, width * n)
                    for p, n in zip(first, steps, strict=True)
                ]
                return self._walk(axes[1:], moved, lanes, None if carried is None else current)

            return self._f.loop(count, body, carried or ())

        if axes[0] is not self._last:
            return run(0, size, 1, lanes, totals)
        whole, rest = divmod(size, self._lanes)
        for start, count, width in ((0, whole, self._lanes), (size - rest, 1, rest)):
            if count and width:
                parts = run(
                    start, count, width, width, self._identities(width) if is_reduced else None
                )
                totals = totals and [
                    self._math.apply(
                        by := value.attributes["by"], total, self._math.across_lanes(by, part)
                    )
                    for value, total, part in zip(self._reductions, totals, parts, strict=True)
                ]
        return totals or []

    def _identities(self, lanes: int) -> list[Vector]:
        return [self._math.identity(x.attributes["by"], x.dtype, lanes) for x in self._reductions]

    def _reloaded(self, pointers: list[str], lanes: int) -> list[Vector]:
        numbers = (len(self._loaded) + self._stored.index(x) for x in self._reductions)
        return [
            self._f.load(pointers[n], x.dtype, lanes, self._last[2][n] // x.dtype.itemsize)
            for x, n in zip(self._reductions, numbers, strict=True)
        ]

    def _compute(self, pointers: list[str], lanes: int, totals: list[Vector]) -> list[Vector]:
        """Everything is loaded before anything is stored, so a result may replace an operand."""
        known = dict(self._scalars[lanes])
        for x, pointer, step in zip(self._loaded, pointers, self._last[2], strict=False):
            if x not in known:
                known[x] = self._f.load(pointer, x.dtype, lanes, step // x.dtype.itemsize)
        results: dict[Value, Vector] = {}
        running = dict(zip(self._reductions, totals, strict=True))
        for value in self._step.values:
            operands = [
                results.get(x.base) or known.get(x) or literal(x.number, x.dtype, lanes)
                for x in value.inputs
            ]
            if value.op == "Reduce":
                running[value] = self._math.apply(value.attributes["by"], running[value], *operands)
            elif value.op == "Cast":
                results[value] = self._math.cast(operands[0], value.dtype)
            else:
                results[value] = self._math.apply(value.op, *operands)
        self._store(results, pointers)
        return list(running.values())

    def _store(self, results: dict[Value, Vector], pointers: list[str]) -> None:
        for number, value in enumerate(self._stored, len(self._loaded)):
            if value in results:
                stride = self._last[2][number] // value.dtype.itemsize
                self._f.store(results[value], pointers[number], stride)
