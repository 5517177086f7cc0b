"""The peak memory of a process and its descendants, from Linux's own records."""

import contextlib
import re
from pathlib import Path

import psutil


def peak_megabytes(pid: int) -> float | None:
    """None on other systems. Nothing is sampled, so the run is not disturbed.

    Memory that the processes share counts once. So do mapped libraries, in full: their
    proportional size would shrink with every other contender that is waiting for its turn.
    """
    if not Path(f"/proc/{pid}/smaps_rollup").exists():
        return None
    root, records = psutil.Process(pid), []
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(OSError):  # it has just ended
            files = (Path(f"/proc/{process.pid}/{name}") for name in ("status", "smaps_rollup"))
            text = "".join(file.read_text() for file in files)
            records.append({k: int(size) for k, size in re.findall(r"(\w+):\s+(\d+) kB", text)})
    own = sum(record.get("Pss_Anon", 0) + record.get("Pss_Shmem", 0) for record in records)
    libraries = max(record.get("RssFile", 0) for record in records)
    since_freed = max(record.get("VmHWM", 0) - record.get("VmRSS", 0) for record in records)
    return (own + libraries + since_freed) * 1024 / 1e6
