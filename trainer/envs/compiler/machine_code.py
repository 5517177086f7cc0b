"""From LLVM to machine code, through a cache on disk.

The key is the LLVM itself, which is written anew from the source and the constants at every start.
So nothing in the cache can be stale.
"""

import contextlib
import ctypes
import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from trainer.system import host

OPTIMIZATION = 2  # as in -O2
_MAX_FILES = 256
_DIGEST_SIZE = hashlib.sha256().digest_size
_linking = threading.Lock()


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "rl-trainer", "environments")


class MachineCode:
    """A module, loaded. `step_all(job)` releases the GIL."""

    def __init__(self, text: str, addresses: dict[str, int]) -> None:
        machine = host.target_machine(OPTIMIZATION)
        inputs = llvmlite.__version__, OPTIMIZATION, host.description(), text
        path = cache_folder() / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.o"
        data = _read(path)
        self.was_cached = data is not None
        if data is None:
            data = _compile(text, machine)
            _write(path, data)
        with _linking:
            for name, address in addresses.items():
                llvm.add_symbol(name, address)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(data))
            self._engine.finalize_object()
            address = self._engine.get_function_address("step_all")
        self.step_all = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)


def _compile(text: str, machine: Any) -> bytes:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=OPTIMIZATION)
    options.loop_unrolling = True
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def _read(path: Path) -> bytes | None:
    """A file's code, unless it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[_DIGEST_SIZE:]
    return data if hashlib.sha256(data).digest() == stored[:_DIGEST_SIZE] else None


def _write(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):  # Without a cache, every start compiles.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        os.replace(file.name, path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MAX_FILES]:
            old.unlink()
