"""Compiled work that is tied to no address, and so can run on other memory or in another process.

This module, and all that it imports, loads neither torch nor numba.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.tasks import Job, Task


class Place(NamedTuple):
    """An address, as so many bytes into a numbered region of memory."""

    region: int
    offset: int


class Routine:
    """A job, with each address that lies in one of `regions` turned into a `Place`."""

    def __init__(self, job: Job, regions: Sequence[np.ndarray]) -> None:
        bounds = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in regions]

        def placed(pointer: Any) -> Any:
            address = pointer.ctypes.data if type(pointer) is np.ndarray else pointer
            for region, (start, end) in enumerate(bounds):
                if start <= address < end:
                    return Place(region, address - start)
            if type(pointer) is not np.ndarray:  # which is a table, and travels with the routine
                raise ValueError("A kernel's argument lies in no known memory.")
            return pointer

        self._tasks = [
            Task(kernel, [*map(placed, given[: kernel.pointers]), *given[kernel.pointers :]])
            for kernel, given in job
        ]

    def words(self, starts: Sequence[Sequence[int]]) -> list[int]:
        """A list's words that run it once for each of `starts`, the addresses of the regions."""
        kernels = jit.addresses(task.kernel for task in self._tasks)
        words: list[int] = []
        positions, regions = [], []
        for kernel, arguments in self._tasks:
            words += [kernels[kernel], len(arguments)]
            for argument in arguments:
                if type(argument) is Place:
                    positions.append(len(words))
                    regions.append(argument.region)
                    argument = argument.offset
                words.append(argument.ctypes.data if type(argument) is np.ndarray else argument)
        repeated = np.tile(np.array(words, np.int64), (len(starts), 1))
        repeated[:, positions] += np.array(starts, np.int64)[:, regions]
        return repeated.ravel().tolist()


class RowRoutine(NamedTuple):
    """A routine for one chunk of rows, with all that is needed to run it elsewhere.

    Its regions are those of `rows`, `shared`, `constants` and `working`, in that order.
    """

    routine: Routine
    chunks: int  # of the whole batch
    rows: list[tuple[int, int]]  # a batch's array by its number, and its bytes for one chunk
    shared: list[int]  # the bytes of each array that all rows read, such as weights
    constants: list[np.ndarray]
    working: list[int]  # the bytes of each array of temporary values
