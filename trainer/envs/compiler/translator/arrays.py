"""NumPy arrays: making them, views, indexing and elementwise operations.

An array is a pointer into a block, with sizes and strides, so views share memory as in NumPy.
"""

import contextlib
import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer.envs.compiler import numpy_code
from trainer.envs.compiler.code import Bit, Int
from trainer.envs.compiler.library import elementwise, indexing, making
from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.registry import primitive
from trainer.envs.compiler.translator import calls, numbers, sequences
from trainer.envs.compiler.translator.context import Context
from trainer.envs.compiler.types import (
    CONTENT,
    NONE,
    Array,
    Known,
    Site,
    Value,
    class_of,
    group,
    is_constant,
    known,
    python_value,
)

MAYBE_A_COPY = ("maybe a copy",)  # the site of a reshaped array that NumPy might make a view of


@dataclasses.dataclass(frozen=True)
class View:
    """An array in the form that is easiest to compute with. Strides are in bytes."""

    dtype: np.dtype
    shape: Sequence[Int]
    strides: Sequence[Int]
    block: str
    data: str
    sites: frozenset[Site] = frozenset()

    @property
    def value(self) -> Value:
        shape, strides = (
            tuple(n if isinstance(n, int) else None for n in sizes)
            for sizes in (self.shape, self.strides)
        )
        unknown = (n for n in (*self.shape, *self.strides) if isinstance(n, str))
        return Value(
            Array(self.dtype, shape, strides, self.sites), (self.block, self.data, *unknown)
        )

    def rearranged(self, shape: Sequence[Int], strides: Sequence[Int], data: str = "") -> "View":
        return dataclasses.replace(self, shape=shape, strides=strides, data=data or self.data)


def is_array(value: Value) -> bool:
    return issubclass(class_of(value), np.ndarray)


def is_array_like(value: Value) -> bool:
    return issubclass(class_of(value), np.ndarray | list | tuple | deque | range)


def view_of(ctx: Context, value: Value) -> View:
    """A value as an array, converted as by `np.asarray` if it is not one."""
    value = ctx.materialize(value)
    type_ = value.type
    if not isinstance(type_, Array):
        raise Obstacle(f"a {class_of(value).__name__} stands where an array must", "Use np.array.")
    given = iter(value.words[2:])
    sizes = [next(given) if n is None else n for n in type_.shape + type_.strides]
    ndim = len(type_.shape)
    block, data = value.words[:2]
    return View(type_.dtype, sizes[:ndim], sizes[ndim:], block, data, type_.sites)


def constant(value: Value, what: str) -> Any:
    """The Python value of an argument that must be known while compiling."""
    if not is_constant(value.type):
        raise Obstacle(f"{what} is known only while running", "Make it a constant.")
    return python_value(value.type)


def dense_strides(ctx: Context, shape: Sequence[Int], dtype: np.dtype) -> list[Int]:
    return [ctx.code.product([dtype.itemsize, *shape[axis + 1 :]]) for axis in range(len(shape))]


def allocate(ctx: Context, shape: Sequence[Int], dtype: np.dtype) -> View:
    block = ctx.allocate(ctx.code.product([dtype.itemsize, *shape]))
    strides = dense_strides(ctx, shape, dtype)
    return View(dtype, shape, strides, block, ctx.code.at(block, CONTENT))


def _indices(ctx: Context, value: Value) -> list[Int]:
    """A number, or a sequence of them, as in a shape."""
    items = sequences.unpack(ctx, value) if is_array_like(value) else [value]
    return [sequences.index_of(ctx, item) for item in items]


def tuple_of(sizes: Sequence[Int]) -> Value:
    return group(tuple, map(numbers.integer, sizes))


@primitive()
def empty(ctx: Context, shape: Value, dtype: Value) -> Value:
    """An array whose elements are yet to be written."""
    sizes = _indices(ctx, shape)
    for size in sizes:
        if not isinstance(size, int) or size < 0:
            message = "negative dimensions are not allowed"
            ctx.require(ctx.code.compare("sge", size, 0), ValueError, message)
            ctx.require(ctx.code.compare("slt", size, 2**20 * 64), None, "an array is too large")
    return allocate(ctx, sizes, numbers.dtype_of(constant(dtype, "a dtype"))).value


