"""Run a list again and again in machine code, with a row of some arrays for each turn."""

import numpy as np

from trainer.accelerate.compiler.arena import aligned_bytes
from trainer.accelerate.compiler.ir import Kernel
from trainer.accelerate.compiler.tasks import Task
from trainer.accelerate.compiler.threads import run_address

_MEMCPY = frozenset(["declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"])


def kernel_of(arguments: dict[str, str], body: str) -> Kernel:
    """A kernel whose body finds each argument, of the given type, under its name."""
    lines = ["entry:"]
    for number, (name, kind) in enumerate(arguments.items()):
        lines.append(f"  %{name}.at = getelementptr i64, ptr %arguments, i64 {number}")
        lines.append(f"  %{name} = load {kind}, ptr %{name}.at")
    return Kernel("\n".join(lines) + body, _MEMCPY)


_REPEAT = kernel_of(
    {"run": "ptr", "list": "ptr", "turn": "ptr", "end": "ptr", "halt": "ptr"},
    """
  br label %test
test:
  %now = load i64, ptr %turn
  %last = load i64, ptr %end
  %halted = load i64, ptr %halt
  %has_turns = icmp slt i64 %now, %last
  %is_free = icmp eq i64 %halted, 0
  %goes_on = and i1 %has_turns, %is_free
  br i1 %goes_on, label %again, label %done
again:
  call void %run(ptr %list)
  br label %test
done:
  ret void""",
)

_ADVANCE = kernel_of(
    {"turn": "ptr"},
    """
  %now = load i64, ptr %turn
  %next = add i64 %now, 1
  store i64 %next, ptr %turn
  ret void""",
)

_COPY = kernel_of(
    {"source": "ptr", "target": "ptr", "turn": "ptr"}
    | {"source_step": "i64", "target_step": "i64", "bytes": "i64"},
    """
  %now = load i64, ptr %turn
  %source_offset = mul i64 %now, %source_step
  %target_offset = mul i64 %now, %target_step
  %from = getelementptr i8, ptr %source, i64 %source_offset
  %to = getelementptr i8, ptr %target, i64 %target_offset
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret void""",
)

_COPY_FLAGGED = kernel_of(
    {"source": "ptr", "target": "ptr", "turn": "ptr", "first": "ptr", "second": "ptr"}
    | {"target_step": "i64", "rows": "i64", "bytes": "i64"},
    """
  %now = load i64, ptr %turn
  %target_offset = mul i64 %now, %target_step
  %start = getelementptr i8, ptr %target, i64 %target_offset
  br label %look
look:
  %row = phi i64 [0, %entry], [%following, %next]
  %first_at = getelementptr i8, ptr %first, i64 %row
  %second_at = getelementptr i8, ptr %second, i64 %row
  %one = load i8, ptr %first_at
  %other = load i8, ptr %second_at
  %either = or i8 %one, %other
  %is_flagged = icmp ne i8 %either, 0
  br i1 %is_flagged, label %copy, label %next
copy:
  %offset = mul i64 %row, %bytes
  %from = getelementptr i8, ptr %source, i64 %offset
  %to = getelementptr i8, ptr %start, i64 %offset
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %next
next:
  %following = add i64 %row, 1
  %is_done = icmp eq i64 %following, %rows
  br i1 %is_done, label %done, label %look
done:
  ret void""",
)


class Turns:
    """A counter of turns, and the tasks that follow it. All arrays must be dense.

    An array with one axis more than its counterpart has a row for each turn.
    """

    def __init__(self) -> None:
        self._words = aligned_bytes(24).view(np.int64)
        self._turn, self._end, self.halt = (self._words[n : n + 1] for n in range(3))

    @property
    def taken(self) -> int:
        return self._turn.item()

    def start(self, turns: int) -> None:
        self._words[:] = 0, turns, 0

    def repeat(self, address: int) -> Task:
        """Run a list until it has advanced through all the turns, or has set `halt`."""
        return Task(_REPEAT, [run_address(), address, self._turn, self._end, self.halt])

    def advance(self) -> Task:
        return Task(_ADVANCE, [self._turn])

    def copy(self, source: np.ndarray, target: np.ndarray) -> Task:
        size = min(source.nbytes, target.nbytes)
        steps = size * (source.ndim > target.ndim), size * (target.ndim > source.ndim)
        return Task(_COPY, [source, target, self._turn, *steps, size])

    def copy_flagged(
        self, source: np.ndarray, target: np.ndarray, flags: tuple[np.ndarray, np.ndarray]
    ) -> Task:
        """Copy the rows of `source` that have either flag."""
        step, rows = source.nbytes * (target.ndim > source.ndim), len(source)
        arguments = [source, target, self._turn, *flags, step, rows, source.nbytes // rows]
        return Task(_COPY_FLAGGED, arguments)
