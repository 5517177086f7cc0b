"""Python values as the words and blocks that compiled code works on, and back."""

import collections
import ctypes
import functools
import struct
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from trainer.envs.compiler.constants import MISSING, Twins, address_of, own_attributes, root_of
from trainer.envs.compiler.facts import CONSTANT, Facts
from trainer.envs.compiler.library import tables
from trainer.envs.compiler.types import (
    CONTENT,
    FLOAT,
    GENERATOR_SIZE,
    ITEM,
    LENGTH,
    NEVER,
    WORD,
    Array,
    Group,
    Heap,
    Known,
    Layout,
    Number,
    Type,
    Union,
    assemble,
    places_of,
    words_of,
)

_LOW = 2**64 - 1
_GENERATOR = struct.Struct("6Q")
_LIST = struct.Struct("4q")


class Misfit(Exception):
    """A value is of a type that the compiled code does not provide for."""


class NoRoom(Exception):
    """A value does not fit in the environment's heap."""


@functools.lru_cache(maxsize=4096)
def _format(type_: Type) -> struct.Struct:
    return struct.Struct("".join("d" if word == FLOAT else "q" for word in words_of(type_)))


def _parts(value: Any) -> Sequence[Any]:
    """The members of the group that stands for a value."""
    if isinstance(value, slice | range):
        return value.start, value.stop, value.step
    return (value.__func__, value.__self__) if isinstance(value, types.MethodType) else value


class Writer:
    """Lays values out in memory. What is reached twice is written once."""

    def __init__(self, twins: Twins) -> None:
        self._twins = twins
        self._written: dict[Any, tuple[Any, int]] = {}

    def allocate(self, size: int) -> int:
        """The address of a block with room for `size` bytes from CONTENT on."""
        raise NotImplementedError

    def array_words(self, array: np.ndarray, type_: Array) -> tuple[int, int]:
        """The addresses of an array's block and of its first element."""
        raise NotImplementedError

    def pack(self, value: Any, type_: Type) -> bytes:
        try:
            return _format(type_).pack(*self._words(value, type_))
        except struct.error:
            raise OverflowError("a whole number needs more than 64 bits") from None

    def pack_fields(self, values: dict[Any, Any], layout: Layout) -> bytes:
        if not values.keys() <= layout.fields.keys():
            raise Misfit
        return b"".join(self.pack(values.get(key, MISSING), x) for key, x in layout.fields.items())

    def _is_option(self, value: Any, type_: Type) -> bool:
        if isinstance(type_, Number):
            return type(value) is type_.kind
        if isinstance(type_, Known):
            return self._twins.own(type_.value) is value or type_ == Known(value)
        if isinstance(type_, Array):
            is_array = type(value) in (np.ndarray, np.memmap)
            return is_array and (value.dtype, value.ndim) == (type_.dtype, len(type_.shape))
        if isinstance(type_, Group):
            return type(value) is type_.kind and len(_parts(value)) == len(type_.items)
        return isinstance(type_, Heap) and type(value) is getattr(
            type_.kind, "stands_for", type_.kind
        )

    def _words(self, value: Any, type_: Type) -> Sequence[Any]:
        if isinstance(type_, Union):
            tags = [i for i, option in enumerate(type_.options) if self._is_option(value, option)]
            if not tags:
                raise Misfit
            tag = min(tags, key=lambda i: isinstance(type_.options[i], Heap))
            words = [tag] + [0] * (len(words_of(type_)) - 1)
            found = self._words(value, type_.options[tag])
            for place, word in zip(places_of(type_, tag), found, strict=True):
                words[place] = word
            return words
        if not self._is_option(value, type_):
            raise Misfit
        if isinstance(type_, Number):
            return [float(value) if type_.is_float else int(value)]
        if isinstance(type_, Group):
            pairs = zip(_parts(value), type_.items, strict=True)
            return [word for pair in pairs for word in self._words(*pair)]
        if isinstance(type_, Array):
            sizes = list(zip(value.shape + value.strides, type_.shape + type_.strides, strict=True))
            if any(fixed not in (None, size) for size, fixed in sizes):
                raise Misfit
            return [*self.array_words(value, type_), *(n for n, fixed in sizes if fixed is None)]
        return [self.block_of(value, type_.layout)] if isinstance(type_, Heap) else []

    def block_of(self, value: Any, layout: Layout) -> int:
        key = id(value), layout
        if key not in self._written:
            block = self.allocate(_size_of(layout))
            self._written[key] = value, block
            _put(block + CONTENT, self._contents(value, layout))
        return self._written[key][1]

    def _contents(self, value: Any, layout: Layout) -> bytes:
        if layout.kind is np.random.Generator:
            state = value.bit_generator.state
            if state["bit_generator"] != "PCG64":
                raise Misfit
            now, step = state["state"]["state"], state["state"]["inc"]
            halves = now & _LOW, now >> 64, step & _LOW, step >> 64
            return _GENERATOR.pack(*halves, state["has_uint32"], state["uinteger"])
        if layout.is_sequence:
            items = self.allocate(layout.size * len(value))
            type_ = layout.fields.get(ITEM, NEVER)
            _put(items + CONTENT, b"".join([self.pack(item, type_) for item in value]))
            maxlen = getattr(value, "maxlen", None)
            return _LIST.pack(len(value), len(value), -1 if maxlen is None else maxlen, items)
        if layout.kind is dict:
            if layout.has_fixed_keys and tuple(value) not in layout.key_orders:
                raise Misfit
            return self.pack_fields(value, layout)
        is_table = issubclass(layout.kind, tables.Table)
        owner = layout.kind.holding(value) if is_table else value  # type: ignore[attr-defined]
        return self.pack_fields(own_attributes(owner), layout)


