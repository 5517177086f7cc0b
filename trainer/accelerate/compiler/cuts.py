"""Find which values of a graph can be computed in chunks of a batch's rows.

To cut a value is to divide one of its axes into equal parts. Any value can be cut, and any cut
value can be joined again, so what is found here decides the speed and never the meaning.
"""

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trainer.accelerate.compiler.fusion import NOT_COMPUTED
from trainer.accelerate.graph import Value
from trainer.accelerate.strides import Shape

_NEVER_CUT = ("Call", "Check", "Gather", "Scatter", "Scan")
_FEW_CHUNKS = 4
_LARGEST_WEIGHTS = 150_000  # elements of a matrix that each chunk may read, or sum a term of


class Cut(NamedTuple):
    """How one chunk of an operation is computed."""

    axis: int | None  # of the result. None: each chunk gives a term of a sum or an extreme.
    operand_axes: tuple[int | None, ...]  # None for an operand that every chunk reads whole


class Window(NamedTuple):
    """A view of a cut value, as a view of one chunk of that value."""

    axis: int  # the view's own, which is cut
    shape: Shape
    strides: Shape
    offset: int


def operands(value: Value) -> tuple[Value, ...]:
    """What a value is computed from, looking past the copies that only have a place to fill."""
    if value.op == "Concat":
        return tuple(part.inputs[0] for part in value.inputs)
    if value.op == "Scatter":
        return value.inputs[0].inputs[0], *value.inputs[1:]
    return value.inputs


def computed(values: Sequence[Value], outputs: Collection[Value]) -> list[Value]:
    """The values that are operations, without those copies and without the outputs' own."""
    copies = set(outputs)
    for value in values:
        if value.op in ("Concat", "Scatter"):
            copies.update(value.inputs if value.op == "Concat" else value.inputs[:1])
    return [value for value in values if value.op not in NOT_COMPUTED and value not in copies]


