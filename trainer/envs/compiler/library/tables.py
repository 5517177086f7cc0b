"""Sets, and dicts whose keys only a run can tell, as hash tables that keep their order.

This code also runs as Python, to lay out the tables that an environment starts with.
"""

import collections
import zlib
from typing import Any

import numpy as np

from trainer.envs.compiler.registry import replaces

_LINEAR = 8  # up to this many keys are searched one by one


@replaces()
def hash_of(key: Any) -> int:
    """A number from 0 to 2**28 that is the same for equal keys."""
    if isinstance(key, tuple):
        found = 17
        for item in key:
            found = (found * 1021 + hash_of(item)) & 0xFFFFFFF
        return found
    if isinstance(key, (float, np.floating)):
        return int(key) & 0xFFFFFFF if -1e15 < key < 1e15 else 0
    if isinstance(key, (int, np.integer, np.bool_)):
        return int(key) & 0xFFFFFFF
    if isinstance(key, str):
        return zlib.crc32(str.encode(key)) & 0xFFFFFFF
    if isinstance(key, (list, dict, set, np.ndarray)):
        raise TypeError("a list, a dict, a set or an array cannot be a key")
    return 0


class Table:
    """The keys in `entries`, and in `slots` their positions by hash, or -1."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.slots: list[int] = []

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, key: Any) -> bool:
        return self.find(key) >= 0

    def find(self, key: Any) -> int:
        """The position of a key, or -1."""
        slots = self.slots
        slot = self._first_slot(key) if slots else 0
        while True:
            position = slots[slot] if slots else slot
            if position < 0 or position >= len(self.entries):
                return -1
            if self.entries[position] == key:
                return position
            slot = (slot + 1) & (len(slots) - 1)

    def _first_slot(self, key: Any) -> int:
        return (hash_of(key) * 2654435761 >> 20) & (len(self.slots) - 1)

    def add_key(self, key: Any) -> None:
        self.entries.append(key)
        is_full = 2 * len(self.entries) > len(self.slots)
        self.index(0 if is_full else len(self.entries) - 1)

    def index(self, first: int) -> None:
        """Enter the keys from this position on into the slots. From 0, the slots are made anew."""
        slots = self.slots
        if first == 0:
            slots.clear()
            while len(self.entries) > _LINEAR and len(slots) < 4 * len(self.entries):
                for _ in range(max(len(slots), 1)):
                    slots.append(-1)
        for position in range(first, len(self.entries) if slots else 0):
            slot = self._first_slot(self.entries[position])
            while slots[slot] >= 0:
                slot = (slot + 1) & (len(slots) - 1)
            slots[slot] = position


class Set(Table):
    """A set."""

    stands_for: Any = set

    @classmethod
    def holding(cls, items: Any) -> "Set":
        table = cls()
        table.entries = list(items)
        table.index(0)
        return table

    def add(self, key: Any) -> None:
        if key not in self:
            self.add_key(key)

    def discard(self, key: Any) -> None:
        position = self.find(key)
        if position >= 0:
            self.entries.pop(position)
            self.index(0)

    def remove(self, key: Any) -> None:
        if key not in self:
            raise KeyError("the item is not in the set")
        self.discard(key)

    def clear(self) -> None:
        self.entries.clear()
        self.slots.clear()


class FrozenSet(Set):
    stands_for = frozenset


class Dict(Table):
    """A dict. `contents` has the value of each of the `entries`."""

    stands_for: Any = dict
    family: Any = dict

    def __init__(self) -> None:
        super().__init__()
        self.contents: list[Any] = []

    @classmethod
    def holding(cls, items: Any) -> "Dict":
        table = cls()
        table.entries, table.contents = list(items), list(items.values())
        table.index(0)
        if isinstance(table, DefaultDict):
            table.default_factory = items.default_factory
        return table

    def __getitem__(self, key: Any) -> Any:
        position = self.find(key)
        return self.contents[position] if position >= 0 else self.missing(key)

    def missing(self, key: Any) -> Any:
        raise KeyError("the key is not in the dict")

    def __setitem__(self, key: Any, value: Any) -> None:
        position = self.find(key)
        if position >= 0:
            self.contents[position] = value
        else:
            self.add_key(key)
            self.contents.append(value)

    def __delitem__(self, key: Any) -> None:
        position = self.find(key)
        if position < 0:
            raise KeyError("the key is not in the dict")
        self.entries.pop(position)
        self.contents.pop(position)
        self.index(0)


class DefaultDict(Dict):
    stands_for = family = collections.defaultdict
    default_factory: Any

    def missing(self, key: Any) -> Any:
        if self.default_factory is None:
            raise KeyError("the key is not in the dict")
        value = self.default_factory()
        self[key] = value
        return value


class OrderedDict(Dict):
    stands_for = family = collections.OrderedDict


STAND_INS: dict[type, Any] = {
    kind.stands_for: kind for kind in (Set, FrozenSet, Dict, DefaultDict, OrderedDict)
}
