"""One way through a function, compiled: a script for its Python, and a replay for its tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainer.accelerate.arguments import buffers_of, rows_of
from trainer.accelerate.checking import MismatchError, checked_run
from trainer.accelerate.compiler.program import Program
from trainer.accelerate.compiler.splitting import Rows
from trainer.accelerate.looping import Loop
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.replay import compiled_replay, cuda_replay
from trainer.accelerate.trace import Arguments, Trace

_LONGEST_UNCHECKED = 65_536  # calls


class Variant:
    """What a traced call did, to be done again whenever the script's guards hold.

    Making it repeats the traced call's tensor work, and `first_result` is that call's result.
    """

    def __init__(
        self, trace: Trace, arguments: Arguments, max_threads: int, rows: Rows | None
    ) -> None:
        recording, script = trace.recording, trace.state.script
        if recording.device == "cpu":
            self.replay = compiled_replay(recording, max_threads, rows or rows_of(arguments))
        else:
            self.replay = cuda_replay(recording)
        self.first_result = checked_run(self.replay, recording, trace.names)

        self.arguments = arguments
        self.calls = 1
        self.next_check = 4
        self.ran_users_code = trace.ran_users_code
        self.object_at = trace.state.object_at
        self._buffers = buffers_of(arguments)
        self._program = recording.program()
        self._positions = list(trace.variables)
        self._constants = self._constants_of(trace, recording.scalars)
        self._scalars = [(scalar, recording.memory[scalar.storage]) for scalar in recording.scalars]
        inputs = {id(memory): (own, memory) for own, memory in self._scalars if own.variable}
        for scalar, memory in inputs.values():
            fill = memory.numpy().fill if memory.is_cpu else memory.fill_
            script.act(f"{script.constant(fill)}({scalar.variable})")
        self._gradients = trace.tensors.gradients.install()
        self.has_actions = bool(script.actions or trace.variables)
        # Whether its calls are all alike, whatever its caller counts between them.
        self.is_uniform = not (self.has_actions or script.follows_numbers)
        self.script = script
        self.run_script = script.compile(list(trace.variables.values()))

    @functools.cached_property
    def loop(self) -> Loop | None:
        """What makes many of its calls at once, if that can be done."""
        return Loop.of(self.replay, self._buffers) if self.is_uniform else None

    @property
    def unchecked_calls(self) -> int:
        """How many calls may be made before the next one that is checked."""
        return self.next_check - self.calls - 1

    def fill(self, data: Sequence[Any]) -> None:
        """Take a call's arguments."""
        for buffer, array in zip(self._buffers, data, strict=True):
            buffer[...] = array

    def finish(self, numbers: Sequence[Any]) -> Any:
        """Do the tensor work of a call whose script has run and returned these numbers."""
        self.calls += 1
        return self._with_numbers(self.replay(), numbers) if numbers else self.replay()

    def check(self, trace: Trace) -> Any:
        """Do the tensor work of a traced call again, and hold the two against each other.

        The replay's result is the one that is used, so the timing of checks changes no result.
        """
        recording = trace.recording
        self.calls += 1
        self.next_check += min(3 * self.calls, _LONGEST_UNCHECKED)
        scalars = [own for own, _ in self._scalars]
        if recording.program() != self._program or (
            self._constants_of(trace, scalars) != self._constants
        ):
            raise MismatchError(
                "in what it computes: it depends on something that cannot be watched, and calls "
                "since the last check may have used an old value (pass that as an argument)"
            )
        for (own, memory), scalar in zip(self._scalars, recording.scalars, strict=True):
            if own.variable:
                memory.fill_(scalar.value)
        result = checked_run(self.replay, recording, trace.names)
        for gradient in self._gradients:
            gradient.hand_out()
        returned = leaves(recording.returned)
        return self._with_numbers(result, [returned[position] for position in self._positions])

    def listing(self) -> str:
        """What is compared before each call, and the steps that follow."""
        lines = ["unchanged:", *(f"  {subject}" for subject in self.script.subjects())]
        lines.append(f"statements in Python: {len(self.script.actions)}")
        program = self.replay.run
        lines.append(program.listing() if isinstance(program, Program) else "no compiled steps")
        return "\n".join(lines)

    def _constants_of(self, trace: Trace, own_scalars: Sequence[Any]) -> str:
        """The numbers of a traced call that this variant takes to be fixed."""
        scalars = zip(own_scalars, trace.recording.scalars, strict=True)
        values = [scalar.value for own, scalar in scalars if not own.variable]
        for position, leaf in enumerate(leaves(trace.recording.returned)):
            if not isinstance(leaf, Tensor) and position not in self._positions:
                values.append(leaf)
        return repr(values)

    def _with_numbers(self, result: Any, numbers: Sequence[Any]) -> Any:
        replaced = leaves(result)
        for position, number in zip(self._positions, numbers, strict=True):
            replaced[position] = number
        remaining = iter(replaced)
        return map_nest(lambda _: next(remaining), result)
