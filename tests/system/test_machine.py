"""The limits that a process finds, in cgroup trees that are laid out as on real machines."""

import os

import pytest

from support.systems import needs_linux
from trainer.system import machine

resource = pytest.importorskip("resource")
pytestmark = needs_linux

GB = 10**9
NO_LIMIT_V1 = 9223372036854771712
JOB = "slurm/uid_7/job_42"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        pytest.param(
            f"0::/{JOB}/step_0",
            {
                f"{JOB}/memory.max": 2 * GB,
                f"{JOB}/cpu.max": "800000 100000",
                f"{JOB}/step_0/memory.max": "max",
                f"{JOB}/step_0/cpu.max": "250000 100000",
                "slurm/memory.max": 9 * GB,
                "slurm/cpu.max": "max 100000",
                "slurm/uid_7/job_43/memory.max": GB,
            },
            id="SLURM, version 2",
        ),
        pytest.param(
            f"5:memory:/{JOB}/step_0\n3:cpu,cpuacct:/a:b\n2:cpuset:/other\n0::/",
            {
                "memory/memory.limit_in_bytes": NO_LIMIT_V1,
                f"memory/{JOB}/memory.limit_in_bytes": 2 * GB,
                f"memory/{JOB}/step_0/memory.limit_in_bytes": NO_LIMIT_V1,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100_000,
                "cpu/a:b/cpu.cfs_quota_us": 300_000,
                "cpu/a:b/cpu.cfs_period_us": 100_000,
                "cpu/other/cpu.cfs_quota_us": 100_000,
                "cpu/other/cpu.cfs_period_us": 100_000,
            },
            id="SLURM, version 1",
        ),
        pytest.param("0::/", {"memory.max": 2 * GB, "cpu.max": "300000 100000"}, id="container"),
        pytest.param(
            "5:memory:/docker/f00d/job\n3:cpu:/docker/f00d",
            {
                "memory/memory.limit_in_bytes": 4 * GB,
                "memory/job/memory.limit_in_bytes": 2 * GB,
                "cpu/cpu.cfs_quota_us": 300_000,
                "cpu/cpu.cfs_period_us": 100_000,
            },
            id="container that is told the host's path",
        ),
    ],
)
def test_the_tightest_limit_on_the_way_to_its_own_cgroup_counts(
    membership, files, tmp_path, monkeypatch
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    (tmp_path / "membership").write_text(membership + "\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (machine.usable_memory(), machine.usable_cores()) == (2 * GB, 3)


def test_without_cgroups_the_machine_and_ulimit_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "missing")
    assert machine.usable_cores() == len(os.sched_getaffinity(0))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert machine.usable_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (GB, 2 * GB))
    assert machine.usable_memory() == GB
