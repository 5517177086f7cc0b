"""Seed an Atari game without loading its ROM again, which takes twenty times as long as a reset.

ale-py reads its seed only while it loads a ROM. But a console that has just loaded differs from
seed to seed only in the generator behind sticky actions, which ends its snapshot. So a snapshot
with another generator written into it is the console of another seed.
"""

import struct
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<i")  # which comes before each string in a snapshot
_CONSOLE_AT = 24  # the string that holds the console comes after six numbers
_PADDLE_BYTES = 8  # and two follow it


def seed_without_reloading(env: Any) -> None:
    """If this is one of ale-py's games, make its seeded resets quick. They give the same games."""
    game = getattr(env, "unwrapped", env)
    if type(game).__module__ == "ale_py.env":
        game.load_game = _Loader(game.ale, game.load_game)


class _Loader:
    """Stands in for a game's `load_game`.

    It really loads twice: for a snapshot, and to see that the snapshot predicts another seed's
    console to the byte. If it does not, it goes on loading.
    """

    def __init__(self, ale: Any, load: Any) -> None:
        self._ale = ale
        self._load = load
        self._snapshot: _Snapshot | None = None
        self._predicts: bool | None = None

    def __call__(self) -> None:
        from ale_py import ALEState

        seed = self._ale.getInt("random_seed") % 2**32
        if self._snapshot and self._predicts:
            self._ale.restoreState(ALEState(self._snapshot.with_seed(seed)))
            return
        self._load()
        loaded = self._ale.cloneState(include_rng=True).serialize()
        if self._snapshot is None:
            self._snapshot = _Snapshot(loaded, seed)
        elif self._predicts is None and seed != self._snapshot.seed:
            self._predicts = self._snapshot.with_seed(seed) == loaded


class _Snapshot:
    """A console that has just loaded with `seed`, taken apart around its generator."""

    def __init__(self, data: bytes, seed: int) -> None:
        self.seed = seed
        self._head = data[:_CONSOLE_AT]
        self._tail = data[-_PADDLE_BYTES:]
        console = data[_CONSOLE_AT + _LENGTH.size : -_PADDLE_BYTES]
        self._console = console[: -_LENGTH.size - len(_generator(seed))]

    def with_seed(self, seed: int) -> bytes:
        return self._head + _string(self._console + _string(_generator(seed))) + self._tail


def _generator(seed: int) -> bytes:
    """A Mersenne Twister with this seed, as C++ prints it: its words, and how many are used."""
    _, words, used, *_ = np.random.RandomState(seed).get_state()
    return " ".join(map(str, [*words, used])).encode()


def _string(content: bytes) -> bytes:
    return _LENGTH.pack(len(content)) + content
