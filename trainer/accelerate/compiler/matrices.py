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
from trainer.accelerate.graph import FLOAT32, Value

# How much of a product is done at a time, so that a block of `b` stays in the cache.
_DEPTH, _COLUMNS = 256, 384
# Rows at a time. If there are several blocks of columns, each is packed again for each block of
# rows, so those are long. Otherwise they are short enough to stay in the cache too.
_MOST_ROWS, _CACHED_ROWS = 2100, 360
# In multiplications: from which a product gets unrolled kernels, and from which it is packed.
_WORTH_UNROLLING, _LARGE = 2**18, 2**23
_UNROLLED = 4  # columns of `a` in one turn of the loop, where they are evenly spaced
_ROWS_AHEAD = 6  # of `b`, that a large product fetches before it needs them
_FAR_APART = 512  # bytes between rows, from which they crowd into few sets of the cache
_ROWS_FOR_PACKING = 24  # of a product, from which a copy of `b` is read often enough to pay


class Scratch:
    """One thread's memory for a block of each factor, packed in the order in which it is read."""

    def __init__(self) -> None:
        self.left = aligned_bytes(4 * _DEPTH * _MOST_ROWS)
        self.right = aligned_bytes(4 * _DEPTH * _COLUMNS)


class _Rows(NamedTuple):
    """A run of equal tiles of the left factor."""

    first: int
    tiles: int
    height: int
    address: int
    row_offsets: np.ndarray
    column_offsets: np.ndarray
    column_step: int | None  # in bytes, if the loop over columns is to be unrolled


