"""Marks for tests of what only some operating systems have."""

import sys

import pytest

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")
