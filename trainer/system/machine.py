"""The cores, memory and open files that this process may use, in a container or under SLURM too."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from pathlib import Path, PurePosixPath

if sys.platform != "win32":
    import resource

DEFAULT_THREAD_LIMIT = 8  # for torch in one run, and for a run among others
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def current_core() -> int:
    """The core that this thread is on. Linux only."""
    return _c_library().sched_getcpu()


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.PyDLL(None)


def usable_memory() -> int | None:
    """The bytes of memory that this process may use, or None where the system does not say."""
    limits = _soft_limit("RLIMIT_AS") + _soft_limit("RLIMIT_DATA")
    for group in _cgroups("memory"):
        limits += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=None)


def open_file_limit() -> int | None:
    """How many files this process may have open at once, or None if there is no limit."""
    return min(_soft_limit("RLIMIT_NOFILE"), default=None)


def free_file_handles() -> int:
    """How many more files this process may open."""
    limit = open_file_limit()
    return sys.maxsize if limit is None else limit - len(os.listdir("/dev/fd"))


def in_units(size: float) -> str:
    """A number of bytes, for a message."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _cgroups(controller: str) -> list[Path]:
    """The folders of every cgroup whose limits bind this process: its own, and those above it."""
    folders = [_CGROUP, _CGROUP / controller]
    try:
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return folders
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2, which has one tree for all
            folders += _groups_down_to(path, _CGROUP)
        elif controller in controllers.split(","):
            folders += _groups_down_to(path, _CGROUP / controller)
    return folders


def _groups_down_to(path: str, top: Path) -> list[Path]:
    """The folders from below `top` down to the cgroup of that path.

    A container may be told the host's path, although its `top` is somewhere along it.
    """
    parts = PurePosixPath(path).parts[1:]
    while parts and (".." in parts or not os.path.isdir(top.joinpath(*parts))):
        parts = parts[1:]
    return [top.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]


def _numbers(group: Path, *files: str) -> list[int]:
    """The integers in a cgroup's files; none if a file is missing or says 'max'."""
    try:
        return [int(word) for file in files for word in (group / file).read_text().split()]
    except (OSError, ValueError):
        return []


def _soft_limit(name: str) -> list[int]:
    """What `ulimit` allows of a resource; nothing if it sets no limit."""
    if sys.platform == "win32":
        return []
    limit, _ = resource.getrlimit(getattr(resource, name))
    return [] if limit == resource.RLIM_INFINITY else [limit]
