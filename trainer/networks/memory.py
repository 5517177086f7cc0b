"""Recurrent cells whose whole state is one [batch, size] tensor, zero at an episode's start."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MEMORY = "memory"  # The state that a step began with is stored as one more observation leaf.
_Parts = tuple[Tensor, ...]  # of a state, whose first is the output


class Sequences(NamedTuple):
    """The layout of a batch whose observations are [length, sequence], flattened."""

    length: int
    rows: Any  # the rows whose outputs are wanted: an array, or inside `update` a tensor

    def wanted(self, x: Any) -> Any:
        """Those rows of a tensor. None, as for a missing mask, stays None."""
        return None if x is None else x.index_select(0, self.rows)


class Memory(nn.Module):
    """An LSTM or GRU cell, as `kind` says.

    If it `may_wait`, a sequence can hold skipped rows in mid-episode. Their stored state stands
    still, and the sequence goes on from that.
    """

    def __init__(self, kind: str, inputs: int, size: int, may_wait: bool = False) -> None:
        super().__init__()
        self._may_wait = may_wait
        self.size = size
        self._is_lstm = kind == "lstm"
        self.state_size = 2 * size if self._is_lstm else size
        gates = 4 if self._is_lstm else 3
        self.from_input = nn.Linear(inputs, gates * size)
        self.from_state = nn.Linear(size, gates * size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(size**-0.5), size**-0.5)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the output, and the next state."""
        parts = self._cell(self.from_input(x), state.split(self.size, 1))
        return parts[0], torch.cat(parts, 1)

    def unroll(self, x: Tensor, stored: Tensor, sequences: Sequences) -> Tensor:
        """The outputs along sequences, from their stored first states. Zeros begin an episode."""
        return torch.cat([after[0] for _, after in self._steps(x, stored, sequences.length)])

    def states(self, x: Tensor, stored: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """As `unroll`, but the whole state before each step, and after it."""
        steps = list(self._steps(x, stored, length))
        return (
            torch.cat([torch.cat(before, 1) for before, _ in steps]),
            torch.cat([torch.cat(after, 1) for _, after in steps]),
        )

    def _steps(self, x: Tensor, stored: Tensor, length: int) -> Iterator[tuple[_Parts, _Parts]]:
        """The state before each step of [length, sequence] rows, and after it."""
        stored = stored.unflatten(0, (length, -1))
        continues = stored.abs().sum(2, keepdim=True).sign()
        after = stored[0].split(self.size, 1)
        for t, inputs in enumerate(self.from_input(x).unflatten(0, (length, -1))):
            before = tuple(part * continues[t] for part in after)
            if self._may_wait and t:
                has_waited = (stored[t] == stored[t - 1]).all(1, keepdim=True)
                pairs = zip(stored[t].split(self.size, 1), before, strict=True)
                before = tuple(torch.where(has_waited, kept, moved) for kept, moved in pairs)
            after = self._cell(inputs, before)
            yield before, after

    def _cell(self, inputs: Tensor, state: _Parts) -> _Parts:
        recurrent = self.from_state(state[0])
        if self._is_lstm:
            write, keep, candidate, show = (inputs + recurrent).chunk(4, 1)
            cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
            return show.sigmoid() * cell.tanh(), cell
        r1, z1, n1 = inputs.chunk(3, 1)  # the reset gate, the update gate and the candidate
        r2, z2, n2 = recurrent.chunk(3, 1)
        candidate = (n1 + (r1 + r2).sigmoid() * n2).tanh()
        return (candidate + (z1 + z2).sigmoid() * (state[0] - candidate),)
