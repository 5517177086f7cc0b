"""Compile kernels for this processor, each once: later runs and workers find them on disk."""

import functools
import re
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from trainer.accelerate.compiler.ir import Kernel
from trainer.system import host
from trainer.system.code_cache import CodeCache, key_of

CACHE = CodeCache("kernels", max_files=8192)
_OPTIMIZATION = 2  # as in -O2
# A kernel that holds an address is of no use to another process, and stays out of the cache.
_ADDRESS = re.compile(r"inttoptr \(i64 \d")
_addresses: dict[Kernel, int] = {}
_compiling = threading.Lock()


class Processor(NamedTuple):
    lanes: int  # float32s in a vector register
    registers: int


@functools.cache
def processor() -> Processor:
    features = host.features().split(",")
    if "+avx512f" in features:
        return Processor(16, 32)
    return Processor(8, 16) if "+avx" in features else Processor(4, 16 if is_x86() else 32)


def is_x86() -> bool:
    return llvm.get_process_triple().startswith("x86")


def addresses(kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """The kernels' addresses, once those that are new are loaded. It holds all earlier ones too."""
    with _compiling:
        new = dict.fromkeys(kernel for kernel in kernels if kernel not in _addresses)
        if new:
            _load(new)
    return _addresses


def _load(kernels: Iterable[Kernel]) -> None:
    """Each kernel is cached by itself, so that it is found whichever others it comes with."""
    keys = {kernel: key_of(_module(kernel, ""), _OPTIMIZATION) for kernel in kernels}
    codes, to_store = [], {}
    for kernel, key in keys.items():
        code = CACHE.read(key)
        if code is None:
            code = _compile(_module(kernel, key))
            if not _ADDRESS.search(kernel.body):
                to_store[key] = code
        codes.append(code)
    if to_store:
        CACHE.write(to_store)
    engine = _engine()
    for code in codes:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    for kernel, key in keys.items():
        _addresses[kernel] = engine.get_function_address(f"kernel{key}")


def _module(kernel: Kernel, suffix: str) -> str:
    """The LLVM of a kernel, as a function whose name ends with `suffix`."""
    function = f"define void @kernel{suffix}(ptr noalias %arguments) nounwind {{\n{kernel.body}\n}}"
    return "\n".join([*sorted(kernel.declarations), function])


def _compile(text: str) -> bytes:
    machine = _machine()
    module = llvm.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    return machine.emit_object(module)


@functools.cache
def _machine() -> Any:
    return host.target_machine(_OPTIMIZATION)


@functools.cache
def _engine() -> Any:
    """What holds the loaded code. It takes a target machine for its own."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), host.target_machine(_OPTIMIZATION))