@contextlib.contextmanager
def _elements(ctx: Context, shape: Sequence[Int], views: Sequence[View]) -> Iterator[list[str]]:
    """A loop over arrays of this shape, which gives a pointer to the element of each."""
    code = ctx.code
    if len(shape) > 1 and all(is_dense(ctx, view) is True for view in views):
        shape = [code.product(shape)]
        views = [view.rearranged(shape, [view.dtype.itemsize]) for view in views]
    pointers = [view.data for view in views]
    with contextlib.ExitStack() as loops:
        for axis, size in enumerate(shape):
            index = loops.enter_context(code.counting(size))
            steps = [code.multiply(index, view.strides[axis]) for view in views]
            pointers = list(map(code.at, pointers, steps))
        yield pointers


def is_dense(ctx: Context, view: View) -> Bit:
    """Whether the elements lie in order, with nothing between them."""
    code, result = ctx.code, True
    wanted = dense_strides(ctx, view.shape, view.dtype)
    for size, stride, dense in zip(view.shape, view.strides, wanted, strict=True):
        fits = code.either(code.compare("eq", stride, dense), code.compare("sle", size, 1))
        result = code.both(result, fits)  # type: ignore[assignment]
    return result


def _broadcast_shape(ctx: Context, views: Sequence[View]) -> list[Int]:
    code = ctx.code
    shape: list[Int] = [1] * max(len(view.shape) for view in views)
    for view in views:
        for axis, size in enumerate(view.shape, len(shape) - len(view.shape)):
            if isinstance(size, int) and size != 1:
                shape[axis] = size
            elif size != 1:
                shape[axis] = code.select(code.compare("eq", shape[axis], 1), size, shape[axis])
    return shape


def _broadcast(ctx: Context, view: View, shape: Sequence[Int]) -> View:
    code = ctx.code
    extra = len(view.shape) - len(shape)
    strides: list[Int] = [0] * -extra
    message = "sizes {} and {} cannot be broadcast together"
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True), -extra):
        wanted = shape[axis] if axis >= 0 else 1
        is_equal = code.compare("eq", size, wanted)
        is_allowed = code.either(is_equal, code.compare("eq", size, 1))
        ctx.require(is_allowed, ValueError, message, size, wanted)
        if axis >= 0:
            strides.append(code.select(is_equal, stride, 0))
    return view.rearranged(shape, strides)


@primitive()
def common_shape(ctx: Context, *values: Value) -> Value:
    """The shape to which arrays broadcast."""
    return tuple_of(_broadcast_shape(ctx, [view_of(ctx, value) for value in values]))


@primitive(np.broadcast_to)
def broadcast_to(ctx: Context, array: Value, shape: Value) -> Value:
    sizes = _indices(ctx, shape)
    return with_arrays(ctx, [array], lambda x: _broadcast(ctx, view_of(ctx, x), sizes).value)


def with_arrays(ctx: Context, values: Sequence[Value], run: Callable[..., Value]) -> Value:
    converted = [x if is_array(x) else calls.call(ctx, known(making.asarray), [x]) for x in values]
    return ctx.split(converted, run)


def map_elements(
    ctx: Context, function: Callable[..., Value], dtype_of: Callable[..., Any], *values: Value
) -> Value:
    """Apply a function of scalars to arrays, sequences and numbers, broadcast together."""

    def run(*operands: Value) -> Value:
        scalars = [None if is_array(x) else numbers.as_number(ctx, x) for x in operands]
        views = [view_of(ctx, x) for x in operands if is_array(x)]
        kinds = iter(view.dtype.type for view in views)
        dtype = dtype_of([x.type.kind if x else next(kinds) for x in scalars])

        def compute(pointers: list[str]) -> Value:
            pairs = zip(views, pointers, strict=False)
            loaded = (numbers.load_element(ctx, view.dtype, pointer) for view, pointer in pairs)
            return function(*[x or next(loaded) for x in scalars])

        shape = _broadcast_shape(ctx, views) if views else []
        if not shape:
            return numbers.cast(ctx, compute([view.data for view in views]), dtype)
        views = [_broadcast(ctx, view, shape) for view in views]
        result = allocate(ctx, shape, dtype)
        with _elements(ctx, shape, [*views, result]) as pointers:
            numbers.store_element(ctx, compute(pointers), dtype, pointers[-1])
        return result.value

    return ctx.split([_operand(ctx, value) for value in values], run)


