"""The cache of machine code, and the kernels that go through it."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.ir import Kernel
from trainer.system import host
from trainer.system.code_cache import CodeCache, key_of

# Takes numbers, and prints what their kernels store, and whether it compiled any.
_PROCESS = """
import ctypes, sys
from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.ir import Kernel

kernels = [Kernel(f"store i64 {n}, ptr %arguments\\nret void", frozenset()) for n in sys.argv[1:]]
table, word = jit.addresses(kernels), ctypes.c_int64()
for kernel in kernels:
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(table[kernel])(ctypes.byref(word))
    print(word.value)
print("compiled" if jit._machine.cache_info().currsize else "cached")
assert not {"torch", "numba"} & set(sys.modules)
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def start(*numbers):
    command = [sys.executable, "-c", _PROCESS, *map(str, numbers)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])


def printed(process):
    out, _ = process.communicate()
    assert process.returncode == 0
    return out.decode().split()


def stored_by(body):
    kernel, word = Kernel(f"{body}\nret void", frozenset()), ctypes.c_int64()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(jit.addresses([kernel])[kernel])(ctypes.byref(word))
    return word.value


def test_processes_fill_the_cache_at_once_and_a_later_one_compiles_nothing():
    for process in [start(1, 2, 3), start(1, 2, 3)]:
        assert printed(process)[:3] == ["1", "2", "3"]
    assert len(os.listdir(jit.CACHE.folder)) == 3
    assert printed(start(3, 1)) == ["3", "1", "cached"]


def test_a_kernel_that_holds_an_address_is_not_stored():
    source = ctypes.c_int64(7)
    pointer = f"inttoptr (i64 {ctypes.addressof(source)} to ptr)"
    assert stored_by(f"%seven = load i64, ptr {pointer}\nstore i64 %seven, ptr %arguments") == 7
    assert not jit.CACHE.folder.exists()


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "cache").touch()
    assert stored_by("store i64 8675309, ptr %arguments") == 8675309


def test_the_key_changes_with_all_that_code_depends_on(monkeypatch):
    keys = {key_of("a", 2), key_of("b", 2), key_of("a", 0)}
    monkeypatch.setattr(host, "description", lambda: ("another", "processor", ""))
    keys.add(key_of("a", 2))
    monkeypatch.setattr("llvmlite.__version__", "another")
    assert len(keys | {key_of("a", 2)}) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda own, other: b"", lambda own, other: own[:-1] + b"!", lambda own, other: other],
    ids=["empty", "changed", "another's"],
)
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(damage):
    cache = CodeCache("test", max_files=8)
    cache.write({"own": b"code", "other": b"more code"})
    own, other = cache.folder / "own.o", cache.folder / "other.o"
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert cache.read("own") is None
    cache.write({"own": b"code"})
    assert cache.read("own") == b"code"


def test_a_full_cache_loses_its_oldest_files():
    cache = CodeCache("test", max_files=4)
    for age in (40, 30, 20, 10):
        cache.write({str(age): b"code"})
        os.utime(cache.folder / f"{age}.o", (0, 100 - age))
    assert len(os.listdir(cache.folder)) == 4
    cache.write({"new": b"code"})
    assert sorted(os.listdir(cache.folder)) == ["10.o", "20.o", "new.o"]
