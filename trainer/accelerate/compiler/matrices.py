"""Products and transposes of float32 matrices, in tiles that stay in registers."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.accelerate.compiler.arithmetic import Arithmetic
from trainer.accelerate.compiler.ir import Function, Kernel, Vector, literal
from trainer.accelerate.compiler.jit import processor
from trainer.accelerate.compiler.tasks import Job, Task, shares
from trainer.accelerate.graph import FLOAT32

# Of the inner dimension and of the rows at a time, so that what a block reads stays in the cache.
_DEPTH, _ROWS = 256, 768


def product_jobs(a: np.ndarray, b: np.ndarray, out: np.ndarray, threads: int) -> list[Job]:
    """out = a @ b. The entries of a row of `b` lie side by side.

    `a` is read through tables of offsets, so its rows and its columns may each run over several
    axes with any strides, as the patches of a convolution do. Every entry is summed in the same
    order, however the rows are shared among threads.
    """
    lanes, registers = processor()
    offsets = _offset_tables(a, out.ndim - 2, out.shape[-2])
    jobs = []
    for pieces in _pieces(out.shape, threads, 2):
        job = []
        for stack, share in pieces:
            left, right, result = (x[stack].ctypes.data for x in (a, b, out))
            for rows, inner, columns in itertools.product(
                _blocks(share, _ROWS),
                _blocks(range(b.shape[-2]), _DEPTH),
                _blocks(range(b.shape[-1]), lanes * (4 if registers >= 32 else 2)),
            ):
                is_narrow = len(columns) <= lanes * registers // 16
                for first, count, height in _tiles(len(rows), 10 if is_narrow else 6):
                    row = rows.start + first
                    arguments = [
                        *(left, offsets[0][row:], offsets[1][inner.start :]),
                        right + inner.start * b.strides[-2] + 4 * columns.start,
                        result + row * out.strides[-2] + 4 * columns.start,
                        *(count, len(inner), b.strides[-2], out.strides[-2]),
                    ]
                    job.append(Task(_product(height, len(columns), inner.start > 0), arguments))
        jobs.append(job)
    return jobs


def _offset_tables(a: np.ndarray, first_axis: int, rows: int) -> list[np.ndarray]:
    """In bytes: of each row, and of each column within a row."""
    tables = [np.zeros(1, np.int64), np.zeros(1, np.int64)]
    for size, stride in zip(a.shape[first_axis:], a.strides[first_axis:], strict=True):
        which = len(tables[0]) == rows
        tables[which] = np.add.outer(tables[which], np.arange(size) * stride).ravel()
    return tables


def transpose_jobs(source: np.ndarray, out: np.ndarray, threads: int) -> list[Job]:
    """out[...] = source, where the entries of a column of `source` lie side by side."""
    jobs, lanes = [], processor().lanes
    for pieces in _pieces(out.shape, threads, lanes):
        job = []
        for stack, rows in pieces:
            old, new = (x[stack][rows.start : rows.stop] for x in (source, out))
            for row, down, height in _tiles(len(new), lanes):
                for column, across, width in _tiles(new.shape[1], lanes):
                    corners = [x[row:, column:].ctypes.data for x in (old, new)]
                    arguments = [*corners, down, across, old.strides[1], new.strides[0]]
                    job.append(Task(_transpose(height, width), arguments))
        jobs.append(job)
    return jobs


def _pieces(shape: tuple[int, ...], threads: int, unit: int) -> Iterator[list[tuple[Any, range]]]:
    """For each thread: whole matrices of the stack if they divide evenly, or else rows of each."""
    stack = list(np.ndindex(shape[:-2]))
    if len(stack) % threads == 0:
        for share in shares(len(stack), threads):
            yield [(stack[number], range(shape[-2])) for number in share]
    else:
        for share in shares(shape[-2], threads, unit):
            yield [(index, share) for index in stack]


def _blocks(whole: range, most: int) -> list[range]:
    return [whole[start : start + most] for start in range(0, len(whole), most)]


def _tiles(size: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Runs of equal tiles, as start, count and extent."""
    whole, rest = divmod(size, most)
    return (run for run in ((0, whole, most), (size - rest, 1, rest)) if run[1] and run[2])


@functools.cache
def _product(height: int, width: int, adds: bool) -> Kernel:
    """It computes in whole vectors: LLVM's code for a part of one is many times slower."""
    f, lanes = Function(), 1 << (width - 1).bit_length()
    a, rows, columns, b, out, count, depth, b_row, out_row = f.arguments(["ptr"] * 5 + ["i64"] * 4)

    def offset(table: str, index: Any) -> str:
        return f.emit(f"load i64, ptr {f.moved(table, 'i64', index)}")

    def load_row(pointer: str) -> Vector:
        return f.shuffle(f.load(pointer, FLOAT32, width), [min(n, width) for n in range(lanes)])

    def tile(number: Any, _: Any) -> None:
        first = f.emit(f"mul i64 {number}, {height}")
        numbers = [f.emit(f"add i64 {first}, {n}") for n in range(height)]
        lefts = [f.moved(a, "i8", offset(rows, row)) for row in numbers]
        places = [f.moved(out, "i8", row, out_row) for row in numbers]

        def add(k: Any, totals: list[Vector]) -> list[Vector]:
            right, along = load_row(f.moved(b, "i8", k, b_row)), offset(columns, k)
            factors = (f.load(f.moved(left, "i8", along), FLOAT32, lanes, 0) for left in lefts)
            pairs = zip(factors, totals, strict=True)
            return [Arithmetic(f).multiply_add(x, right, total) for x, total in pairs]

        start = [load_row(at) if adds else literal(0, FLOAT32, lanes) for at in places]
        for total, place in zip(f.loop(depth, add, start), places, strict=True):
            f.store(f.shuffle(total, range(width)), place)

    f.loop(count, tile)
    return f.finish()


@functools.cache
def _transpose(height: int, width: int) -> Kernel:
    """Interleaving the two halves of n vectors, log₂ n times over, transposes them."""
    f, n = Function(), 1 << (max(height, width) - 1).bit_length()
    source, out, down, across, source_column, out_row = f.arguments(["ptr"] * 2 + ["i64"] * 4)
    zipped = [lane // 2 + lane % 2 * n for lane in range(2 * n)]

    def tile(i: Any, j: Any) -> None:
        row, column = f.emit(f"mul i64 {i}, {height}"), f.emit(f"mul i64 {j}, {width}")
        old = f.moved(f.moved(source, "float", row), "i8", column, source_column)
        new = f.moved(f.moved(out, "float", column), "i8", row, out_row)
        loaded = (
            f.load(f.moved(old, "i8", source_column, k), FLOAT32, height) for k in range(width)
        )
        vectors = [f.shuffle(x, [min(lane, height) for lane in range(n)]) for x in loaded]
        vectors += [Vector("poison", FLOAT32, n)] * (n - width)
        for _ in range(n.bit_length() - 1):
            pairs = zip(vectors[: n // 2], vectors[n // 2 :], strict=True)
            vectors = [f.shuffle(x, half, y) for x, y in pairs for half in (zipped[:n], zipped[n:])]
        for k in range(height):
            f.store(f.shuffle(vectors[k], range(width)), f.moved(new, "i8", out_row, k))

    f.loop(down, lambda i, _: f.loop(across, lambda j, _: tile(i, j)))
    return f.finish()
