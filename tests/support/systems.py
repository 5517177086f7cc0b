"""Marks for tests of what only some operating systems, or versions of torch, have."""

import sys

import pytest
import torch

# Before 2.9 torch has no Muon, and arguments such as `alpha` take no stand-in for a number.
IS_OLD_TORCH = torch.__version__ < "2.9"

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")
needs_muon = pytest.mark.skipif(IS_OLD_TORCH, reason="torch 2.9 added Muon")
