"""This machine's processor, as LLVM describes it to both of our compilers."""

import functools
from typing import Any

import llvmlite.binding as llvm


def features() -> str:
    """Such as '+avx,+avx2,-avx512f'."""
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # where LLVM cannot tell, the processor's name implies them
        return ""


@functools.cache
def description() -> tuple[str, str, str]:
    """All that machine code depends on: the platform, the processor's name and its features."""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features()


def target_machine(optimization: int) -> Any:
    """LLVM's generator of code for this processor. `optimization` is as in -O2."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, flags = description()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, flags, opt=optimization, jit=True)
