"""Products and transposes of float32 matrices, in tiles that stay in registers."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.accelerate.compiler.arithmetic import Arithmetic
from trainer.accelerate.compiler.ir import Function, Kernel, Vector, literal
from trainer.accelerate.compiler.jit import processor
from trainer.accelerate.compiler.tasks import Job, Task, shares
from trainer.accelerate.graph import FLOAT32

_DEPTH = 256  # of the inner dimension at a time, so that a panel of the right operand stays cached


def product_jobs(a: np.ndarray, b: np.ndarray, out: np.ndarray, threads: int) -> list[Job]:
    """out = a @ b. The entries of a row of `b` lie side by side; `a` may have any strides.

    Every entry is summed in the same order, however the rows are shared among threads.
    """
    lanes, registers = processor()
    width = lanes * (4 if registers >= 32 else 2)
    jobs = []
    for pieces in _pieces(out.shape, threads, 2):
        job = []
        for stack, rows in pieces:
            left, right, result = a[stack][rows], b[stack], out[stack][rows]
            strides = [*left.strides, right.strides[0], result.strides[0]]
            for k in range(0, len(right), _DEPTH):
                depth = min(_DEPTH, len(right) - k)
                for column in range(0, result.shape[1], width):
                    columns = min(width, result.shape[1] - column)
                    for row, count, height in _tiles(len(result), 6 if columns > lanes else 8):
                        corners = left[row:, k:], right[k:, column:], result[row:, column:]
                        arguments = [*(x.ctypes.data for x in corners), count, depth, *strides]
                        job.append(Task(_product(height, columns, k > 0), arguments))
        jobs.append(job)
    return jobs


def transpose_jobs(source: np.ndarray, out: np.ndarray, threads: int) -> list[Job]:
    """out[...] = source, where the entries of a column of `source` lie side by side."""
    jobs, lanes = [], processor().lanes
    for pieces in _pieces(out.shape, threads, lanes):
        job = []
        for stack, rows in pieces:
            old, new = source[stack][rows], out[stack][rows]
            for row, down, height in _tiles(len(new), lanes):
                for column, across, width in _tiles(new.shape[1], lanes):
                    corners = [x[row:, column:].ctypes.data for x in (old, new)]
                    arguments = [*corners, down, across, old.strides[1], new.strides[0]]
                    job.append(Task(_transpose(height, width), arguments))
        jobs.append(job)
    return jobs


def _pieces(shape: tuple[int, ...], threads: int, unit: int) -> Iterator[list[tuple[Any, slice]]]:
    """For each thread: whole matrices of the stack if they divide evenly, or else rows of each."""
    stack = list(np.ndindex(shape[:-2]))
    if len(stack) % threads == 0:
        for share in shares(len(stack), threads):
            yield [(stack[number], slice(None)) for number in share]
    else:
        for share in shares(shape[-2], threads, unit):
            yield [(index, slice(share.start, share.stop)) for index in stack]


def _tiles(size: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Runs of equal tiles, as start, count and extent."""
    whole, rest = divmod(size, most)
    return (run for run in ((0, whole, most), (size - rest, 1, rest)) if run[1] and run[2])


@functools.cache
def _product(height: int, width: int, adds: bool) -> Kernel:
    f = Function()
    a, b, out, count, depth, a_row, a_column, b_row, out_row = f.arguments(
        ["ptr"] * 3 + ["i64"] * 6
    )

    def tile(number: Any, _: Any) -> None:
        rows = [
            f.emit(f"add i64 {f.emit(f'mul i64 {number}, {height}')}, {n}") for n in range(height)
        ]
        lefts = [f.moved(a, "i8", row, a_row) for row in rows]
        places = [f.moved(out, "i8", row, out_row) for row in rows]

        def add(k: Any, totals: list[Vector]) -> list[Vector]:
            right, along = (
                f.load(f.moved(b, "i8", k, b_row), FLOAT32, width),
                f.emit(f"mul i64 {k}, {a_column}"),
            )
            factors = (f.load(f.moved(left, "i8", along), FLOAT32, width, 0) for left in lefts)
            return [
                Arithmetic(f).multiply_add(x, right, total)
                for x, total in zip(factors, totals, strict=True)
            ]

        start = [
            f.load(at, FLOAT32, width) if adds else literal(0, FLOAT32, width) for at in places
        ]
        for total, place in zip(f.loop(depth, add, start), places, strict=True):
            f.store(total, place)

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
