"""Run lists of tasks, with helper threads that wait in compiled code and never need the GIL.

A helper has a mailbox, which holds 0, a list's address, or 1 while it runs that list. The caller
takes back whatever no helper has started, so one that is asleep or has lost its core costs little,
and none is ever needed.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.ir import Kernel
from trainer.accelerate.compiler.tasks import Lists

_WORDS = 16  # for each helper, so that no two share a cache line: mailbox, is asleep, lock
_SPINS_BEFORE_SLEEP = 40_000  # about a millisecond, after which workers have the cores
_SPINS_BEFORE_YIELD = 64


def _address(function: Any) -> str:
    return f"inttoptr (i64 {ctypes.cast(function, ctypes.c_void_p).value} to ptr)"


def _kernel(body: str) -> Kernel:
    """Fills in the addresses of the system's functions, and the processor's hint for waiting."""
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    pause = "void @llvm.x86.sse2.pause()" if jit.is_x86() else "void @llvm.donothing()"
    text = body.format(
        pause=f"call {pause}",
        give_way=f"call i32 {_address(give_way)}()",
        acquire=_address(ctypes.pythonapi.PyThread_acquire_lock),
        release=_address(ctypes.pythonapi.PyThread_release_lock),
        run=f"inttoptr (i64 {jit.addresses([_RUN])[_RUN]} to ptr)",
        words=_WORDS,
        patience=_SPINS_BEFORE_SLEEP,
        yield_mask=_SPINS_BEFORE_YIELD - 1,
    )
    return Kernel(text, frozenset([f"declare {pause}"]))


_RUN = Kernel(
    """entry:
  br label %next
next:
  %task = phi ptr [%arguments, %entry], [%following, %call]
  %kernel = load ptr, ptr %task
  %is_end = icmp eq ptr %kernel, null
  br i1 %is_end, label %end, label %call
call:
  %count_at = getelementptr i64, ptr %task, i64 1
  %count = load i64, ptr %count_at
  %own = getelementptr i64, ptr %task, i64 2
  call void %kernel(ptr %own)
  %following = getelementptr i64, ptr %own, i64 %count
  br label %next
end:
  ret void""",
    frozenset(),
)

# Its arguments are the address of _RUN, a list, and the bits of x86's control word that it sets.
_FLUSH_BITS = 0x8040  # denormal results become zero, and so do denormal operands
_WITH_DENORMALS = """entry:
  %run = load ptr, ptr %arguments
  %list_at = getelementptr i64, ptr %arguments, i64 1
  %list = load ptr, ptr %list_at
  {enter}
  call void %run(ptr %list)
  {leave}
  ret void"""
_ENTER_MODE = f"""%old = alloca i32
  %new = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %old)
  %bits_at = getelementptr i64, ptr %arguments, i64 2
  %bits = load i32, ptr %bits_at
  %before = load i32, ptr %old
  %others = and i32 %before, {~_FLUSH_BITS}
  %mode = or i32 %others, %bits
  store i32 %mode, ptr %new
  call void @llvm.x86.sse.ldmxcsr(ptr %new)"""
_LEAVE_MODE = "call void @llvm.x86.sse.ldmxcsr(ptr %old)"

# Its arguments are the address of a fault word, then those of lists, then a 0.
_RUN_UNTIL_FAULT = """entry:
  %fault_at = load ptr, ptr %arguments
  br label %next
next:
  %last = phi ptr [%arguments, %entry], [%list_at, %call]
  %list_at = getelementptr i64, ptr %last, i64 1
  %list = load ptr, ptr %list_at
  %is_end = icmp eq ptr %list, null
  br i1 %is_end, label %end, label %call
call:
  call void {run}(ptr %list)
  %fault = load i64, ptr %fault_at
  %is_fine = icmp eq i64 %fault, 0
  br i1 %is_fine, label %next, label %end
end:
  ret void"""

# The arguments of these two are a mailbox and a list.
_OFFER = """entry:
  %mailbox = load ptr, ptr %arguments
  %list_at = getelementptr i64, ptr %arguments, i64 1
  %list = load i64, ptr %list_at
  store atomic i64 %list, ptr %mailbox release, align 8
  %asleep_at = getelementptr i64, ptr %mailbox, i64 8
  %asleep = load atomic i64, ptr %asleep_at acquire, align 8
  %is_awake = icmp eq i64 %asleep, 0
  br i1 %is_awake, label %end, label %wake
wake:
  store atomic i64 0, ptr %asleep_at release, align 8
  %lock_at = getelementptr i64, ptr %mailbox, i64 9
  %lock = load ptr, ptr %lock_at
  call void {release}(ptr %lock)
  br label %end
end:
  ret void"""

_COLLECT = """entry:
  %mailbox = load ptr, ptr %arguments
  %list_at = getelementptr i64, ptr %arguments, i64 1
  %list = load i64, ptr %list_at
  %outcome = cmpxchg ptr %mailbox, i64 %list, i64 0 acq_rel acquire
  %is_untouched = extractvalue {{i64, i1}} %outcome, 1
  br i1 %is_untouched, label %run, label %look