def product_cycles(product: Value) -> float:
    """A rough cost."""
    return product.inputs[0].size * -(-product.shape[-1] // 16) / 2


def product_jobs(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, scratches: Sequence[Scratch]
) -> list[Job]:
    """out = a @ b, by a thread for each scratch. The entries of a row of `b` lie side by side.

    `a` is read through tables of offsets, so its rows and its columns may each run over several
    axes with any strides, as the patches of a convolution do. Every entry is summed in the same
    order, however the rows are shared among threads.
    """
    offsets = _offset_tables(a, out.ndim - 2, out.shape[-2])
    most_rows = _MOST_ROWS if b.shape[-1] > _COLUMNS else _CACHED_ROWS
    jobs = []
    for pieces, scratch in zip(_pieces(out.shape, len(scratches), 2), scratches, strict=False):
        job: Job = []
        for stack, share in pieces:
            product = _Product(a[stack], offsets, b[stack], out[stack], scratch, job)
            for rows in _blocks(share, most_rows):
                for inner in _blocks(range(b.shape[-2]), _DEPTH):
                    product.add_block(rows, inner)
        jobs.append(job)
    return jobs


def _tile_width() -> int:
    lanes, registers = processor()
    return lanes * (4 if registers >= 32 else 2)


class _Product(NamedTuple):
    """One thread's part of one product, whose tasks it appends to `job`."""

    a: np.ndarray
    offsets: list[np.ndarray]
    b: np.ndarray
    out: np.ndarray
    scratch: Scratch
    job: Job

    @property
    def multiplications(self) -> int:
        return self.out.size * len(self.b)

    @property
    def is_large(self) -> bool:
        return self.multiplications >= _LARGE

    def add_block(self, rows: range, inner: range) -> None:
        """The tasks that multiply a block of `a` by its rows of `b`."""
        runs, depth = self._left_tiles(rows, inner), len(inner)
        out, out_row = self.out.ctypes.data, self.out.strides[0]
        packs = self.is_large and self.b.strides[0] >= _FAR_APART and len(rows) >= _ROWS_FOR_PACKING
        for block in _blocks(range(self.b.shape[1]), _COLUMNS):
            for first, count, width in _tiles(len(block), _tile_width()):
                start, right_row, tile_step = block.start + first, self.b.strides[0], 4 * width
                right = self.b[inner.start :, start:].ctypes.data
                if packs:
                    packed = self.scratch.right
                    self.job.append(Task(_pack(width), [right, packed, count, depth, right_row]))
                    right, right_row, tile_step = packed.ctypes.data, 4 * width, 4 * width * depth
                # A packed block stays in the cache while each tile of `a` goes along all of it.
                across = count if packs else 1
                for tile, run in itertools.product(range(0, count, across), runs):
                    steps = None if run.column_step is None else (run.column_step, right_row)
                    adds = inner.start > 0
                    kernel = _product(run.height, width, across, adds, self.is_large, steps)
                    arguments = [
                        *(run.address, run.row_offsets, run.column_offsets),
                        right + tile * tile_step,
                        out + run.first * out_row + 4 * (start + tile * width),
                        *(run.tiles, depth, right_row, out_row),
                    ]
                    self.job.append(Task(kernel, arguments))

    def _left_tiles(self, rows: range, inner: range) -> list[_Rows]:
        """A block of `a` as tiles, which are packed first if they are read often enough."""
        a, columns, depth = self.a, self.b.shape[1], len(inner)
        is_transposed = a.ndim == 2 and a.strides[0] == 4 and a.strides[1] >= _FAR_APART
        packs = self.is_large and is_transposed and columns >= _tile_width()
        runs = []
        for first, count, height in _tiles(len(rows), 10 if 2 * columns <= _tile_width() else 6):
            row, packed = rows.start + first, self.scratch.left[4 * first * depth :]
            where = a.ctypes.data, self.offsets[0][row:], self.offsets[1][inner.start :]
            if packs:
                source = a[row:, inner.start :].ctypes.data
                self.job.append(Task(_pack(height), [source, packed, count, depth, a.strides[1]]))
                where = packed.ctypes.data, *_packed_offsets(height, depth)
            is_worth_it = self.multiplications >= _WORTH_UNROLLING and count > 1
            step = _even_step(where[2][:depth]) if is_worth_it else None
            runs.append(_Rows(row, count, height, *where, step))
        return runs


def _even_step(offsets: np.ndarray) -> int | None:
    """The step between neighbours within each group of `_UNROLLED`, if it is always the same."""
    if len(offsets) % _UNROLLED:
        return None
    steps = np.diff(offsets.reshape(-1, _UNROLLED))
    return steps.item(0) if (steps == steps.item(0)).all() else None


@functools.cache
def _packed_offsets(height: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """The tables of offsets of a packed block, which is [tile, column, row in the tile]."""
    tile, row = np.divmod(np.arange(_MOST_ROWS, dtype=np.int64), height)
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


def _prefetch(f: Function, pointer: str, floats: int) -> None:
    for line in range(0, floats, 16):
        f.prefetch(f.moved(pointer, "float", line))


@functools.cache
def _product(
    height: int,
    width: int,
    across: int,
    adds: bool,
    fetches_ahead: bool,
    steps: tuple[int, int] | None,
) -> Kernel:
    """The kernel of a column of tiles, or of `across` columns if `b` is packed. It is unrolled if
    given `steps`: the bytes between columns of `a` and between rows of `b`.

    It computes in whole vectors: LLVM's code for a part of one is many times slower.
    """
    f, lanes = Function(), 1 << (width - 1).bit_length()
    a, rows, columns, b, out, count, depth, b_row, out_row = f.arguments(["ptr"] * 5 + ["i64"] * 4)
    math, at_once = Arithmetic(f), _UNROLLED if steps else 1
    a_step, b_step = steps or (0, b_row)
    turns = f.emit(f"udiv i64 {depth}, {at_once}")

    def offset(table: str, *index: Any) -> str:
        return f.emit(f"load i64, ptr {f.moved(table, 'i64', *index)}")

    def load_row(pointer: str) -> Vector:
        return f.shuffle(f.load(pointer, FLOAT32, width), [min(n, width) for n in range(lanes)])

    def tile(number: Any, column: Any) -> None:
        b_tile = f.moved(b, "float", f.emit(f"mul i64 {column}, {width}"), depth)
        first = f.emit(f"mul i64 {number}, {height}")
        numbers = [f.emit(f"add i64 {first}, {n}") for n in range(height)]
        lefts = [f.moved(a, "i8", offset(rows, row)) for row in numbers]
        places = [
            f.moved(f.moved(out, "float", column, width), "i8", row, out_row) for row in numbers
        ]

        def add(turn: Any, totals: list[Vector]) -> list[Vector]:
            along = offset(columns, turn, at_once)
            entries = [f.moved(left, "i8", along) for left in lefts]
            row = f.moved(b_tile, "i8", f.emit(f"mul i64 {turn}, {at_once}"), b_step)
            for _ in range(at_once):
                right = load_row(row)
                if fetches_ahead and width == _tile_width():
                    _prefetch(f, f.moved(row, "i8", _ROWS_AHEAD, b_step), width)
                totals = [
                    math.multiply_add(f.load(entry, FLOAT32, lanes, stride=0), right, total)
                    for entry, total in zip(entries, totals, strict=True)
                ]
                entries = [f.moved(entry, "i8", a_step) for entry in entries]
                row = f.moved(row, "i8", b_step)
            return totals

        if fetches_ahead:
            for place in places:
                _prefetch(f, place, width)
        totals = f.loop(turns, add, [literal(0, FLOAT32, lanes)] * height)
        for total, place in zip(totals, places, strict=True):
            result = math.apply("Add", total, load_row(place)) if adds else total
            f.store(f.shuffle(result, range(width)), place)

    f.loop(count, lambda number, _: f.loop(across, lambda column, _: tile(number, column)))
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
            ahead = f.moved(f.moved(old, "float", tile, width), "i8", _ROWS_AHEAD, source_row)
            _prefetch(f, ahead, width)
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
