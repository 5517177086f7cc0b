"""The types of compiled values, and the machine words that each is made of.

A value has exactly the type that Python would give it. Where that depends on the path taken, as
when `reward = 0` is followed by `reward += 0.5` in a branch, it is a `Union` with a tag.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

Type = Any  # one of Known, Number, Array, Group, Heap and Union
Site = tuple[Hashable, ...]  # where a list, a dict or an array comes from
INT, FLOAT, POINTER = "i64", "double", "ptr"
ZERO = {INT: "0", FLOAT: "0.0", POINTER: "null"}
WORD = 8

NUMPY_KINDS = frozenset(np.dtype(name).type for name in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split())
NUMBER_KINDS = NUMPY_KINDS | {bool, int, float}


class Marker:
    """A value that Python has no object for."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


class Known:
    """The type of one Python object that is known while compiling. It takes no words."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        if type(value) in NUMBER_KINDS or isinstance(value, str | bytes | np.dtype):
            self._key: Any = type(value), repr(value)
        else:
            self._key = id(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Known({self.value!r:.40})"


@dataclasses.dataclass(frozen=True)
class Number:
    """A Python or NumPy scalar. Whole numbers and bools are an i64, and floats a double."""

    kind: type

    @property
    def is_float(self) -> bool:
        return issubclass(self.kind, float | np.floating)


@dataclasses.dataclass(frozen=True)
class Array:
    """A NumPy array: its block, its first element, and each size and stride that is None here."""

    dtype: np.dtype
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    sites: frozenset[Site] = frozenset()  # the constants that it may be a view of


@dataclasses.dataclass(frozen=True)
class Group:
    """A fixed number of values side by side: a tuple, or a list that nothing ever changes.

    Ranges, slices, iterators and bound methods are groups too, of their arguments.
    """

    kind: Any
    items: tuple[Type, ...]
    sites: frozenset[Site] = frozenset()


class Layout:
    """What the lists, dicts or objects of some sites hold. Those that may meet share a layout."""

    def __init__(self, kind: type, site: Site) -> None:
        self.kind = kind
        self.sites = {site}
        self.fields: dict[Any, Type] = {}  # a list has one, under ITEM
        self.key_orders: set[tuple[Any, ...]] = set()  # with which its dicts are made
        self.is_made = False  # whether `fields` is that of at least one dict or object
        self.merged_into: Layout | None = None

    def offset(self, key: Any) -> int:
        """The bytes before a field."""
        words = 0
        for other, held in self.fields.items():
            if other == key:
                break
            words += len(words_of(held))
        return WORD * words

    @property
    def is_sequence(self) -> bool:
        return self.kind in (list, tuple, collections.deque)

    @property
    def has_fixed_keys(self) -> bool:
        """Whether all its dicts have the same keys, in the same order."""
        is_optional = any(ABSENT.type in options_of(held) for held in self.fields.values())
        return len(self.key_orders) == 1 and not is_optional

    @property
    def size(self) -> int:
        return WORD * sum(len(words_of(held)) for held in self.fields.values())


class Heap:
    """A pointer to a list, a deque, a dict, a set, a generator or an object."""

    __slots__ = ("_layout",)

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @property
    def layout(self) -> Layout:
        while self._layout.merged_into:
            self._layout = self._layout.merged_into
        return self._layout

    @property
    def kind(self) -> type:
        return self._layout.kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Heap) and self.layout is other.layout

    def __hash__(self) -> int:
        return hash(self.kind)

    def __repr__(self) -> str:
        return f"Heap({self.kind.__name__})"


@dataclasses.dataclass(frozen=True)
class Union:
    """One of several types: a tag, and then words that the options share."""

    options: tuple[Type, ...]


class Value(NamedTuple):
    """A value in the code being written: its type, and an LLVM operand for each of its words."""

    type: Type
    words: tuple[str, ...] = ()


def known(value: Any) -> Value:
    return Value(Known(value))


NEVER = Union(())  # the type of a field to which nothing has been written
NONE = known(None)
ABSENT = known(Marker("nothing"))  # a variable, an attribute or a key that is not set
TEXT = known(Marker("text"))  # text with numbers in it, which is passed along and never made
POISON = known(Marker("poison"))  # the result of an obstacle, so that it is reported only once
ITEM = Marker("item")

# A block on the heap starts with its size in bytes. These are the offsets of what follows it.
CONTENT = WORD
LENGTH, CAPACITY, MAXLEN, ITEMS = (CONTENT + WORD * i for i in range(4))  # of a list or a deque
GENERATOR_SIZE = 6 * WORD  # PCG64's state and increment, and its spare 32 bits with their flag


def options_of(type_: Type) -> tuple[Type, ...]:
    return type_.options if isinstance(type_, Union) else (type_,)


def leaves_of(type_: Type) -> Iterator[Type]:
    """The types inside groups and unions."""
    if isinstance(type_, Group | Union):
        for inner in type_.items if isinstance(type_, Group) else type_.options:
            yield from leaves_of(inner)
    else:
        yield type_


def known_values(type_: Type) -> list[Any]:
    return [leaf.value for leaf in leaves_of(type_) if isinstance(leaf, Known)]


def family_of(type_: Type) -> Hashable:
    """What a type has in common with those that can be the same option of a union."""
    if isinstance(type_, Array):
        return Array, type_.dtype.char, len(type_.shape)
    if isinstance(type_, Group):
        return (list,) if type_.kind is list else (type_.kind, len(type_.items))
    if isinstance(type_, Heap):
        return (getattr(type_.kind, "family", type_.kind),)
    return type_


@functools.lru_cache(maxsize=4096)
def words_of(type_: Type) -> tuple[str, ...]:
    """The LLVM type of each word of a value."""
    if isinstance(type_, Known) or type_ == NEVER:
        return ()
    if isinstance(type_, Number):
        return (FLOAT if type_.is_float else INT,)
    if isinstance(type_, Array):
        return POINTER, POINTER, *[INT] * (type_.shape + type_.strides).count(None)
    if isinstance(type_, Group):
        return tuple(word for item in type_.items for word in words_of(item))
    if isinstance(type_, Heap):
        return (POINTER,)
    words = [INT]
    for word in (INT, FLOAT, POINTER):
        words += [word] * max(words_of(option).count(word) for option in type_.options)
    return tuple(words)


@functools.lru_cache(maxsize=4096)
def places_of(union: Union, tag: int) -> tuple[int, ...]:
    """Which words of a union hold those of one option."""
    free = list(enumerate(words_of(union)))[1:]
    places = []
    for wanted in words_of(union.options[tag]):
        found = next(pair for pair in free if pair[1] == wanted)
        free.remove(found)
        places.append(found[0])
    return tuple(places)


def option(value: Value, tag: int) -> Value:
    """A union's value, supposing that it has this tag."""
    places = places_of(value.type, tag)
    return Value(value.type.options[tag], tuple(value.words[place] for place in places))