def _operand(ctx: Context, value: Value) -> Value:
    if isinstance(value.type, Known) and hasattr(
        value.type.value, "_value_"
    ):  # an enum is not weak
        return known(np.asarray(value.type.value)[()])
    if is_array(value) or numbers.as_number(ctx, value):
        return value
    return calls.call(ctx, known(making.asarray), [value])


def call_ufunc(ctx: Context, ufunc: np.ufunc, *values: Value) -> Value:
    return map_elements(
        ctx,
        lambda *scalars: numbers.apply(ctx, ufunc, *scalars),
        lambda kinds: numbers.resolve(ctx, ufunc, kinds)[-1],
        *values,
    )


def call_with_options(
    ctx: Context, ufunc: np.ufunc, values: Sequence[Value], options: dict[str, Value]
) -> Value:
    """A universal function as users call it, perhaps with `out` or `dtype`."""
    out = values[ufunc.nin] if len(values) > ufunc.nin else options.get("out", NONE)
    if set(options) - {"out"} or len(values) < ufunc.nin:
        raise Obstacle(
            f"np.{ufunc.__name__} is compiled with no option but `out`",
            "Use np.where or .astype on its result.",
        )
    if ufunc is np.power and is_array(values[0]):
        result = operate(ctx, operator.pow, *values[:2])
    else:
        result = call_ufunc(ctx, ufunc, *values[: ufunc.nin])
    return result if out == NONE else calls.call(ctx, known(elementwise.written_to), [out, result])


def operate(ctx: Context, op: Any, *values: Value) -> Value:
    """An operator, one of whose operands is an array."""
    if op is operator.pow and is_array(values[0]) and isinstance(values[1].type, Known):
        exponent = values[1].type.value
        is_float = view_of(ctx, values[0]).dtype.kind == "f"
        if type(exponent) in (int, float) and (is_float or repr(exponent) == "2"):
            shortcuts = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}
            if exponent in shortcuts:
                return call_ufunc(ctx, shortcuts[exponent], values[0])
    return call_ufunc(ctx, numbers.UFUNCS[op], *values)


@primitive()
def choose(ctx: Context, condition: Value, a: Value, b: Value) -> Value:
    """`np.where` of three arguments."""

    def dtype_of(kinds: list[type]) -> np.dtype:
        return np.result_type(*(kind(0) for kind in kinds[1:]))

    def one(flag: Value, *options: Value) -> Value:
        dtype = dtype_of([number.type.kind for number in (flag, *options)])
        x, y = (numbers.cast(ctx, number, dtype) for number in options)
        word = "double" if dtype.kind == "f" else "i64"
        chosen = ctx.code.select(numbers.is_nonzero(ctx, flag), x.words[0], y.words[0], word)
        return Value(x.type, (str(chosen),))

    return map_elements(ctx, one, dtype_of, condition, a, b)


@primitive()
def clipped(ctx: Context, array: Value, low: Value, high: Value) -> Value:
    def dtype_of(kinds: list[type]) -> np.dtype:
        return np.result_type(*(kind(0) for kind in kinds))

    def one(*operands: Value) -> Value:
        dtype = dtype_of([number.type.kind for number in operands])
        x, lowest, highest = (numbers.cast(ctx, number, dtype) for number in operands)
        return numbers.apply(ctx, np.minimum, numbers.apply(ctx, np.maximum, x, lowest), highest)

    return map_elements(ctx, one, dtype_of, array, low, high)


@primitive()
def copy_into(ctx: Context, target: Value, source: Value) -> None:
    """Broadcast and cast an array or a number into an array that does not overlap it."""
    view = writable(ctx, target)
    if number := numbers.as_number(ctx, source):
        number = numbers.cast_strictly(ctx, number, view.dtype)
        with _elements(ctx, view.shape, [view]) as pointers:
            numbers.store_element(ctx, number, view.dtype, pointers[0])
        return
    other = _broadcast(ctx, view_of(ctx, source), view.shape)
    with _elements(ctx, view.shape, [view, other]) as pointers:
        element = numbers.load_element(ctx, other.dtype, pointers[1])
        numbers.store_element(ctx, element, view.dtype, pointers[0])


