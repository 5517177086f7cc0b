"""Split a graph into stages, which take turns between whole values and chunks of rows.

A PPO update has three: the statistics of the batch; the forward and backward pass, for each chunk;
and the sum of the chunks' gradients, with the optimiser's step.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.compiler.arena import aligned_bytes
from trainer.accelerate.compiler.branches import AFTER, FIRST, SECOND
from trainer.accelerate.compiler.cuts import Cuts, divided, operands
from trainer.accelerate.graph import Graph, Value


class Moving(NamedTuple):
    """Memory that each chunk finds further on. The stage's graph is written for `stand_in`."""

    stand_in: np.ndarray
    memory: np.ndarray
    step: int  # bytes from one chunk to the next


@dataclasses.dataclass
class Stage:
    """A graph that is run once, or else once for each chunk, in any order."""

    graph: Graph = dataclasses.field(default_factory=Graph)
    outputs: dict[Value, np.ndarray] = dataclasses.field(default_factory=dict)
    chunks: int | None = None
    moving: list[Moving] = dataclasses.field(default_factory=list)
    is_branch: bool = False  # It may run beside a neighbour that is one too.


def stage_numbers(
    operations: Sequence[Value], outputs: Mapping[Value, np.ndarray], cuts: Cuts
) -> dict[Value, int]:
    """The stage of each operation and output. Odd stages are those that run in chunks."""

    def distance(reader: Value, place: int) -> int:
        """The stages from where an operand is computed to where it can be read."""
        operand, cut = operands(reader)[place], cuts.of.get(reader)
        if (operand.base in cuts.of) != bool(cut):
            return 1
        return 2 if cut and not cuts.lines_up(operand, cut.operand_axes[place]) else 0

    numbers: dict[Value, int] = {}
    for value in operations:
        earliest = [int(value in cuts.of)]
        for place, operand in enumerate(operands(value)):
            if operand.base in numbers:
                earliest.append(numbers[operand.base] + distance(value, place))
        numbers[value] = max(earliest)

    # An operation waits until it is needed, so that it can share a loop with its reader.
    latest = {x.inputs[0].base: numbers.get(x.inputs[0].base, 0) for x in outputs}
    for value in reversed(operations):
        numbers[value] = latest.get(value, numbers[value])
        for place, operand in enumerate(operands(value)):
            needed = numbers[value] - distance(value, place)
            latest[operand.base] = min(latest.get(operand.base, needed), needed)

    for output in outputs:
        source = output.inputs[0]
        number = numbers.get(source.base, int(source.base in cuts.of))
        numbers[output] = number if cuts.is_cut_outermost(source) else number + number % 2
    while _hold_back_outputs(numbers, outputs, cuts):
        pass
    return numbers


def _hold_back_outputs(
    numbers: dict[Value, int], outputs: Mapping[Value, np.ndarray], cuts: Cuts
) -> bool:
    """Write each output no sooner than its old contents are read. Returns whether any moved."""
    free_from: dict[Value, int] = {}  # by input, the first stage that may overwrite it
    for value, number in numbers.items():
        for place, operand in enumerate(operands(value)):
            # A chunk may overwrite its own rows, but nothing that another chunk reads.
            is_shared = bool(number % 2) and not (
                value in outputs or cuts.lines_up(operand, cuts.of[value].operand_axes[place])
            )
            read = operand.base
            if is_shared and read in cuts.repeated:
                read = read.inputs[0].base
            if read.op == "input":
                free_from[read] = max(free_from.get(read, 0), number + is_shared)
    has_moved = False
    for output, memory in outputs.items():
        for read, free in free_from.items():
            data = read.attributes["data"]
            is_same = (data.ctypes.data, data.nbytes) == (memory.ctypes.data, memory.nbytes)
            is_early = numbers[output] < free or (numbers[output] == free and not is_same)
            if is_early and np.may_share_memory(data, memory):
                has_moved |= numbers[output] != free + free % 2
                numbers[output] = free + free % 2
    return has_moved


