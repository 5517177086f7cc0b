"""Many replays of one variant in a row, with no Python between them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.accelerate.compiler.program import Program
from trainer.accelerate.compiler.repeating import Turns
from trainer.accelerate.compiler.tasks import Lists
from trainer.accelerate.noise import Noise
from trainer.accelerate.replay import Replay

# One run of calls keeps its arguments in the cache, and leaves no signal waiting for long.
_MOST_BYTES, _MOST_CYCLES, _MOST_CALLS = 1 << 20, 300_000_000, 1024


class Loop:
    """Replays a function that takes only arrays, and returns a dict of tensors or nothing."""

    def __init__(self, program: Program, replay: Replay, buffers: Sequence[np.ndarray]) -> None:
        self._program = program
        self._results = replay.result_arrays or {}
        self._draws = replay.draws
        self._inputs = [*buffers, *(draw.dense.numpy() for draw in self._draws)]
        size = sum(array.nbytes for array in [*self._inputs, *self._results.values()])
        most = min(_MOST_BYTES / max(size, 1), _MOST_CYCLES / max(program.cycles, 1), _MOST_CALLS)
        self.most_calls = int(most)
        self._lists = Lists()
        self._turns = Turns()
        self._addresses: dict[str | None, int] = {}  # of the list for each `until`

    @classmethod
    def of(cls, replay: Replay, buffers: Sequence[Any]) -> "Loop | None":
        """A loop, if the replay is one list of kernels, and is small enough to gain."""
        program = replay.run
        if not isinstance(program, Program) or not program.words or replay.result_arrays is None:
            return None
        loop = cls(program, replay, buffers)
        return loop if loop.most_calls > 1 else None

    def can_stop_at(self, until: str | None) -> bool:
        flag = self._results.get(until or "")
        return flag is None or (flag.dtype == bool and flag.size == 1)

    def __call__(
        self, data: Sequence[np.ndarray], calls: int, until: str | None
    ) -> tuple[int, dict[str, np.ndarray]]:
        """Make calls, with their arguments one after another in `data`.

        It stops after one whose result `until` is true. Returns how many it made, and their
        results as [call, ...], which the next loop overwrites.
        """
        given, returned = self._by_call
        drawn = self._noise.draw(calls) if self._draws else []
        for array, values in zip(given, [*data, *drawn], strict=True):
            array[:calls] = values.reshape(calls, *array.shape[1:])
        if until not in self._addresses:
            self._addresses[until] = self._list_for(until)
        self._turns.start(calls)
        self._program.run_list(self._addresses[until])
        made = self._turns.taken
        if drawn and made < calls:
            self._noise.take_back(made)
        return made, {name: array[:made] for name, array in returned.items()}

    @functools.cached_property
    def _noise(self) -> Noise:
        return Noise(self._draws)

    @functools.cached_property
    def _by_call(self) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """The inputs and the results, with a row for each call."""

        def rows(array: np.ndarray) -> np.ndarray:
            return np.empty((self.most_calls, *array.shape), array.dtype)

        return [*map(rows, self._inputs)], {name: rows(x) for name, x in self._results.items()}

    def _list_for(self, until: str | None) -> int:
        turns, lists, (given, returned) = self._turns, self._lists, self._by_call
        before = [turns.copy(*pair) for pair in zip(given, self._inputs, strict=True)]
        after = [turns.copy(self._results[name], array) for name, array in returned.items()]
        if until in self._results:
            after.append(turns.copy(self._results[until].reshape(1), turns.halt))
        words = lists.words(before) + self._program.words + lists.words([*after, turns.advance()])
        return lists.keep(lists.words([turns.repeat(lists.keep(words))]))
