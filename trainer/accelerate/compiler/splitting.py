"""Decide whether a graph runs in chunks of rows, and in how many.

Only the graph decides, and never the machine's threads, so their number changes no result.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer.accelerate.compiler.branches import branch_numbers
from trainer.accelerate.compiler.cuts import Cuts, computed
from trainer.accelerate.compiler.matrices import product_cycles
from trainer.accelerate.compiler.stages import Moving, Splitter, Stage, stage_numbers
from trainer.accelerate.graph import Graph, Value

_WORTH_SPLITTING = 40_000  # processor cycles of a graph's matrix products
_LEAST_SHARE_IN_CHUNKS = 0.7  # of those cycles
_MOST_STAGES = 9
# A chunk has the most rows whose values stay in the cache, unless that leaves threads without one.
_MOST_ROWS, _LEAST_ROWS_OF_MANY, _MANY_CHUNKS = 256, 128, 8
_IMAGES, _IMAGE_CYCLES = 8, 200_000  # the rows of a chunk, if one row costs so much
_MOST_CYCLES_OF_FEW = 3_000_000  # Above it, all threads sharing each step beat a few chunks.
_MOST_TERMS_A_CYCLE = 0.5  # Each chunk has gradients of its own, which have to be summed.
_MOST_WAITING_A_CYCLE = 0.1  # elements of outputs that wait for a later stage, and so are copied
# Rows that stand alone are cut finer, since they go to different threads and processes for long.
_MOST_LONE_ROWS, _LEAST_LONE_ROWS, _LONE_CYCLES = 64, 4, 200_000


class Rows(NamedTuple):
    """The batch of a function: the memory that holds something for each of `size` rows."""

    size: int
    arrays: Sequence[np.ndarray]
    stand_alone: bool = False  # The caller would like to run some rows without the others.


def split(graph: Graph, outputs: Mapping[Value, np.ndarray], rows: Rows | None) -> list[Stage]:
    """The stages that compute `outputs`. Where chunks do not pay, that is the graph as it is."""
    values = graph.needed(list(outputs))
    operations = computed(values, outputs)
    unsplit = [Stage(graph, dict(outputs))]
    if rows is None or any(value.op == "Call" for value in operations):
        return unsplit
    starts = {array.ctypes.data for array in rows.arrays}
    inputs = [value for value in values if value.op == "input"]
    batch = [x for x in inputs if x.attributes["data"].ctypes.data in starts]
    if any(value.size % rows.size for value in batch):
        return unsplit
    if rows.stand_alone:
        return _for_lone_rows(graph, operations, outputs, batch, rows) or unsplit
    return _for_speed(operations, outputs, batch, rows) or unsplit


def _for_speed(
    operations: Sequence[Value],
    outputs: Mapping[Value, np.ndarray],
    batch: Sequence[Value],
    rows: Rows,
) -> list[Stage] | None:
    """Stages whose chunks fit the cache, and which threads can share."""
    cycles = _cycles(operations)
    size = np.clip(rows.size // _MANY_CHUNKS, _LEAST_ROWS_OF_MANY, _MOST_ROWS)
    chunks = _chunks(rows.size, _IMAGES if cycles > _IMAGE_CYCLES * rows.size else size)
    most = _MOST_CYCLES_OF_FEW if chunks < _MANY_CHUNKS else math.inf
    if chunks == 1 or not _WORTH_SPLITTING <= cycles <= most:
        return None
    if chunks == 2 and (branches := branch_numbers(operations, outputs)):
        return Splitter(operations, outputs, Cuts([], [], 1, everything=True), branches).stages
    cuts = Cuts(operations, batch, chunks, everything=False)
    terms = sum(value.size for value, cut in cuts.of.items() if cut.axis is None)
    if terms * chunks > _MOST_TERMS_A_CYCLE * cycles:
        return None
    if _cycles(list(cuts.of)) < _LEAST_SHARE_IN_CHUNKS * cycles:
        return None
    numbers = stage_numbers(operations, outputs, cuts)
    waiting = [x for x in outputs if numbers[x] > numbers.get(x.inputs[0].base, math.inf) + 1]
    is_costly = sum(output.size for output in waiting) > _MOST_WAITING_A_CYCLE * cycles
    if is_costly or max(numbers.values()) >= _MOST_STAGES:
        return None
    return Splitter(operations, outputs, cuts, numbers).stages


def _for_lone_rows(
    graph: Graph,
    operations: Sequence[Value],
    outputs: Mapping[Value, np.ndarray],
    batch: Sequence[Value],
    rows: Rows,
) -> list[Stage] | None:
    """What all rows share, and then one stage in which no row depends on another."""
    starts = {array.ctypes.data for array in rows.arrays}
    if any(memory.ctypes.data not in starts for memory in outputs.values()):
        return None
    if rows.size == 1:
        if any(value.op == "Check" for value in operations):
            return None
        return [Stage(graph, dict(outputs), 1, [Moving(x, x, x.nbytes) for x in rows.arrays])]
    results = [output.inputs[0] for output in outputs]
    size = _LONE_CYCLES * rows.size / max(_cycles(operations), 1)
    chunks = _chunks(rows.size, np.clip(size, _LEAST_LONE_ROWS, _MOST_LONE_ROWS))
    for count in (rows.size, chunks):
        cuts = Cuts(operations, batch, count, everything=True)
        if not cuts.keep_rows_apart(operations, results):
            return None
    numbers = stage_numbers(operations, outputs, cuts)
    if max(numbers.values()) > 1:
        return None
    return Splitter(operations, outputs, cuts, numbers).stages


def _chunks(rows: int, size: float) -> int:
    """The number of equal chunks, at least two, whose size is nearest. An even one is preferred."""
    wanted = max(rows / size, 2)
    small = [n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0]
    counts = sorted({*small, *(rows // n for n in small)} - {1})
    return min(counts, key=lambda n: abs(math.log(n / wanted)) + n % 2 / n, default=1)


def _cycles(values: Sequence[Value]) -> float:
    return sum(product_cycles(value) for value in values if value.op == "MatMul")