class Splitter:
    """Writes a graph's operations anew, each into the graph of its stage.

    `numbers` are those of `stage_numbers`, or if nothing is cut, of `branch_numbers`.
    """

    def __init__(
        self,
        operations: Sequence[Value],
        outputs: Mapping[Value, np.ndarray],
        cuts: Cuts,
        numbers: Mapping[Value, int],
    ) -> None:
        self._cuts, self._numbers, self._chunks = cuts, numbers, cuts.chunks
        count = max(numbers.values()) + 1
        self._stages = [Stage(chunks=cuts.chunks if n % 2 else None) for n in range(count)]
        if not cuts.of:
            self._stages = [Stage(is_branch=number in (FIRST, SECOND)) for number in range(count)]
        self._made: dict[tuple[Value, int], Value] = {}  # by the original, and a stage
        self._in_chunks: dict[Value, np.ndarray] = {}  # as [chunk, ...]
        self._whole: dict[Value, np.ndarray] = {}
        for output, memory in outputs.items():  # Later stages can read a value from its output.
            source = output.inputs[0]
            if source.is_whole and numbers.get(source.base) == numbers[output]:
                stored = self._in_chunks if source.base in cuts.of else self._whole
                stored[source.base] = memory.reshape(-1)
        for value in operations:
            if not self._is_assembled_in_place(value):
                self._made[value, numbers[value]] = self._rewritten(value, numbers[value])
        for output, memory in outputs.items():
            source, number = output.inputs[0], numbers[output]
            self._store(self._operand(source, cuts.axis(source), number), memory, number)

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in self._stages if stage.graph.needed(list(stage.outputs))]

    def _is_assembled_in_place(self, value: Value) -> bool:
        """Have branches write their parts of a vector, such as the gradient, straight into it."""
        if value.op != "Concat" or value.attributes["axis"] or self._numbers[value] != AFTER:
            return False
        numbers = [self._numbers.get(part.base, AFTER) for part in operands(value)]
        if self._cuts.of or AFTER in numbers or value in self._whole:
            return False
        memory = self._whole[value] = _new_array(value.size, value.dtype)
        for part, number in zip(operands(value), numbers, strict=True):
            self._store(self._operand(part, None, number), memory[: part.size], number)
            memory = memory[part.size :]
        return True

    def _rewritten(self, value: Value, number: int) -> Value:
        graph, cut = self._stages[number].graph, self._cuts.of.get(value)
        axes = cut.operand_axes if cut else [None] * len(operands(value))
        given = [self._operand(*pair, number) for pair in zip(operands(value), axes, strict=True)]
        if value.op == "Concat":
            return graph.concat(given, value.attributes["axis"])
        if value.op == "Reduce":
            reduced = [axis for axis, size in enumerate(value.shape) if size == 1]
            return given[0].reduce(value.attributes["by"], reduced).dense()
        if value.op == "Scatter":
            given[0] = graph.own_copy(given[0])
        shape = divided(value.shape, cut.axis if cut else None, self._chunks)
        made = graph.node(value.op, *given, shape=shape, dtype=value.dtype, **value.attributes)
        if value.op == "Check":
            graph.keep(made)
        return made

    def _operand(self, view: Value, axis: int | None, number: int) -> Value:
        """A view as a stage sees it: whole, or in a stage of chunks, cut on `axis`."""
        base, stage = view.base, self._stages[number]
        if not stage.chunks:
            return self._as_whole(base, number).view(view.shape, view.strides, view.offset)
        window = self._cuts.window(view)
        if window and window.axis == axis:
            return self._as_chunk(base, number).view(window.shape, window.strides, window.offset)
        shape = divided(view.shape, axis, self._chunks)
        step = 0 if axis is None else shape[axis] * view.strides[axis] * view.dtype.itemsize
        if step:
            whole = stage.graph.input(_stand_in(stage, self._memory_of(base), step, base.size))
        elif base.op == "constant":
            whole = stage.graph.constant(base.attributes["data"])
        elif base in self._cuts.repeated:
            source = self._operand(base.inputs[0], None, number)
            whole = stage.graph.node(base.op, source, shape=base.shape)
        else:
            whole = stage.graph.input(self._memory_of(base))
        return whole.view(shape, view.strides, view.offset)

    def _as_whole(self, base: Value, number: int) -> Value:
        """A value, in a stage that is not in chunks."""
        graph = self._stages[number].graph
        if (base, number) not in self._made:
            if base.op == "constant":
                made = graph.constant(base.attributes["data"])
            elif base.op == "input" or base not in self._cuts.of:
                made = graph.input(self._memory_of(base))
            else:
                made = self._joined(base, graph.input(self._chunks_of(base)))
            self._made[base, number] = made
        return self._made[base, number]

    def _joined(self, base: Value, chunks: Value) -> Value:
        axis = self._cuts.of[base].axis
        if axis is None:
            by = base.attributes.get("by", "Add")
            return chunks.reshape([self._chunks, base.size]).reduce(by, [0])
        outer, inner = math.prod(base.shape[:axis]), math.prod(base.shape[axis:]) // self._chunks
        return chunks.reshape([self._chunks, outer, inner]).permute([1, 0, 2]).dense()

    def _as_chunk(self, base: Value, number: int) -> Value:
        """One chunk of a cut value."""
        if (base, number) not in self._made:
            stage, size = self._stages[number], base.size // self._chunks
            memory = base.attributes["data"] if base.op == "input" else self._chunks_of(base)
            stand_in = _stand_in(stage, memory, size * memory.itemsize, size)
            self._made[base, number] = stage.graph.input(stand_in)
        return self._made[base, number]

    def _chunks_of(self, base: Value) -> np.ndarray:
        """The memory in which its stage leaves every chunk of a cut value."""
        if base not in self._in_chunks:
            number = self._numbers[base]
            made = self._made[base, number]
            self._in_chunks[base] = _new_array(self._chunks * made.size, base.dtype)
            self._store(made, self._in_chunks[base], number)
        return self._in_chunks[base]

    def _memory_of(self, base: Value) -> np.ndarray:
        """The memory in which a later stage finds all of a value."""
        if base.op in ("input", "constant"):
            return base.attributes["data"].reshape(-1)
        if base not in self._whole:
            number = self._numbers[base] + (base in self._cuts.of)
            self._whole[base] = _new_array(base.size, base.dtype)
            self._store(self._as_whole(base, number), self._whole[base], number)
        return self._whole[base]

    def _store(self, made: Value, memory: np.ndarray, number: int) -> None:
        stage = self._stages[number]
        if stage.chunks:
            memory = _stand_in(stage, memory, memory.nbytes // stage.chunks, made.size)
        stage.outputs[stage.graph.own_copy(made)] = memory


def _stand_in(stage: Stage, memory: np.ndarray, step: int, size: int) -> np.ndarray:
    """An array of `size` elements that is never touched, and stands for a chunk's memory."""
    wanted: Any = memory.ctypes.data, step, size, memory.dtype
    for known in stage.moving:
        if (
            known.memory.ctypes.data,
            known.step,
            known.stand_in.size,
            known.memory.dtype,
        ) == wanted:
            return known.stand_in
    stage.moving.append(Moving(np.empty(size, memory.dtype), memory, step))
    return stage.moving[-1].stand_in


def _new_array(size: int, dtype: np.dtype) -> np.ndarray:
    return aligned_bytes(size * dtype.itemsize).view(dtype)
