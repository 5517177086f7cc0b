"""Give every stored value its place in memory."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.compiler.fusion import NOT_COMPUTED, Step, fuse
from trainer.accelerate.graph import Graph, Value
from trainer.accelerate.strides import Shape, dense_strides, window

_ALIGNMENT = 64


@dataclasses.dataclass(eq=False)
class _Block:
    size: int
    dtype: np.dtype
    memory: Any = None  # given for inputs and outputs, and otherwise lent while it is in use


class _Place(NamedTuple):
    block: _Block
    offset: int
    strides: Shape


class Plan:
    """The steps that compute `outputs` into their arrays, and the memory that they use.

    A value is computed straight into the output or the concatenation that it is copied to, and
    memory is used again as soon as it is free, while it is still in the cache.
    """

    def __init__(self, graph: Graph, outputs: Mapping[Value, np.ndarray]) -> None:
        self._places: dict[Value, _Place] = {}
        self._same: dict[Value, Value] = {}
        values = graph.needed(list(outputs))
        blocks = [_Block(value.size, value.dtype, memory) for value, memory in outputs.items()]
        for value, block in zip(outputs, blocks, strict=True):
            self._place_copy(value, _Place(block, 0, value.strides))
        for value in reversed(values):
            if value.op == "Concat":
                self._place_parts(value)
        self.steps = [step for step in fuse(values, self._same) if step.values[0].op != "Concat"]
        read = {x.base for step in self.steps for x in step.operands}
        self._stored = {
            step: [value for value in step.values if value in read or value in self._places]
            for step in self.steps
        }
        self._protect_inputs(graph, blocks, [value for value in values if value.op == "input"])
        self._lend_memory()

    def stored(self, step: Step) -> list[Value]:
        return self._stored[step]

    def original(self, value: Value) -> Value:
        """The value itself, or for a copy that needs no computing, what it is a copy of."""
        return self._same.get(value, value)

    def array(self, value: Value) -> np.ndarray:
        block, offset, strides = self._place(value)
        return window(block.memory, offset, value.shape, strides)

    def _place(self, value: Value) -> _Place:
        if value.op == "View":  # of a dense place: only copies, which have no views, get others
            block, offset, _ = self._place(value.base)
            return _Place(block, offset + value.offset, value.strides)
        if value not in self._places:
            block = _Block(value.size, value.dtype, value.attributes.get("data"))
            self._places[value] = _Place(block, 0, value.strides)
        return self._places[value]

    def _place_copy(self, copy: Value, place: _Place) -> None:
        source, self._places[copy] = copy.inputs[0], place
        is_free = source.base.op not in NOT_COMPUTED and source.base not in self._places
        if is_free and source.is_whole and place.strides == dense_strides(copy.shape):
            self._same[copy] = source.base
            self._places[source.base] = place._replace(strides=source.base.strides)

    def _place_parts(self, whole: Value) -> None:
        (block, offset, strides), axis = self._place(whole), whole.attributes["axis"]
        for part in whole.inputs:
            own = tuple(stride * (n > 1) for stride, n in zip(strides, part.shape, strict=True))
            self._place_copy(part, _Place(block, offset, own))
            offset += part.shape[axis] * strides[axis]

    def _protect_inputs(self, graph: Graph, outputs: list[_Block], inputs: Sequence[Value]) -> None:
        """An output that would overwrite what is still to be read is held back until the end."""
        first_write: dict[_Block, int] = {}
        reads: dict[Value, list[tuple[int, Value]]] = collections.defaultdict(list)
        for number, step in enumerate(self.steps):
            for value in self._stored[step]:
                first_write.setdefault(self._place(value).block, number)
            for x in step.operands:
                reads[x.base].append((number, x))
        for block in outputs:
            start = first_write[block]
            step = self.steps[start]
            written = [value for value in self._stored[step] if self._place(value).block is block]
            if all(
                number < start or (number == start and self._is_in_place(step, x, written))
                for value in inputs
                if np.may_share_memory(value.attributes["data"], block.memory)
                for number, x in reads[value]
            ):
                continue
            held = Value(graph, "Held", (), {}, (block.size,), block.dtype)
            copy = graph.own_copy(held)
            self._places[held] = _Place(block, 0, held.strides)
            self._places[copy] = _Place(dataclasses.replace(block), 0, held.strides)
            block.memory = None
            self.steps.append(last := Step.of(copy))
            self._stored[last] = [copy]

    def _is_in_place(self, step: Step, read: Value, written: list[Value]) -> bool:
        """Whether a loop writes each element where it has just read it, and nowhere else."""
        arrays = [self.array(value) for value in (read, *written)]
        return (
            step.shape is not None
            and all(value.op != "Reduce" for value in written)
            and len({(x.ctypes.data, x.dtype, x.squeeze().strides) for x in arrays}) == 1
        )

    def _lend_memory(self) -> None:
        last_use = {
            self._place(value).block: step
            for step in self.steps
            for value in [*step.operands, *self._stored[step]]
        }
        free: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        lent: dict[_Block, np.ndarray] = {}
        for step in self.steps:
            operands, stored = step.operands, self._stored[step]
            used = dict.fromkeys(self._place(value).block for value in [*operands, *stored])
            ending = [block for block in used if block in lent and last_use[block] is step]
            for value in stored:
                if (block := self._place(value).block).memory is None:
                    size = block.size * block.dtype.itemsize
                    if old := self._overwritable(step, value, ending):
                        ending.remove(old)
                        lent[block] = lent.pop(old)
                    else:
                        lent[block] = free[size].pop() if free[size] else _allocate(size)
                    block.memory = lent[block].view(block.dtype)
            for block in ending:
                free[len(lent[block])].append(lent.pop(block))

    def _overwritable(self, step: Step, value: Value, ending: list[_Block]) -> _Block | None:
        """A block that the loop reads for the last time, in the order in which it writes."""
        if (
            step.shape is None
            or value.op == "Reduce"
            or self._place(value).block.size != value.size
        ):
            return None
        for block in ending:
            reads = [x for x in step.operands if self._place(x).block is block]
            fits = (block.size, block.dtype) == (value.size, value.dtype)
            is_written = any(self._place(x).block is block for x in self._stored[step])
            if fits and not is_written and all(x.is_dense for x in reads):
                return block
        return None


def _allocate(size: int) -> np.ndarray:
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]
