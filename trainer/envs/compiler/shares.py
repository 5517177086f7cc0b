"""Stretches of compiled environments: each thread acts, steps and records, with no Python."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trainer.accelerate.compiler.arena import aligned_bytes
from trainer.accelerate.compiler.repeating import kernel_of
from trainer.accelerate.compiler.tasks import Lists, Task, shares
from trainer.accelerate.compiler.threads import helpers, run_address, runner, with_denormals
from trainer.envs.compiler import runtime
from trainer.envs.compiler.program import Program
from trainer.envs.vector.buffers import Buffers
from trainer.envs.vector.share import Share
from trainer.envs.vector.stretch import LAST_INFO, Arrays, Orders, Piece, PortablePolicy, named

# It steps the environments, and unless one has failed, runs a list. It halts the stretch where
# Python is needed: at a failure, a crowded heap, or the end that `ends` is told to watch for.
_STEP = kernel_of(
    dict.fromkeys(["step_all", "job", "run", "list", "result", "halt", "ends"], "ptr"),
    f"""
  %outcome = call i64 %step_all(ptr %job)
  store i64 %outcome, ptr %result
  %truncated_at = getelementptr i64, ptr %ends, i64 1
  %first = load ptr, ptr %ends
  %second = load ptr, ptr %truncated_at
  %terminated = load i8, ptr %first
  %truncated = load i8, ptr %second
  %either = or i8 %terminated, %truncated
  %has_ended = icmp ne i8 %either, 0
  %is_unusual = icmp uge i64 %outcome, {runtime.CROWDED}
  %halts = or i1 %has_ended, %is_unusual
  %word = zext i1 %halts to i64
  store i64 %word, ptr %halt
  %has_failed = icmp slt i64 %outcome, 0
  br i1 %has_failed, label %done, label %record
record:
  call void %run(ptr %list)
  br label %done
done:
  ret void""",
)
_NEVER = np.zeros(1, bool)


class CompiledShare:
    """One thread's environments. Its buffers are its own, and share no line of the cache."""

    def __init__(
        self,
        program: Program,
        policy: PortablePolicy,
        envs: range,
        whole: Buffers,
        other_ports: Mapping[str, np.ndarray],
    ) -> None:
        self.envs = envs
        self._program = program
        rows = slice(envs.start, envs.stop)
        self._whole = {name: array[rows] for name, array in whole.arrays.items()}
        sizes = whole.spec, len(envs), list(whole.info)
        self._own = Buffers(*sizes, memory=aligned_bytes(Buffers.size(*sizes))).arrays
        ports = program.module.found.ports
        self._numbers = {k: np.full(len(envs), math.nan) for k in ports if k.startswith(LAST_INFO)}
        arrays: Arrays = self._own | self._numbers
        self._share = share = Share(policy, envs, arrays)
        self._ports = program.port_table(
            {k: x[rows] for k, x in other_ports.items()} | arrays, envs
        )
        self._job = np.zeros(runtime.JOB_WORDS, np.int64)
        self._result = aligned_bytes(8).view(np.int64)
        self._ends = np.zeros(2, np.int64)

        lists, turns = share.lists, share.turns
        forget = [turns.copy(x.copy(), x) for x in self._numbers.values()]
        recording = run_address(), lists.keep(share.recording)
        outcome = self._result, turns.halt, self._ends
        step = Task(_STEP, [program.step_address, self._job, *recording, *outcome])
        each_step = lists.keep(share.acting + lists.words([*forget, step]))
        self.words = with_denormals(lists.keep(lists.words([turns.repeat(each_step)])), False)

    @property
    def result(self) -> int:
        """What `step_all` returned for the latest step."""
        return self._result.item()

    def start(self, orders: Orders, halts_for: int | None) -> None:
        """Get ready to run. It halts where the episode of environment `halts_for` ends."""
        self._share.start(orders)
        self._job[:] = self._program.job(self.envs, self._ports)
        for name, array in self._own.items():
            array[...] = self._whole[name]
        flags = [_NEVER, _NEVER]
        if halts_for is not None and halts_for in self.envs:
            row = self.envs.index(halts_for)
            flags = [self._own[name][row:] for name in ("terminated", "truncated")]
        self._ends[:] = [array.ctypes.data for array in flags]

    def finish(self) -> Piece:
        """The steps that it took. The latest is left in the backend's buffers."""
        for name, array in self._own.items():
            self._whole[name][...] = array
        return self._share.piece()

    def last_info(self, env: int) -> dict[str, float]:
        """The numbers in the info of the latest step, if it ended this environment's episode."""
        numbers = named(self._numbers, LAST_INFO)
        found = {key: array.item(self.envs.index(env)) for key, array in numbers.items()}
        return {key: number for key, number in found.items() if not math.isnan(number)}


def thread_shares(policy: PortablePolicy) -> list[range]:
    """Each thread's environments, which are whole chunks of the policy's."""
    return shares(policy.n_envs, policy.max_threads, unit=policy.n_envs // policy.code.chunks)


def run_together(started: Sequence[CompiledShare]) -> None:
    """Run each share in a thread of its own."""
    lists = Lists()
    own, *others = (share.words for share in started)
    with helpers().in_use:
        offer, collect = helpers().share([*map(lists.keep, others)])
        runner()(lists.keep(offer + own + collect))