run:
  %pointer = inttoptr i64 %list to ptr
  call void {run}(ptr %pointer)
  ret void
look:
  %spins = phi i64 [0, %entry], [%more, %wait], [%more, %give_way]
  %state = load atomic i64, ptr %mailbox acquire, align 8
  %is_done = icmp eq i64 %state, 0
  br i1 %is_done, label %end, label %wait
wait:
  {pause}
  %more = add i64 %spins, 1
  %phase = and i64 %more, {yield_mask}
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %give_way, label %look
give_way:
  {give_way}
  br label %look
end:
  ret void"""

# Its argument is its mailbox. An offer made just as it falls asleep is taken back by the caller.
_HELP = """entry:
  %mailbox = load ptr, ptr %arguments
  br label %look
look:
  %spins = phi i64 [0, %entry], [0, %claim], [0, %run], [0, %sleep],
                   [%more, %wait], [%more, %give_way]
  %list = load atomic i64, ptr %mailbox monotonic, align 8
  %is_empty = icmp eq i64 %list, 0
  br i1 %is_empty, label %wait, label %claim
claim:
  %outcome = cmpxchg ptr %mailbox, i64 %list, i64 1 acq_rel acquire
  %is_ours = extractvalue {{i64, i1}} %outcome, 1
  br i1 %is_ours, label %run, label %look
run:
  %pointer = inttoptr i64 %list to ptr
  call void {run}(ptr %pointer)
  store atomic i64 0, ptr %mailbox release, align 8
  br label %look
wait:
  {pause}
  %more = add i64 %spins, 1
  %phase = and i64 %more, {yield_mask}
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %give_way, label %look
give_way:
  {give_way}
  %is_idle = icmp ugt i64 %more, {patience}
  br i1 %is_idle, label %sleep, label %look
sleep:
  %asleep_at = getelementptr i64, ptr %mailbox, i64 8
  store atomic i64 1, ptr %asleep_at release, align 8
  %lock_at = getelementptr i64, ptr %mailbox, i64 9
  %lock = load ptr, ptr %lock_at
  call i32 {acquire}(ptr %lock, i32 1)
  br label %look"""


def address_of(kernel: Kernel) -> int:
    return jit.addresses([kernel])[kernel]


@functools.cache
def run_address() -> int:
    """The address of the kernel that runs a list, for kernels that call it."""
    return address_of(_RUN)


@functools.cache
def runner() -> Callable[[int], None]:
    """Takes the address of a list. Calling it releases the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run_address())


def until_fault(fault: int, lists: Sequence[int]) -> list[int]:
    """The words that run several lists, until one leaves a fault word other than 0."""
    return [address_of(_kernel(_RUN_UNTIL_FAULT)), len(lists) + 2, fault, *lists, 0]


def with_denormals(address: int, flushed: bool) -> list[int]:
    """The words that run a list with denormal numbers flushed to zero, or not, in its thread.

    Adam's moments for dead units decay through the denormal range, where x86 is many times slower.
    Environments must not see that mode. Other processors are left as they are.
    """
    return [address_of(_mode_kernel()), 3, run_address(), address, _FLUSH_BITS * flushed]


@functools.cache
def _mode_kernel() -> Kernel:
    if not jit.is_x86():
        return Kernel(_WITH_DENORMALS.format(enter="", leave=""), frozenset())
    names = (f"declare void @llvm.x86.sse.{name}(ptr)" for name in ("stmxcsr", "ldmxcsr"))
    return Kernel(_WITH_DENORMALS.format(enter=_ENTER_MODE, leave=_LEAVE_MODE), frozenset(names))


class Helpers:
    """Shared by all programs. Only one at a time may use them, holding `in_use`."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._offer, self._collect, self._help = map(_kernel, (_OFFER, _COLLECT, _HELP))
        self._mailboxes: list[np.ndarray] = []
        self._lists = Lists()

    def share(self, lists: Sequence[int]) -> tuple[list[int], list[int]]:
        """The words that offer these lists to helpers, and those that see them done."""
        while len(self._mailboxes) < len(lists):
            self._start()
        table = jit.addresses([self._offer, self._collect])
        pairs = [(box.ctypes.data, one) for box, one in zip(self._mailboxes, lists, strict=False)]
        offer, collect = (
            [word for pair in pairs for word in (table[kernel], 2, *pair)]
            for kernel in (self._offer, self._collect)
        )
        return offer, collect

    def _start(self) -> None:
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        self._mailboxes.append(mailbox := np.zeros(_WORDS, np.uint64))
        mailbox[9], keep = new_lock(), self._lists.keep
        serving = keep([address_of(self._help), 1, mailbox.ctypes.data])
        forever = keep(with_denormals(serving, flushed=True))
        threading.Thread(target=runner(), args=[forever], name="replay", daemon=True).start()


@functools.cache
def helpers() -> Helpers:
    return Helpers()
