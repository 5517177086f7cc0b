"""Kernels that check indices, and that read and write at them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.accelerate.compiler.arithmetic import Arithmetic
from trainer.accelerate.compiler.ir import Function, Kernel, Vector, literal
from trainer.accelerate.compiler.jit import processor
from trainer.accelerate.compiler.loops import Axis, merged_axes
from trainer.accelerate.compiler.tasks import Job, Task, shares
from trainer.accelerate.graph import INT64, Value

_NO_OFFSET = np.zeros((), np.int64)
_UNSIGNED = np.dtype(np.uint64)  # in which a negative index is a huge one
_CHECKED_AT_ONCE = 8


def check_jobs(
    check: Value, index: np.ndarray, out: np.ndarray, fault: int, code: int
) -> list[Job]:
    """out = index, with negative ones counted from the end.

    If one is out of range, `code` and that index are written to the two words at `fault`.
    """
    kernel = _check(index.size, check.attributes["size"], check.attributes["wraps"])
    return [[Task(kernel, [index.ctypes.data, out.ctypes.data, fault, code])]]


def gather_jobs(
    gather: Value, source: np.ndarray, offsets: np.ndarray, out: np.ndarray, threads: int
) -> list[Job]:
    """out = the elements of `source` at `offsets`, which come from checked indices."""
    axes = _axes(gather, offsets, out)
    addresses = [x.ctypes.data for x in (source, offsets, out)]
    size, _, steps = axes[0]
    jobs = []
    for share in shares(size, threads):
        kernel = _mover([(len(share), False, steps), *axes[1:]], out.dtype, by=None)
        starts = [address + share.start * n for address, n in zip(addresses, steps, strict=True)]
        jobs.append([Task(kernel, starts)])
    return jobs


def scatter_jobs(
    scatter: Value, target: np.ndarray, new: np.ndarray, offsets: np.ndarray = _NO_OFFSET
) -> list[Job]:
    """Writes `new` into `target`. One thread does it, in order, because indices may repeat."""
    offsets = np.broadcast_to(offsets, new.shape)
    start = target.ctypes.data + scatter.attributes["start"] * target.itemsize
    kernel = _mover(_axes(scatter, offsets, new), new.dtype, scatter.attributes["by"])
    return [[Task(kernel, [start, offsets.ctypes.data, new.ctypes.data])]]


def _axes(value: Value, offsets: np.ndarray, plain: np.ndarray) -> list[Axis]:
    """The axes to walk, each with its steps in the indexed array, `offsets` and `plain`."""
    indexed = [stride * plain.itemsize for stride in value.attributes["strides"]]
    each = zip(plain.shape, indexed, offsets.strides, plain.strides, strict=True)
    axes = [(size, False, steps) for size, *steps in each if size > 1]
    return merged_axes(axes) or [(1, False, [0, 0, 0])]


def _mover(axes: Sequence[Axis], dtype: np.dtype, by: str | None) -> Kernel:
    """A kernel that reads from the indexed array or, given how to combine, writes to it."""
    f = Function()
    indexed_step, offset_step, plain_step = axes[-1][2]
    indexed_stride, plain_stride = indexed_step // dtype.itemsize, plain_step // dtype.itemsize
    is_row = offset_step == 0 and indexed_step != 0  # one offset serves the whole last axis
    element = f"i{8 * dtype.itemsize}"

    def move(indexed: str, plain: str, lanes: int) -> None:
        if by is None:
            f.store(f.load(indexed, dtype, lanes, indexed_stride), plain, plain_stride)
            return
        new = f.load(plain, dtype, lanes, plain_stride)
        if by != "Set":
            new = Arithmetic(f).apply(by, f.load(indexed, dtype, lanes, indexed_stride), new)
        f.store(new, indexed, indexed_stride)

    def walk(axes: Sequence[Axis], indexed: str, offsets: str, plain: str) -> None:
        if len(axes) > is_row:
            size, _, steps = axes[0]

            def inner(i: Any, _: Any) -> None:
                pairs = zip((indexed, offsets, plain), steps, strict=True)
                walk(axes[1:], *(f.moved(pointer, "i8", i, step) for pointer, step in pairs))

            f.loop(size, inner)
            return
        row = f.moved(indexed, element, f.emit(f"load i64, ptr {offsets}"))

        def move_part(i: Any, lanes: int) -> None:
            place = f.moved(row, element, i, indexed_stride)
            move(place, f.moved(plain, element, i, plain_stride), lanes)

        in_vectors(f, axes[0][0] if is_row else 1, move_part)

    walk(axes, *f.arguments(["ptr"] * 3))
    return f.finish()


def in_vectors(f: Function, size: int, body: Callable[[Any, int], None]) -> None:
    """Runs `body(first element, lanes)` for whole vectors of `size` elements, then for the rest."""
    lanes = processor().lanes
    whole, rest = divmod(size, lanes)
    if whole:
        f.loop(whole, lambda i, _: body(f.emit(f"mul i64 {i}, {lanes}"), lanes))
    if rest:
        body(size - rest, rest)


@functools.cache
def _check(count: int, size: int, wraps: bool) -> Kernel:
    f = Function()
    index, out, fault, code = f.arguments(["ptr"] * 3 + ["i64"])
    math = Arithmetic(f)

    def check(first: Any, bad: Vector) -> list[Vector]:
        """Each lane of `bad` keeps an index that is out of range, or 0, which never is."""
        given = place = f.load(f.moved(index, "i64", first), INT64, bad.lanes)
        if wraps:
            from_end = math.apply("Add", given, size)
            place = math.apply("Where", math.apply("Less", given, 0), from_end, given)
        f.store(place, f.moved(out, "i64", first))
        is_inside = math.apply("Less", place._replace(dtype=_UNSIGNED), size)
        return [math.apply("Where", is_inside, bad._replace(dtype=INT64), given)]

    whole, rest = divmod(count, _CHECKED_AT_ONCE)
    bad = literal(0, INT64, 1)
    if whole:
        [lanes] = f.loop(
            whole,
            lambda i, carried: check(f.emit(f"mul i64 {i}, {_CHECKED_AT_ONCE}"), *carried),
            [literal(0, INT64, _CHECKED_AT_ONCE)],
        )
        bad = math.across_lanes("Max", lanes._replace(dtype=_UNSIGNED))
    if rest:
        [bad] = f.loop(
            rest, lambda i, carried: check(f.emit(f"add i64 {i}, {count - rest}"), *carried), [bad]
        )
    is_fine = math.apply("Equal", bad, 0)
    failure = f.vector(f"bitcast i64 {code} to {bad.type}", bad)
    f.store(math.apply("Where", is_fine, bad, failure), fault)
    f.store(bad, f.moved(fault, "i64", 1))
    return f.finish()
