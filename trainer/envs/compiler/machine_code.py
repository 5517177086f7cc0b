"""From an environment's LLVM to machine code, through the cache on disk."""

import ctypes
import threading
from typing import Any

import llvmlite.binding as llvm

from trainer.system import host
from trainer.system.code_cache import CodeCache, key_of

OPTIMIZATION = 2  # as in -O2
CACHE = CodeCache("environments", max_files=256)
_linking = threading.Lock()


class MachineCode:
    """A module, loaded. `step_all(job)` releases the GIL."""

    def __init__(self, text: str, addresses: dict[str, int]) -> None:
        machine = host.target_machine(OPTIMIZATION)
        key = key_of(text, OPTIMIZATION)
        data = CACHE.read(key)
        self.was_cached = data is not None
        if data is None:
            data = _compile(text, machine)
            CACHE.write({key: data})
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