def group(kind: Any, items: Any, sites: frozenset[Site] = frozenset()) -> Value:
    items = list(items)
    words = tuple(word for item in items for word in item.words)
    return Value(Group(kind, tuple(item.type for item in items), sites), words)


def members(value: Value) -> list[Value]:
    """The values in a group."""
    found = []
    start = 0
    for item in value.type.items:
        stop = start + len(words_of(item))
        found.append(Value(item, value.words[start:stop]))
        start = stop
    return found


def class_of(value: Value) -> Any:
    """What `type(value)` is in Python. The value is not a union."""
    type_ = value.type
    if isinstance(type_, Known):
        return str if value == TEXT else type(type_.value)
    if isinstance(type_, Array):
        return np.ndarray
    return getattr(type_.kind, "stands_for", type_.kind)


def is_constant(type_: Type) -> bool:
    """Whether `python_value` can give the value."""
    if isinstance(type_, Group):
        is_data = type_.kind in (list, slice, range) or issubclass(type_.kind, tuple)
        return is_data and all(map(is_constant, type_.items))
    return isinstance(type_, Known) and not isinstance(type_.value, Marker)


def python_value(type_: Type) -> Any:
    if isinstance(type_, Known):
        return type_.value
    return assemble(type_.kind, [python_value(item) for item in type_.items])


def assemble(kind: Any, items: list[Any]) -> Any:
    """The Python object that a group of these items stands for."""
    return kind(items) if kind in (list, tuple) else kind(*items)
