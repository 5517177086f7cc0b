"""The kernel of running sums and products."""

from typing import Any

import numpy as np

from trainer.accelerate.compiler.arithmetic import Arithmetic
from trainer.accelerate.compiler.indexing import in_vectors
from trainer.accelerate.compiler.ir import Function, Vector, literal
from trainer.accelerate.compiler.tasks import Job, Task
from trainer.accelerate.graph import FLOAT64


def scan_jobs(by: str, source: np.ndarray, out: np.ndarray) -> list[Job]:
    """Along the middle of three dense axes. The running value is a float64, as in torch."""
    f, dtype = Function(), out.dtype
    math, wide = Arithmetic(f), FLOAT64 if dtype.kind == "f" else dtype
    outer, length, inner = out.shape
    pointers, element = f.arguments(["ptr"] * 2), f"i{8 * dtype.itemsize}"

    def scan_columns(block: Any, column: Any, lanes: int) -> None:
        blocks = (f.moved(pointer, element, block, length * inner) for pointer in pointers)
        old, new = (f.moved(pointer, element, column) for pointer in blocks)

        def step(i: Any, carried: list[Vector]) -> list[Vector]:
            x = math.cast(f.load(f.moved(old, element, i, inner), dtype, lanes), wide)
            running = math.apply(by, carried[0], x)
            f.store(math.cast(running, dtype), f.moved(new, element, i, inner))
            return [running]

        f.loop(length, step, [literal(by == "Mul", wide, lanes)])

    def scan_block(block: Any, _: Any) -> None:
        in_vectors(f, inner, lambda column, lanes: scan_columns(block, column, lanes))

    f.loop(outer, scan_block)
    return [[Task(f.finish(), [source.ctypes.data, out.ctypes.data])]]