def writable(ctx: Context, array: Value) -> View:
    view = view_of(ctx, array)
    if MAYBE_A_COPY in view.sites:
        raise Obstacle(
            "this writes into a reshaped slice, which may be a view or a copy",
            "Call .copy() on the slice before reshaping it.",
        )
    ctx.facts.will_change(view.sites, ctx.location)
    return view


@primitive()
def shares_block(ctx: Context, a: Value, b: Value) -> Value:
    one, other = view_of(ctx, a).block, view_of(ctx, b).block
    return numbers.boolean(ctx, ctx.code.get(f"icmp eq ptr {one}, {other}"))


# Views


@primitive(np.ndarray.shape, np.generic.shape)
def shape_of(ctx: Context, array: Value) -> Value:
    return tuple_of(view_of(ctx, array).shape if is_array(array) else [])


@primitive(np.ndarray.dtype, np.generic.dtype)
def element_type(ctx: Context, array: Value) -> Value:
    return known(view_of(ctx, array).dtype if is_array(array) else np.dtype(class_of(array)))


@primitive()
def permuted(ctx: Context, array: Value, axes: Value) -> Value:
    view = view_of(ctx, array)
    order = constant(axes, "an axis")
    shape, strides = ([sizes[axis] for axis in order] for sizes in (view.shape, view.strides))
    return view.rearranged(shape, strides).value


@primitive()
def reshaped(ctx: Context, array: Value, shape: Value) -> Value:
    code, view = ctx.code, view_of(ctx, array)
    sizes = _indices(ctx, shape)
    count = code.product(view.shape)
    if -1 in sizes:
        others = code.product([size for size in sizes if size != -1])
        sizes[sizes.index(-1)] = code.divide(count, code.larger(others, 1))
    for size in sizes:
        ctx.require(code.compare("sge", size, 0), None, "a size of -1 is not written as a constant")
    message = "cannot reshape an array of {} elements to have {}"
    wanted = code.product(sizes)
    ctx.require(code.compare("eq", count, wanted), ValueError, message, count, wanted)
    strides = dense_strides(ctx, sizes, view.dtype)

    def copied() -> Value:
        copy = allocate(ctx, view.shape, view.dtype)
        copy_into(ctx, copy.value, array)
        sites = view.sites | {MAYBE_A_COPY}
        return dataclasses.replace(copy.rearranged(sizes, strides), sites=sites).value

    return ctx.branch(is_dense(ctx, view), lambda: view.rearranged(sizes, strides).value, copied)


@primitive()
def diagonal_of(ctx: Context, matrix: Value) -> Value:
    view = view_of(ctx, matrix)
    return view.rearranged([ctx.code.smaller(*view.shape)], [ctx.code.add(*view.strides)]).value


def _index_items(ctx: Context, array: Value, index: Value) -> list[Value]:
    if not issubclass(class_of(index), tuple):
        return [index]
    if sequences.static_length(ctx, index) is not None:
        return sequences.unpack(ctx, index)
    ndim, given = len(view_of(ctx, array).shape), sequences.sequence_of(ctx, index).length()
    message = "a tuple of varying length has {} indices for {} axes"
    ctx.require(ctx.code.compare("eq", given, ndim), None, message, given, ndim)
    return sequences.unpack(ctx, index, ndim)


def _is_advanced(ctx: Context, item: Value) -> bool:
    if class_of(item) in (bool, np.bool_):
        raise Obstacle("an array is indexed by one bool", "Write int(...) around it.")
    return is_array_like(item)


def get_item(ctx: Context, array: Value, index: Value) -> Value:
    def run(*items: Value) -> Value:
        if any(_is_advanced(ctx, item) for item in items):
            return calls.call(ctx, known(indexing.gather), [array, group(tuple, items)])
        view = _select(ctx, view_of(ctx, array), items)
        if view.shape or known(...) in items:
            return view.value
        return numbers.load_element(ctx, view.dtype, view.data)

    return ctx.split(_index_items(ctx, array, index), run)


