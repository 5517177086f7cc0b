"""The cores and memory that this process may use, in a container too."""

import contextlib
import math
import os
from pathlib import Path

DEFAULT_THREAD_LIMIT = 8  # for one run's networks
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota and quota[0] > 0 else cores


def usable_memory() -> int | None:
    """The bytes of memory that this process may use, or None where the system does not say."""
    limits = _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes")
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=None)


def _numbers(*files: str) -> list[int]:
    """The integers in cgroup files; none if a file is missing or says 'max'."""
    try:
        return [int(word) for file in files for word in (_CGROUP / file).read_text().split()]
    except (OSError, ValueError):
        return []
