"""Group a graph's values into steps. Elementwise values of one shape share a loop."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from trainer.accelerate.graph import Value
from trainer.accelerate.strides import Shape, squeezed

NOT_COMPUTED = ("input", "constant", "View")
_OWN_STEP = ("MatMul", "Transposed", "Call", "Concat", "Check", "Gather", "Scatter", "Scan")
_SMALL = 8192  # elements, which the first-level cache holds in whatever order they are walked


@dataclasses.dataclass(eq=False)
class Step:
    values: list[Value]
    position: int = 0
    shape: Shape | None = None  # of its loop, if it is one, without axes of size 1
    axes: Shape = ()  # those of `shape` that its reductions combine

    @classmethod
    def of(cls, value: Value, position: int = 0) -> "Step":
        if value.op in _OWN_STEP:
            return cls([value], position)
        walked = value.inputs[0].shape
        kept = [out for size, out in zip(walked, value.shape, strict=True) if size != 1]
        axes = tuple(axis for axis, size in enumerate(kept) if size == 1)
        return cls([value], position, squeezed(walked), axes)

    @property
    def operands(self) -> list[Value]:
        """What it reads from memory."""
        own = set(self.values)
        found = (x for value in self.values for x in value.inputs if x.base not in own)
        return list(dict.fromkeys(found))

    @property
    def is_awkward(self) -> bool:
        """Whether its reduction forces an order that is bad for the cache, or a single thread."""
        along_rows = self.axes == (len(self.shape or ()) - 1,) != (0,)
        return bool(self.axes) and not along_rows and math.prod(self.shape or ()) > _SMALL

    def gains_from(self, earlier: "Step", sources: "set[Step]") -> bool:
        """Whether it is better run in an earlier loop. `sources` make what it reads."""
        size = math.prod(self.shape or ())
        if self.axes and self.axes == earlier.axes:  # two sums over one array read it once
            shared = {x.base for x in self.operands} & {x.base for x in earlier.operands}
            if any(x.size >= size for x in shared):
                return True
        pays = earlier in sources or size <= _SMALL // 8
        return pays and not (self.is_awkward or earlier.is_awkward)

    def can_follow(self, other: "Step") -> bool:
        """Whether it can run in the same loop as `other`, element by element."""
        if self.shape is None or self.shape != other.shape:
            return False
        made = set(other.values)
        return len({self.axes, other.axes} - {()}) < 2 and all(
            x.is_whole and x.base.op != "Reduce" and squeezed(x.shape) == self.shape
            for value in self.values
            for x in value.inputs
            if x.base in made
        )


def fuse(values: Sequence[Value], same: Mapping[Value, Value]) -> list[Step]:
    """The steps in an order in which they can run. `same` gives copies that need no computing."""
    steps, step_of = _join_consumers(values, same)
    loops: dict[Shape | None, list[Step]] = collections.defaultdict(list)
    kept = []
    for step in steps:
        sources = {
            step_of[base] for x in step.operands if (base := same.get(x.base, x.base)) in step_of
        }
        ready = max((source.position for source in sources), default=-1)
        for earlier in (other for other in loops[step.shape] if other.position >= ready):
            if step.gains_from(earlier, sources) and step.can_follow(earlier):
                earlier.values += step.values
                earlier.axes = earlier.axes or step.axes
                step_of.update(dict.fromkeys(step.values, earlier))
                break
        else:
            kept.append(step)
            loops[step.shape] += [step] * (step.shape is not None)
    return kept


def _join_consumers(
    values: Sequence[Value], same: Mapping[Value, Value]
) -> tuple[list[Step], dict[Value, Step]]:
    """From the end, each value joins the first step that needs it, so that it is seldom stored."""
    readers: dict[Value, set[Step]] = collections.defaultdict(set)
    steps, step_of = [], {}
    # Where a Scatter writes into the memory of a value, which must have been read by then.
    overwritten = {
        same[value.inputs[0]]: position
        for position, value in enumerate(values)
        if value.op == "Scatter" and value.inputs[0] in same
    }
    torch_calls: dict[object, Step] = {}
    for position, value in reversed(list(enumerate(values))):
        if value.op in NOT_COMPUTED or value in same:
            continue
        step = Step.of(value, position)
        first = min(readers[value], key=lambda reader: reader.position, default=None)
        if (
            first
            and not step.axes
            and first.can_follow(step)
            and not (first.is_awkward and len(readers[value]) > 1)
            and all(first.position < overwritten.get(x.base, math.inf) for x in value.inputs)
        ):
            first.values.insert(0, value)
            step = first
        elif value.op == "Call" and value.attributes["call"] in torch_calls:
            step = torch_calls[value.attributes["call"]]  # one call makes all of its results
            step.values.insert(0, value)
        else:
            steps.append(step)
        if value.op == "Call":
            torch_calls[value.attributes["call"]] = step
        step_of[value] = step
        for x in value.inputs:
            readers[same.get(x.base, x.base)].add(step)
    return steps[::-1], step_of