def divided(shape: Shape, axis: int | None, chunks: int) -> Shape:
    """The shape of one chunk."""
    return tuple(size // chunks if number == axis else size for number, size in enumerate(shape))


def _has_large_weights(value: Value, cut: Cut) -> bool:
    """Whether it is a product with a matrix that would leave the cache between two chunks."""
    if value.op != "MatMul":
        return False
    pairs = zip((value, *value.inputs), (cut.axis, *cut.operand_axes), strict=True)
    return any(x.size > _LARGEST_WEIGHTS for x, axis in pairs if axis is None)


class Cuts:
    """The cuts that follow from cutting `batch`, the inputs that hold one entry for each row.

    With `everything`, all that can be cut is. Otherwise that begins at the first matrix product,
    so that statistics of the inputs, such as the mean advantage, need no meeting of the chunks.
    """

    def __init__(
        self, operations: Sequence[Value], batch: Collection[Value], chunks: int, everything: bool
    ) -> None:
        self.chunks = chunks
        self.batch = batch
        self.of: dict[Value, Cut] = dict.fromkeys(batch, Cut(0, ()))
        for value in operations:
            cut = None if value.op in _NEVER_CUT else self._cut_for(value)
            if cut and (everything or not _has_large_weights(value, cut)):
                self.of[value] = cut
        # Transposed weights, which a few threads each make sooner than they fetch them from one.
        self.repeated: set[Value] = set()
        if not everything:
            self._leave_light_values_whole(operations)
        if not everything and chunks <= _FEW_CHUNKS:
            for value in operations:
                if value.op == "Transposed" and value not in self.of:
                    source = value.inputs[0].base
                    if source not in self.of and source not in self.repeated:
                        self.repeated.add(value)

    def window(self, view: Value) -> Window | None:
        """How a view looks into one chunk of its base. None if it does not keep to chunks."""
        base, cut = view.base, self.of.get(view.base)
        if cut is None or cut.axis is None:
            return None
        period = math.prod(base.shape[cut.axis :])
        if view is base:
            shape = divided(view.shape, cut.axis, self.chunks)
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            return Window(cut.axis, shape, strides, 0)
        axes = list(zip(view.shape, view.strides, strict=True))
        along = [n for n, (size, step) in enumerate(axes) if size * step == period]
        if len(along) != 1 or view.shape[along[0]] % self.chunks:
            return None
        [axis] = along
        outer, inner = divmod(view.offset, period)
        reach = [
            (size - 1) * step for size, step in axes[:axis] + axes[axis + 1 :] if step % period
        ]
        lowest = inner + sum(distance for distance in reach if distance < 0)
        highest = inner + sum(distance for distance in reach if distance > 0)
        if lowest < 0 or highest >= view.strides[axis]:
            return None
        strides = tuple(step if step % period else step // self.chunks for step in view.strides)
        offset = outer * period // self.chunks + inner
        return Window(axis, divided(view.shape, axis, self.chunks), strides, offset)

    def axis(self, view: Value) -> int | None:
        """The axis on which a view is cut, if it is."""
        window = self.window(view)
        return window.axis if window else None

    def lines_up(self, operand: Value, wanted_axis: int | None) -> bool:
        """Whether a chunk finds all that it needs of an operand in the operand's same chunk."""
        return wanted_axis is not None and self.axis(operand) == wanted_axis

    def keep_rows_apart(self, operations: Sequence[Value], results: Collection[Value]) -> bool:
        """Whether each chunk of the results depends on that chunk of the batch, and no other."""
        for value in operations:
            cut = self.of.get(value)
            if cut and cut.axis is None:
                return False
            wanted = cut.operand_axes if cut else [None] * len(operands(value))
            for operand, axis in zip(operands(value), wanted, strict=True):
                if operand.base in self.of and not self.lines_up(operand, axis):
                    return False
        return all(map(self.is_cut_outermost, results))

    def is_cut_outermost(self, view: Value) -> bool:
        """Whether the chunks of a view's dense copy lie one after another."""
        axis = self.axis(view)
        return axis is not None and math.prod(view.shape[:axis]) == 1

    def _cut_for(self, value: Value) -> Cut | None:
        given = [self.axis(operand) for operand in operands(value)]
        axis = next((axis for axis in given if axis is not None), None)
        if axis is None:
            return None
        if value.op == "MatMul":
            return self._product_cut(value, *given)
        if value.op == "Concat" and axis == value.attributes["axis"]:
            return None
        is_reduced = value.op == "Reduce" and value.shape[axis] == 1
        return Cut(None if is_reduced else axis, (axis,) * len(given))

    def _product_cut(self, product: Value, of_a: int | None, of_b: int | None) -> Cut | None:
        """The rows of `a` may run over several axes, and so may its columns. The first counts."""
        a, stacked = product.inputs[0], len(product.shape) - 2
        rows = product.shape[stacked]
        moving = [axis for axis in range(stacked, len(a.shape)) if a.shape[axis] > 1]
        row = moving[0] if rows > 1 else None
        column = next((axis for axis in moving if math.prod(a.shape[stacked:axis]) == rows), None)
        for axis in (of_a, of_b):
            if axis is not None and axis < stacked:
                return Cut(axis, (axis, axis))
        if row is not None and of_a == row:
            return Cut(stacked, (row, None))
        if of_b == stacked + 1:
            return Cut(of_b, (None, of_b))
        is_summed = of_a == column or (of_a is None and of_b == stacked)
        if is_summed and column is not None and a.shape[column] % self.chunks == 0:
            return Cut(None, (column, stacked))
        return None

    def _leave_light_values_whole(self, operations: Sequence[Value]) -> None:
        """Keep the cuts of products, of what follows them, and of what only those read."""
        heavy: set[Value] = set()
        for value in filter(self.of.__contains__, operations):
            follows = (x.base in heavy and self.axis(x) is not None for x in operands(value))
            if value.op == "MatMul" or any(follows):
                heavy.add(value)
        is_read_whole: dict[Value, bool] = collections.defaultdict(bool)
        for value in reversed(operations):
            cut = self.of.get(value)
            if cut and value not in heavy and (cut.axis is None or is_read_whole[value]):
                del self.of[value]
                cut = None
            for number, operand in enumerate(operands(value)):
                if not (cut and self.lines_up(operand, cut.operand_axes[number])):
                    is_read_whole[operand.base] = True
