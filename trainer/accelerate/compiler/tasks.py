"""The units in which compiled work is handed to threads."""

import itertools
from typing import Any, NamedTuple

from trainer.accelerate.compiler.ir import Kernel


class Task(NamedTuple):
    kernel: Kernel
    arguments: list[Any]  # addresses and counts, and tables, which it gets by address


Job = list[Task]  # one thread runs these in order


def shares(size: int, count: int, unit: int = 1) -> list[range]:
    """At most `count` consecutive ranges. All but the last are equal, and a multiple of `unit`."""
    each = -(-size // (count * unit)) * unit
    return list(itertools.starmap(range, itertools.pairwise([*range(0, size, each), size])))
