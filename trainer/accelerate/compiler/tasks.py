"""The units in which compiled work is handed to threads."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.ir import Kernel


class Task(NamedTuple):
    kernel: Kernel
    arguments: list[Any]  # addresses and counts, and tables, which it gets by address


Job = list[Task]  # one thread runs these in order


class Lists:
    """Writes the lists that threads run, and keeps them and their tables alive.

    A list is 64-bit words: for each task a kernel's address, the number of its arguments, and
    those; then a 0.
    """

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def words(self, job: Job) -> list[int]:
        """A job as part of a list."""
        addresses = jit.addresses(task.kernel for task in job)
        words = []
        for kernel, arguments in job:
            self._arrays += [x for x in arguments if type(x) is np.ndarray]
            words += [addresses[kernel], len(arguments)]
            words += [x.ctypes.data if type(x) is np.ndarray else x for x in arguments]
        return words

    def keep(self, words: list[int]) -> int:
        """The address of the list of these words."""
        self._arrays.append(np.array([*words, 0], np.int64))
        return self._arrays[-1].ctypes.data


def shares(size: int, count: int, unit: int = 1) -> list[range]:
    """At most `count` consecutive ranges. All but the last are equal, and a multiple of `unit`."""
    each = -(-size // (count * unit)) * unit
    return list(itertools.starmap(range, itertools.pairwise([*range(0, size, each), size])))
