"""Products and transposes of float32 matrices, in tiles that stay in registers."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.compiler.arena import aligned_bytes
from trainer.accelerate.compiler.arithmetic import Arithmetic
from trainer.accelerate.compiler.ir import Function, Kernel, Vector, literal
from trainer.accelerate.compiler.jit import processor
from trainer.accelerate.compiler.tasks import Job, Task, shares
from trainer.accelerate.graph import FLOAT32

# Of the inner dimension, the rows and the columns at a time, so that a block stays in the cache.
_DEPTH, _ROWS, _COLUMNS = 256, 360, 256
_ROWS_AHEAD = 6  # of `b`, that a tile fetches before it needs them
_FAR_APART = 512  # bytes between rows, from which they crowd into few sets of the cache
_ROWS_FOR_PACKING = 24  # of a product, from which a copy of `b` is read often enough to pay


class Scratch:
    """One thread's memory for a block of each factor, packed in the order in which it is read."""

    def __init__(self) -> None:
        self.left = aligned_bytes(4 * _DEPTH * _ROWS)
        self.right = aligned_bytes(4 * _DEPTH * _COLUMNS)


class _Rows(NamedTuple):
    """A run of equal tiles of the left factor."""

    first: int
    count: int
    height: int
    address: int
    row_offsets: np.ndarray
    column_offsets: np.ndarray


def product_jobs(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, scratches: Sequence[Scratch]
) -> list[Job]:
    """out = a @ b, by a thread for each scratch. The entries of a row of `b` lie side by side.

    `a` is read through tables of offsets, so its rows and its columns may each run over several
    axes with any strides, as the patches of a convolution do. Every entry is summed in the same
    order, however the rows are shared among threads.
    """
    offsets = _offset_tables(a, out.ndim - 2, out.shape[-2])
    jobs = []
    for pieces, scratch in zip(_pieces(out.shape, len(scratches), 2), scratches, strict=False):
        job: Job = []
        for stack, share in pieces:
            for rows, inner in itertools.product(
                _blocks(share, _ROWS), _blocks(range(b.shape[-2]), _DEPTH)
            ):
                runs = _left_block(job, a[stack], offsets, rows, inner, b.shape[-1], scratch)
                right = b[stack][inner.start : inner.stop]
                _multiply_block(job, runs, right, out[stack], inner.start > 0, scratch)
        jobs.append(job)
    return jobs


def _tile_width() -> int:
    lanes, registers = processor()
    return lanes * (4 if registers >= 32 else 2)


def _left_block(
    job: Job,
    a: np.ndarray,
    offsets: list[np.ndarray],
    rows: range,
    inner: range,
    columns: int,
    scratch: Scratch,
) -> list[_Rows]:
    """A block of `a` as tiles. If it is transposed, `job` gets the tasks that pack it."""
    is_far_apart = a.ndim == 2 and a.strides[0] == 4 and a.strides[1] >= _FAR_APART
    runs = []
    for first, count, height in _tiles(len(rows), 10 if 2 * columns <= _tile_width() else 6):
        row = rows.start + first
        where = a.ctypes.data, offsets[0][row:], offsets[1][inner.start :]
        if is_far_apart and columns >= _tile_width():
            packed = scratch.left[4 * first * len(inner) :]
            source = a[row:, inner.start :].ctypes.data
            job.append(Task(_pack(height), [source, packed, count, len(inner), a.strides[1]]))
            where = packed.ctypes.data, *_packed_offsets(height, len(inner))
        runs.append(_Rows(row, count, height, *where))
    return runs


def _multiply_block(
    job: Job, runs: list[_Rows], b: np.ndarray, out: np.ndarray, adds: bool, scratch: Scratch
) -> None:
    """Gives `job` the tasks that multiply a block of the left factor by its rows of `b`."""
    depth, most = len(b), _tile_width()
    rows = sum(run.count * run.height for run in runs)
    packs = b.strides[0] >= _FAR_APART and rows >= _ROWS_FOR_PACKING
    b_start, out_start, out_row = b.ctypes.data, out.ctypes.data, out.strides[0]
    for block in _blocks(range(b.shape[1]), _COLUMNS):
        for first, count, width in _tiles(len(block), most):
            start = block.start + first
            right, right_row, tile_step = b_start + 4 * start, b.strides[0], 4 * width
            if packs:
                job.append(Task(_pack(width), [right, scratch.right, count, depth, right_row]))
                right, right_row, tile_step = (
                    scratch.right.ctypes.data,
                    4 * width,
                    4 * width * depth,
                )
            for tile, run in itertools.product(range(count), runs):
                arguments = [
                    *(run.address, run.row_offsets, run.column_offsets),
                    right + tile * tile_step,
                    out_start + run.first * out_row + 4 * (start + tile * width),
                    *(run.count, depth, right_row, out_row),
                ]
                job.append(Task(_product(run.height, width, adds), arguments))


@functools.cache
def _packed_offsets(height: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """The tables of offsets of a packed block, which is [tile, column, row in the tile]."""
    tile, row = np.divmod(np.arange(_ROWS, dtype=np.int64), height)
    return 4 * (tile * depth * height + row), 4 * height * np.arange(depth, dtype=np.int64)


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
            if width == _tile_width():
                ahead = f.moved(f.moved(b, "i8", k, b_row), "i8", _ROWS_AHEAD, b_row)
                for line in range(0, width, 16):
                    f.prefetch(f.moved(ahead, "float", line))
            factors = (f.load(f.moved(left, "i8", along), FLOAT32, lanes, 0) for left in lefts)
            pairs = zip(factors, totals, strict=True)
            return [Arithmetic(f).multiply_add(x, right, total) for x, total in pairs]

        for place, line in itertools.product(places, range(0, width, 16)):
            f.prefetch(f.moved(place, "float", line))
        totals = f.loop(depth, add, [literal(0, FLOAT32, lanes)] * height)
        for total, place in zip(totals, places, strict=True):
            if adds:
                total = Arithmetic(f).apply("Add", total, load_row(place))
            f.store(f.shuffle(total, range(width)), place)

    f.loop(count, tile)
    return f.finish()


@functools.cache
def _pack(width: int) -> Kernel:
    """Copies [row, tile, entry in the tile] to [tile, row, entry], reading row by row."""
    f = Function()
    source, out, tiles, depth, source_row = f.arguments(["ptr"] * 2 + ["i64"] * 3)
    tile_size = f.emit(f"mul i64 {depth}, {width}")

    def copy_row(k: Any, _: Any) -> None:
        old, new = f.moved(source, "i8", k, source_row), f.moved(out, "float", k, width)

        def copy(tile: Any, _: Any) -> None:
            entries = f.load(f.moved(old, "float", tile, width), FLOAT32, width)
            f.store(entries, f.moved(new, "float", tile, tile_size))

        f.loop(tiles, copy)

    f.loop(depth, copy_row)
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
