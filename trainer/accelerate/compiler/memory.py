"""Give every stored value its place in memory."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.compiler.arena import Arena, Pages
from trainer.accelerate.compiler.fusion import NOT_COMPUTED, Step
from trainer.accelerate.graph import Graph, Value
from trainer.accelerate.strides import Shape, dense_strides, window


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

    def __init__(
        self, graph: Graph, values: Sequence[Value], outputs: Mapping[Value, np.ndarray]
    ) -> None:
        self.steps: list[Step] = []
        self.same: dict[Value, Value] = {}  # copies that need no computing, and of what
        self.temporaries = Pages(0)  # which hold nothing from one run to the next
        self._graph, self._values = graph, values
        self._inputs = [value for value in values if value.op == "input"]
        self._outputs = {x: _Block(x.size, x.dtype, memory) for x, memory in outputs.items()}
        self._places: dict[Value, _Place] = {}
        self._stored: dict[Step, list[Value]] = {}

    def place_copies(self) -> None:
        """Put what is copied to an output, a concatenation or a Scatter's target there at once."""
        for value, block in self._outputs.items():
            self._place_copy(value, _Place(block, 0, value.strides))
        last_reader = {
            x.base: value for value in self._values if value.op != "View" for x in value.inputs
        }
        uses = collections.Counter(x for value in self._values for x in value.inputs)
        for value in reversed(self._values):
            if value.op == "Concat":
                self._place_parts(value, uses)
            elif value.op == "Scatter":
                self._place_target(value, last_reader)

    def set_steps(self, steps: Sequence[Step]) -> None:
        """Take the steps to run, and find which of their values must be written to memory."""
        self.steps = [step for step in steps if step.values[0].op != "Concat"]
        read = {x.base for step in self.steps for x in step.operands}
        for step in self.steps:
            self._stored[step] = [
                value
                for value in step.values
                if value in read or value in self._places or step.shape is None
            ]

    def stored(self, step: Step) -> list[Value]:
        return self._stored[step]

    def original(self, value: Value) -> Value:
        """The value itself, or for a copy that needs no computing, what it is a copy of."""
        return self.same.get(value, value)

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
            self.same[copy] = source.base
            self._places[source.base] = place._replace(strides=source.base.strides)

    def _place_parts(self, whole: Value, uses: Mapping[Value, int]) -> None:
        (block, offset, strides), axis = self._place(whole), whole.attributes["axis"]
        for part in whole.inputs:
            own = tuple(stride * (n > 1) for stride, n in zip(strides, part.shape, strict=True))
            self._place_copy(part, _Place(block, offset, own))
            inner = part.inputs[0]
            if inner.op == "Concat" and uses[inner] == 1:  # padding on several axes
                self.same[part] = inner
                self._places[inner] = self._places[part]
            offset += part.shape[axis] * strides[axis]

    def _place_target(self, scatter: Value, last_reader: Mapping[Value, Value]) -> None:
        """A Scatter writes into a copy of an array, or into the array if nothing reads it later."""
        copy, place = scatter.inputs[0], self._place(scatter)
        old = copy.inputs[0]
        if last_reader[old.base] is not copy:
            self._places[copy] = place
        elif (
            old.is_whole and self._sharing_inputs(place.block) == [old.base] and _is_all(old, place)
        ):
            self._places[copy] = place
            self.same[copy] = old.base
        else:
            self._place_copy(copy, place)

    def _sharing_inputs(self, block: _Block) -> list[Value]:
        """The inputs whose memory is also this block's."""
        if block.memory is None:
            return []
        return [x for x in self._inputs if np.may_share_memory(x.attributes["data"], block.memory)]

    def protect_inputs(self) -> None:
        """An output that would overwrite what is still to be read is held back until the end."""
        first_write: dict[_Block, int] = {}
        reads: dict[Value, list[tuple[int, Value]]] = collections.defaultdict(list)
        for number, step in enumerate(self.steps):
            for value in self._stored[step]:
                first_write.setdefault(self._place(value).block, number)
            for x in step.operands:
                reads[x.base].append((number, x))
        for block in self._outputs.values():
            start = first_write[block]
            step = self.steps[start]
            written = [value for value in self._stored[step] if self._place(value).block is block]
            if all(
                number < start or (number == start and self._is_in_place(step, x, written))
                for value in self._sharing_inputs(block)
                for number, x in reads[value]
            ):
                continue
            held = Value(self._graph, "Held", (), {}, (block.size,), block.dtype)
            copy = self._graph.own_copy(held)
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

    def lend_memory(self) -> None:
        """Give each temporary block a range of one array, from its first write to its last read."""
        last_use = {
            self._place(value).block: step
            for step in self.steps
            for value in [*step.operands, *self._stored[step]]
        }
        arena = Arena()
        lent: dict[_Block, range] = {}
        for step in self.steps:
            operands, stored = step.operands, self._stored[step]
            read = dict.fromkeys(self._place(value).block for value in operands)
            ending = [block for block in read if block in lent and last_use[block] is step]
            for value in stored:
                block = self._place(value).block
                if block.memory is not None or block in lent:
                    continue
                if old := self._overwritable(step, value, ending):
                    ending.remove(old)
                    lent[block] = lent[old]
                else:
                    lent[block] = arena.take(block.size * block.dtype.itemsize)
                if last_use[block] is step:  # nothing reads it
                    ending.append(block)
            for block in ending:
                arena.give_back(lent[block])
        self.temporaries = Pages(arena.size)
        memory = self.temporaries.bytes
        for block, taken in lent.items():
            block.memory = memory[taken.start : taken.stop].view(block.dtype)[: block.size]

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


def _is_all(value: Value, place: _Place) -> bool:
    """Whether an input that shares memory with a place's block is that very block."""
    data, block = value.base.attributes["data"], place.block
    same_start = data.ctypes.data == block.memory.ctypes.data
    return same_start and (value.size, value.dtype) == (block.size, block.dtype)
