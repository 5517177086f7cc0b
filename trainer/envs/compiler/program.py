"""Compiled environments in memory: a row for each, and the one call that steps them all."""

import ctypes
import mmap
import struct
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.envs.compiler import garbage, rows, runtime
from trainer.envs.compiler.constants import Twins, address_of, own_attribute
from trainer.envs.compiler.facts import FieldKey
from trainer.envs.compiler.machine_code import MachineCode
from trainer.envs.compiler.memory import NoRoom, Pool, Reader, RowWriter, set_attribute
from trainer.envs.compiler.passes import Module
from trainer.envs.compiler.translator.context import Failure

_MIN_HEAP, _MAX_HEAP, _ALL_HEAPS = 2**21, 2**27, 2**31
_STAGGER = 4096 + 832  # keeps the rows' starts in different sets of the processor's cache
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

State = dict[FieldKey, Any]


def _maps_lazily() -> bool:
    """Whether memory can be mapped without being reserved, which on Windows it cannot."""
    return hasattr(mmap, "MAP_PRIVATE")


def first_heap_size(n_envs: int) -> int:
    """Only the pages that are used take memory, and those are few."""
    if not _maps_lazily():
        return _MIN_HEAP
    return min(max(_ALL_HEAPS // n_envs, _MIN_HEAP), _MAX_HEAP) // 4096 * 4096


class Program:
    """A module's machine code, its constants, and the state of every environment."""

    def __init__(self, module: Module, heap_size: int) -> None:
        self.module = module
        self.twins: list[Twins] = module.twins
        self.code = MachineCode(module.text, module.found.addresses)
        self.step_address = ctypes.cast(self.code.step_all, ctypes.c_void_p).value
        self._pool = Pool(module.found.pool, module.found.pool_size)
        self._state = module.facts.state
        self._job = np.zeros(runtime.JOB_WORDS, np.int64)
        self._job[runtime.N_ENVS] = len(self.twins)
        self._job[runtime.POOL] = self._pool.address
        self._job_address = address_of(self._job)
        self.allocate(heap_size)

    def allocate(self, heap_size: int) -> None:
        """Make empty rows, and one more for the copy of the watched one."""
        n_envs = len(self.twins)
        self.heap_size = heap_size
        self._row_size = rows.FIELDS + self._state.size + 2 * heap_size + _STAGGER
        flags: Any = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if _maps_lazily() else {}
        memory = mmap.mmap(-1, self._row_size * (n_envs + 1), **flags)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Huge pages would make every row cost 2 MB.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._memory = memoryview(memory)
        self._start = address_of(np.frombuffer(memory, np.uint8))
        self._job[runtime.ROWS] = self._start
        self._job[runtime.ROW_SIZE] = self._row_size
        self._job[runtime.SNAPSHOT] = self._start + self._row_size * n_envs

    def connect(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Give each port its [env, ...] array."""
        self._arrays = arrays  # which must stay alive
        self._ports = self.port_table(arrays, range(len(self.twins)))
        self._job[runtime.PORTS] = address_of(self._ports)

    def port_table(self, arrays: Mapping[str, np.ndarray], envs: range) -> np.ndarray:
        """Where the code finds each port, in arrays that have a row for each of `envs`."""
        table = np.zeros((len(self.module.found.ports), 2), np.int64)
        for name, place in self.module.found.ports.items():
            stride = arrays[name].strides[0]
            table[place] = address_of(arrays[name]) - envs.start * stride, stride
        return table

    def job(self, envs: range, ports: np.ndarray) -> np.ndarray:
        """The words with which the code steps only these environments."""
        job = self._job.copy()
        job[runtime.FIRST], job[runtime.N_ENVS] = envs.start, len(envs)
        job[runtime.PORTS] = address_of(ports)
        return job

    def watch(self, env: int) -> None:
        """Keep this environment's state from before each step. -1 is for none."""
        self._job[runtime.WATCHED] = env

    def step_all(self) -> int:
        """See `runtime._step_all`."""
        return self.code.step_all(self._job_address)

    # State

    def python_state(self, env: int) -> State:
        """The state as the environment's Python objects have it."""
        twins, fields = self.twins[env], self.module.facts.fields
        return {key: own_attribute(twins.own(fields[key][0]), key[1]) for key in self._state.fields}

    def set_python_state(self, env: int, state: State) -> None:
        twins, fields = self.twins[env], self.module.facts.fields
        for key, value in state.items():
            set_attribute(twins.own(fields[key][0]), key[1], value)

    def write(self, env: int) -> None:
        """Copy an environment's state from Python into its row. Raises Misfit or NoRoom."""
        offset = self._row_size * env
        heap = self._start + offset + rows.FIELDS + self._state.size
        limit = heap + self.heap_size
        writer = RowWriter(self.twins[env], self._pool, self.module.facts, heap, limit)
        fields = writer.pack_fields(self.python_state(env), self._state)
        used = writer.top - heap
        if 4 * used > self.heap_size:
            raise NoRoom
        header = {
            rows.TOP: writer.top,
            rows.LIMIT: limit,
            rows.HEAP: heap,
            rows.COLLECT_AT: writer.top + used + garbage.SLACK,
        }
        for place, address in header.items():
            struct.pack_into("q", self._memory, offset + place, address)
        self._memory[offset + rows.FIELDS : offset + rows.FIELDS + len(fields)] = fields

    def read(self, env: int, before_step: bool = False) -> State:
        """The state in an environment's row, or if it is watched, that before the latest step."""
        reader, base = self._reader(env, before_step)
        return reader.unpack_fields(self._state, base + rows.FIELDS)

    def read_field(self, env: int, key: FieldKey) -> Any:
        reader, base = self._reader(env, False)
        return reader.unpack(self._state.fields[key], base + rows.FIELDS + self._state.offset(key))

    def _reader(self, env: int, before_step: bool) -> tuple[Reader, int]:
        offset = self._row_size * (len(self.twins) if before_step else env)
        base = self._start + self._row_size * env
        return Reader(self._memory[offset:], base, self.twins[env], self._pool), base

    def failure(self, env: int) -> Failure:
        """Why an environment stopped."""
        index, *numbers = struct.unpack_from(
            "3q", self._memory, self._row_size * env + rows.FAILURE
        )
        failure = list(self.module.found.failures)[index]
        message = failure.message
        for number in numbers:
            message = message.replace("{}", str(number), 1)
        return failure._replace(message=message)
