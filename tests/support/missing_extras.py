"""A test that fails for want of an extra which is not installed is skipped instead."""

import importlib.util
import re

import pytest

# requirements*.txt leave these out where they have no wheel.
_MAY_LACK_A_WHEEL = "ale_py envpool h5py mpe2 onnxruntime pettingzoo ray".split()
ABSENT = [name for name in _MAY_LACK_A_WHEEL if importlib.util.find_spec(name) is None]


def reason_to_skip(output):
    """If an error in this output is that one of those is absent, a few words that say so."""
    for name in re.findall(r"(?:No module named '|needs the package )(\w+)", output):
        if name in ABSENT:
            return f"{name} is not installed, as it has no wheel here"
    return None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _excused((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _excused((yield))


def _excused(report):
    if report.failed and (reason := reason_to_skip(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, reason)
    return report
