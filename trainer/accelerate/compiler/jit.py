"""Compile kernels for this processor, each once in a process."""

import functools
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from trainer.accelerate.compiler.ir import Kernel
from trainer.system import host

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
    """Compiles those that are new. The table also holds all earlier ones."""
    with _compiling:
        new = dict.fromkeys(kernel for kernel in kernels if kernel not in _addresses)
        names = {kernel: f"kernel{number}" for number, kernel in enumerate(new, len(_addresses))}
        if names:
            lines = sorted({line for kernel in names for line in kernel.declarations})
            lines += [
                f"define void @{name}(ptr noalias %arguments) nounwind {{\n{kernel.body}\n}}"
                for kernel, name in names.items()
            ]
            module = llvm.parse_assembly("\n".join(lines))
            module.verify()
            _engine().add_module(module)
            _engine().finalize_object()
            _addresses.update(
                {k: _engine().get_function_address(name) for k, name in names.items()}
            )
    return _addresses


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), host.target_machine(2))