def _size_of(layout: Layout) -> int:
    """The bytes in a block. A list's items have a block of their own."""
    if layout.kind is np.random.Generator:
        return GENERATOR_SIZE
    return _LIST.size if layout.is_sequence else layout.size


def _put(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))


class Pool(Writer):
    """The constants, which all environments share. An array stays where the prototype has it."""

    def __init__(self, entries: dict[tuple[Known, Type], int], size: int) -> None:
        super().__init__(Twins())
        self._blocks: list[np.ndarray] = []
        self.objects: dict[int, Any] = {}  # by the address of its block
        self.address = self.allocate(size)
        for (constant, type_), offset in entries.items():
            _put(self.address + offset, self.pack(constant.value, type_))

    def allocate(self, size: int) -> int:
        self._blocks.append(np.zeros(size // WORD + 2, np.int64))
        return address_of(self._blocks[-1])

    def array_words(self, array: np.ndarray, type_: Array) -> tuple[int, int]:
        root = root_of(array)
        self.objects[id(root)] = root  # whose id serves as the address of a block
        return id(root), address_of(array)

    def block_of(self, value: Any, layout: Layout) -> int:
        block = super().block_of(value, layout)
        self.objects[block] = value
        return block


class RowWriter(Writer):
    """Writes one environment's state on its heap, from `top` up to `limit`."""

    def __init__(self, twins: Twins, pool: Pool, facts: Facts, top: int, limit: int) -> None:
        super().__init__(twins)
        self._pool = pool
        self._changing = facts.changing
        self.top = top
        self._limit = limit

    def allocate(self, size: int) -> int:
        block, total = self.top, (CONTENT + size + WORD - 1) // WORD * WORD
        self.top += total
        if self.top > self._limit:
            raise NoRoom
        ctypes.c_int64.from_address(block).value = total
        return block

    def _constant(self, value: Any, sites: Any) -> Any:
        """The prototype's twin of a constant, which must go where nothing is ever written."""
        constant = self._twins.prototype(value)
        if constant is None:
            return None
        if not any(site[0] == CONSTANT and site[1] not in self._changing for site in sites):
            raise Misfit
        return constant

    def array_words(self, array: np.ndarray, type_: Array) -> tuple[int, int]:
        root = root_of(array)
        if (constant := self._constant(root, type_.sites)) is not None:
            block, start = self._pool.array_words(constant, type_)
            return block, start + address_of(array) - address_of(root)
        low, high = byte_bounds(root)
        if id(root) not in self._written:
            self._written[id(root)] = root, self.allocate(high - low)
            ctypes.memmove(self._written[id(root)][1] + CONTENT, low, high - low)
        block = self._written[id(root)][1]
        return block, block + CONTENT + address_of(array) - low

    def block_of(self, value: Any, layout: Layout) -> int:
        constant = self._constant(value, layout.sites)
        if constant is None:
            return super().block_of(value, layout)
        return self._pool.block_of(constant, layout)


class Reader:
    """Makes Python values from a row, or from a copy of the row that lies at address `base`."""

    def __init__(self, data: memoryview, base: int, twins: Twins, pool: Pool) -> None:
        self._data = data
        self._base = base
        self._twins = twins
        self._pool = pool
        self._made: dict[Any, Any] = {}

    def unpack(self, type_: Type, address: int) -> Any:
        return self._value(type_, _format(type_).unpack_from(self._data, address - self._base))

    def unpack_fields(self, layout: Layout, address: int) -> dict[Any, Any]:
        """Every field, with MISSING for those that are absent."""
        found = {}
        for key, type_ in layout.fields.items():
            found[key] = self.unpack(type_, address)
            address += _format(type_).size
        return found

    def _value(self, type_: Type, words: Sequence[Any]) -> Any:
        if isinstance(type_, Number):
            return type_.kind(words[0])
        if isinstance(type_, Known):
            return self._twins.own(type_.value)
        if isinstance(type_, Union):
            own = [words[place] for place in places_of(type_, words[0])]
            return self._value(type_.options[words[0]], own)
        if isinstance(type_, Group):
            items = []
            for item in type_.items:
                count = len(words_of(item))
                items.append(self._value(item, words[:count]))
                words = words[count:]
            return assemble(type_.kind, items)
        if isinstance(type_, Array):
            return self._array(type_, *words)
        if words[0] in self._pool.objects:
            return self._twins.own(self._pool.objects[words[0]])
        if words[0] not in self._made:
            self._make(type_.layout, words[0])
        return self._made[words[0]]

    def _array(self, type_: Array, block: int, data: int, *unknown: int) -> np.ndarray:
        given = iter(unknown)
        shape, strides = (
            tuple(next(given) if n is None else n for n in sizes)
            for sizes in (type_.shape, type_.strides)
        )
        key = block, data, type_.dtype, shape, strides
        if key in self._made:
            return self._made[key]
        if block in self._pool.objects:
            constant = self._pool.objects[block]
            root, offset = self._twins.own(constant), data - address_of(constant)
        else:
            if block not in self._made:
                start = block - self._base
                (size,) = struct.unpack_from("q", self._data, start)
                self._made[block] = np.array(self._data[start + CONTENT : start + size], np.uint8)
            root, offset = self._made[block], data - block - CONTENT
        self._made[key] = view_into(root, type_.dtype, shape, strides, offset)
        return self._made[key]

    def _make(self, layout: Layout, block: int) -> None:
        kind: Any = getattr(layout.kind, "stands_for", layout.kind)
        if kind is np.random.Generator:
            words = _GENERATOR.unpack_from(self._data, block + CONTENT - self._base)
            state = {"state": words[0] | words[1] << 64, "inc": words[2] | words[3] << 64}
            self._made[block] = generator_with(
                {
                    "bit_generator": "PCG64",
                    "state": state,
                    "has_uint32": words[4],
                    "uinteger": words[5],
                }
            )
        elif layout.is_sequence:
            length, _, maxlen, items = _LIST.unpack_from(self._data, block + LENGTH - self._base)
            is_deque = kind is collections.deque
            made = self._made[block] = kind([], None if maxlen < 0 else maxlen) if is_deque else []
            type_, size = layout.fields.get(ITEM), layout.size
            made.extend(self.unpack(type_, items + CONTENT + size * i) for i in range(length))
            self._made[block] = tuple(made) if kind is tuple else made
        else:
            made = self._made[block] = kind.__new__(kind)
            fields = self.unpack_fields(layout, block + CONTENT)
            self._made[block] = _filled(made, layout, fields)


def _filled(made: Any, layout: Layout, fields: dict[Any, Any]) -> Any:
    if issubclass(layout.kind, tables.Set):
        return type(made)(fields["entries"])
    if issubclass(layout.kind, tables.Dict):
        made.update(zip(fields["entries"], fields["contents"], strict=True))
        if layout.kind is tables.DefaultDict:
            made.default_factory = fields["default_factory"]
    elif layout.kind is dict:
        order = next(iter(layout.key_orders)) if layout.has_fixed_keys else fields
        made.update((key, fields[key]) for key in order if fields[key] is not MISSING)
    else:
        for name, value in fields.items():
            set_attribute(made, name, value)
    return made


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Put a value in the object itself, past any property. MISSING takes it out."""
    if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
        if value is not MISSING:
            object.__setattr__(owner, name, value)
        elif hasattr(owner, name):
            object.__delattr__(owner, name)
    elif value is MISSING:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


def view_into(root: np.ndarray, dtype: Any, shape: Any, strides: Any, offset: int) -> np.ndarray:
    """The array that starts `offset` bytes from the first element of `root`."""
    if (root.dtype, root.shape, root.strides, 0) == (dtype, shape, strides, offset):
        return root
    if 0 in shape:
        return np.ndarray(shape, dtype, bytearray(), 0, strides)
    if not root.flags.forc:  # which lends no buffer, and is a constant
        low, high = byte_bounds(root)
        offset += address_of(root) - low
        root = np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
    return np.ndarray(shape, dtype, root, offset, strides)


def generator_with(state: Any) -> np.random.Generator:
    bits = np.random.PCG64(_any_seed())
    bits.state = state
    return np.random.Generator(bits)


@functools.cache
def _any_seed() -> np.random.SeedSequence:
    return np.random.SeedSequence(0)