def set_item(ctx: Context, array: Value, index: Value, value: Value) -> Value:
    def run(value: Value, *items: Value) -> Any:
        view = writable(ctx, array)
        if any(_is_advanced(ctx, item) for item in items):
            return calls.call(ctx, known(indexing.scatter), [array, group(tuple, items), value])
        target = _select(ctx, view, items).value
        if numbers.as_number(ctx, value):
            return copy_into(ctx, target, value)
        return calls.call(ctx, known(making.assign), [target, value])

    return ctx.split([value, *_index_items(ctx, array, index)], run)


def _select(ctx: Context, view: View, items: Sequence[Value]) -> View:
    """The view that whole numbers, slices, None and ... select."""
    code = ctx.code
    spare = len(view.shape) - sum(item not in (NONE, known(...)) for item in items)
    if spare < 0:
        ctx.throw(IndexError, "too many indices for the array")
    axes = list(zip(view.shape, view.strides, strict=True))
    kept: list[tuple[Int, Int]] = []
    offset: Int = 0
    for item in items:
        if item == NONE:
            kept.append((1, 0))
        elif item == known(...):
            kept += [axes.pop(0) for _ in range(spare)]
        elif class_of(item) is slice:
            size, stride = axes.pop(0)
            start, count, step = sequences.slice_indices(ctx, item, size)
            offset = code.add(offset, code.multiply(start, stride))
            kept.append((count, code.multiply(stride, step)))
        else:
            size, stride = axes.pop(0)
            if issubclass(class_of(item), float | np.floating):
                ctx.throw(IndexError, "an array is indexed by a float")
            position = sequences.position(ctx, numbers.as_index(ctx, item), size)
            offset = code.add(offset, code.multiply(position, stride))
    kept += axes
    shape, strides = [size for size, _ in kept], [stride for _, stride in kept]
    return view.rearranged(shape, strides, code.at(view.data, offset))


def row_at(ctx: Context, view: View, index: Int) -> Value:
    """What iterating over an array gives, at an index that is in range."""
    data = ctx.code.at(view.data, ctx.code.multiply(index, view.strides[0]))
    if len(view.shape) == 1:
        return numbers.load_element(ctx, view.dtype, data)
    return view.rearranged(view.shape[1:], view.strides[1:], data).value


# NumPy's own loops, where the order of operations is its own


@primitive()
def pairwise_sum(ctx: Context, vector: Value) -> Value:
    view, total = view_of(ctx, vector), ctx.code.scratch(8)
    ctx.code.write("i64", 0, total)
    pointers, strides = [total, view.data, total], [0, view.strides[0], 0]
    numbers.call_loop(ctx, np.add, [view.dtype] * 3, pointers, [view.shape[0]], strides)
    return numbers.load_element(ctx, view.dtype, total)


@primitive()
def matrix_product(ctx: Context, left: Value, right: Value) -> Value:
    """The product of two matrices of one dtype."""
    a, b = view_of(ctx, left), view_of(ctx, right)
    fits = ctx.code.compare("eq", a.shape[1], b.shape[0])
    ctx.require(fits, ValueError, "sizes {} and {} are not aligned", a.shape[1], b.shape[0])
    result = allocate(ctx, [a.shape[0], b.shape[1]], a.dtype)
    pointers = [view.data for view in (a, b, result)]
    strides = [0, 0, 0, *a.strides, *b.strides, *result.strides]
    numbers.call_loop(ctx, np.matmul, [a.dtype] * 3, pointers, [1, *a.shape, b.shape[1]], strides)
    return result.value


@primitive()
def quick_order(ctx: Context, vector: Value, order: Value) -> None:
    """Sort the indices of a dense vector by NumPy's default `argsort`, which is not stable."""
    view, indices = view_of(ctx, vector), view_of(ctx, order)
    name = f"argsort.{view.dtype.name}"
    ctx.found.addresses[name] = numpy_code.argsort(view.dtype)
    arguments = f"ptr {view.data}", f"ptr {indices.data}", f"i64 {view.shape[0]}", "ptr null"
    ctx.code.call("i32", name, *arguments)
