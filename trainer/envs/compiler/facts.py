"""What passes over the code have learnt: which attributes are state, and what each can hold.

A pass assumes the facts so far, and widens them where the code goes beyond them. Facts only widen,
so passes come to an end, and the last one's code is right for every path.
"""

import collections
import types
from typing import Any

import numpy as np

from trainer.envs.compiler.constants import (
    MISSING,
    Twins,
    address_of,
    class_attribute,
    is_atom,
    own_attribute,
    own_attributes,
    root_of,
)
from trainer.envs.compiler.library import tables
from trainer.envs.compiler.obstacles import USE_PLAIN_CODE, Location, Obstacle, unsupported
from trainer.envs.compiler.source import is_foreign
from trainer.envs.compiler.types import (
    ABSENT,
    ITEM,
    NEVER,
    NUMBER_KINDS,
    NUMPY_KINDS,
    POISON,
    Array,
    Group,
    Heap,
    Known,
    Layout,
    Number,
    Site,
    Type,
    Union,
    family_of,
    options_of,
)

CONSTANT = "constant"  # the first part of a constant's site. The second is the constant's id.
MAX_GROUP = 16  # a longer list is always on the heap
MAX_RECORD = 32  # a dict with more keys is always a hash table
MAX_OPTIONS = 128
FieldKey = tuple[int, str]


class Facts:
    """Everything that is carried from one pass to the next."""

    def __init__(self) -> None:
        # Decisions. A new one voids the types below.
        self.heap_lists: set[Site] = set()  # lists that change, or that differ in length
        self.hashed_dicts: set[Site] = set()  # dicts whose keys or order only a run can tell
        self.heap_classes: set[type] = set()  # classes whose objects come and go
        self.changing: dict[int, Location | None] = {}  # by id, what turned out to be no constant
        self.varying: set[tuple[type, str]] = set()  # attributes that Python changes, by class
        self.is_void = False

        self.fields: dict[FieldKey, tuple[Any, Location | None]] = {}  # each with its owner
        self.has_widened = False
        self._kept: list[Any] = []  # whatever's id is in use
        self.forget_types()

    def forget_types(self) -> None:
        self.state = Layout(object, ())  # the type of each field
        self.loops: dict[Any, dict[str, Type]] = {}  # the types that each loop settled on
        self._layouts: dict[Site, Heap] = {}
        self.forget_constants()
        self.is_void = False

    def forget_constants(self) -> None:
        """Drop what was worked out from the contents of constants, which Python may change."""
        self._constant_types: dict[int, Type] = {}
        self._lists: dict[Any, list[Any]] = {}

    def decide(self, decisions: set[Any], *new: Any) -> None:
        if not decisions.issuperset(new):
            decisions.update(new)
            self.is_void = True

    def add_field(self, owner: Any, name: str, location: Location | None) -> FieldKey:
        """Make an attribute of one of the environment's lasting objects a part of the state."""
        key = id(owner), name
        if key not in self.fields:
            self.fields[key] = owner, location
            self.has_widened = True
        return key

    def will_change(self, sites: Any, location: Location | None) -> None:
        """Note a write into something from these sites."""
        for site in sites:
            if site[0] == CONSTANT and site[1] not in self.changing:
                self.changing[site[1]] = location
                self.is_void = True

    def is_record(self, keys: Any, site: Site) -> bool:
        """Whether a dict with these keys has a field for each, and is no hash table."""
        is_small = len(keys) <= MAX_RECORD and site not in self.hashed_dicts
        return is_small and all(isinstance(key, str) for key in keys)

    def heap(self, kind: type, site: Site) -> Heap:
        """The type of what a site makes on the heap."""
        key = (kind, *site)
        if key not in self._layouts:
            self._layouts[key] = Heap(Layout(kind, site))
        return self._layouts[key]

    def object_type(self, kind: type, site: Site) -> Heap:
        """The type of an object. A class has one layout, but each of our tables has its own."""
        if issubclass(kind, tables.Table):
            return self.heap(kind, site)
        self.decide(self.heap_classes, kind)
        return self.heap(kind, ("class",))

    def widen(self, layout: Layout, key: Any, type_: Type) -> Type:
        """Let a field hold this type too, and return all that it holds."""
        old = layout.fields.get(key)
        start = old or (ABSENT.type if layout.is_made else NEVER)
        new = self.join(start, self.general(type_))
        layout = Heap(layout).layout  # joining may have merged it
        if new != layout.fields.get(key):
            layout.fields[key] = self.join(layout.fields.get(key, NEVER), new)
            self.has_widened = True
        return layout.fields[key]

    def widen_all(self, layout: Layout, fields: dict[Any, Type]) -> None:
        """Let a dict or an object have exactly these fields."""
        for key in [*fields, *(key for key in layout.fields if key not in fields)]:
            self.widen(Heap(layout).layout, key, fields.get(key, ABSENT.type))
        layout = Heap(layout).layout
        layout.is_made = True
        if layout.kind is dict and tuple(fields) not in layout.key_orders:
            layout.key_orders.add(tuple(fields))
            self.has_widened = True

    def join(self, one: Type, other: Type) -> Type:
        """The narrowest type that holds both. It keeps the order of the first one's options."""
        if one == other or other == NEVER:
            return one
        if one == NEVER:
            return other
        if POISON.type in (one, other):
            return POISON.type
        found = {family_of(option): option for option in map(self.general, options_of(one))}
        for option in map(self.general, options_of(other)):
            family = family_of(option)
            found[family] = self._join_family(found.get(family, option), option)
        if POISON.type in found.values():
            return POISON.type
        if len(found) > MAX_OPTIONS:
            raise Obstacle(
                f"a value here can be more than {MAX_OPTIONS} different texts, objects or kinds "
                "of tuple",
                "Stand for them by numbers, and use a list for what varies in length.",
            )
        options = tuple(found.values())
        return options[0] if len(options) == 1 else Union(options)

    def _join_family(self, one: Type, other: Type) -> Type:
        if one == other:
            return one
        if isinstance(one, Array):
            shape = _where_equal(one.shape, other.shape)
            strides = _where_equal(one.strides, other.strides)
            return Array(one.dtype, shape, strides, one.sites | other.sites)
        if isinstance(one, Heap) and isinstance(other, Heap) and one.kind is other.kind:
            self._merge(one.layout, other.layout)
            return one
        groups = [type_ for type_ in (one, other) if isinstance(type_, Group)]
        if len(groups) == 2 and len(one.items) == len(other.items):
            items = tuple(map(self.join, one.items, other.items))
            return Group(one.kind, items, one.sites | other.sites)
        for type_ in (one, other):
            if isinstance(type_, Group):
                self.decide(self.heap_lists, *type_.sites)
            elif type_.kind is dict:
                self.decide(self.hashed_dicts, *type_.layout.sites)
        return POISON.type

    def _merge(self, kept: Layout, gone: Layout) -> None:
        gone.merged_into = kept
        kept.sites |= gone.sites
        kept.key_orders |= gone.key_orders
        self.has_widened = True
        for key in [*gone.fields, *kept.fields]:
            missing = ABSENT.type if gone.is_made else NEVER
            self.widen(Heap(kept).layout, key, gone.fields.get(key, missing))
        Heap(kept).layout.is_made |= gone.is_made

    def general(self, type_: Type) -> Type:
        """A type as it is stored: numbers and containers are then no longer known."""
        if isinstance(type_, Group):
            return Group(type_.kind, tuple(map(self.general, type_.items)), type_.sites)
        if not isinstance(type_, Known):
            return type_
        value = type_.value
        if type(value) in NUMBER_KINDS:
            return Number(type(value))
        if id(value) not in self._constant_types:
            self._kept.append(value)
            self._constant_types[id(value)] = Observer(self, None).type_of(value, ())
        return self._constant_types[id(value)]

    def observe(self, twins: Twins, keys: Any = None) -> None:
        """Widen fields to what one environment's attributes hold now."""
        observer = Observer(self, twins)
        for key in list(self.fields) if keys is None else keys:
            owner, location = self.fields[key]
            try:
                found = observer.type_of(own_attribute(twins.own(owner), key[1]), ("field", key))
                self.widen(self.state, key, found)
            except Obstacle as obstacle:
                self.state.fields[key] = POISON.type
                problem = f"`{key[1]}` is state, and {obstacle.problem}"
                raise Obstacle(problem, obstacle.advice, location) from None

    def as_list(self, constant: Any, items: list[Any]) -> list[Any]:
        """A lasting list of a constant's items, to be indexed while running."""
        self._kept.append(constant)
        return self._lists.setdefault(_identity(constant), items)

    def keep(self, value: Any) -> int:
        """An object's id, which stays its own."""
        self._kept.append(value)
        return id(value)


def _identity(constant: Any) -> Any:
    """What stays the same from pass to pass, also for a tuple or a view that each computes anew."""
    if isinstance(constant, np.ndarray):
        return address_of(constant), constant.shape, constant.strides
    if isinstance(constant, tuple):
        return tuple(map(_identity, constant))
    return Known(constant)


def _where_equal(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(a if a == b else None for a, b in zip(one, other, strict=True))


class Observer:
    """Finds the types of Python values: those of an environment, or without `twins`, constants."""

    def __init__(self, facts: Facts, twins: Twins | None) -> None:
        self._facts = facts
        self._twins = twins
        self._seen: dict[int, tuple[Any, Type]] = {}  # what is reached twice has one type

    def type_of(self, value: Any, site: Site) -> Type:
        kind = type(value)
        if kind in NUMBER_KINDS:
            return Number(kind)
        if isinstance(value, np.number | complex):
            raise unsupported_dtype(np.dtype(kind))
        if kind in (slice, range):
            parts = value.start, value.stop, value.step
            return Group(kind, tuple(self.type_of(part, site) for part in parts))
        if is_atom(value) or value is MISSING:
            return Known(value)
        if isinstance(value, tuple) and len(value) > MAX_RECORD and kind is tuple:
            return self._list_type(value, site or (CONSTANT, self._facts.keep(value)))
        if isinstance(value, tuple):
            items = (self.type_of(x, site and (*site, i)) for i, x in enumerate(value))
            return Group(kind, tuple(items))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._type_of_mutable(value, site)
        return self._seen[id(value)][1]

    def _type_of_mutable(self, value: Any, site: Site) -> Type:
        kind = type(value)
        whole = root_of(value) if isinstance(value, np.ndarray) else value
        constant = whole if self._twins is None else self._twins.prototype(whole)
        if constant is not None and site[:1] != (CONSTANT,):
            site = CONSTANT, self._facts.keep(constant)
        if kind in (np.ndarray, np.memmap):
            return self._array_type(value, site)
        if kind in (list, collections.deque):
            return self._list_type(value, site)
        if kind is dict and self._facts.is_record(value, site):
            return self._record_type(value, self._facts.heap(dict, site), value, site)
        if kind in tables.STAND_INS:
            table = tables.STAND_INS[kind].holding(value)
            return self._record_type(value, self._facts.heap(type(table), site), vars(table), site)
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return self._facts.heap(kind, site)
        if isinstance(value, types.MethodType):
            parts = value.__func__, value.__self__
            return Group(kind, tuple(self.type_of(part, site) for part in parts))
        if constant is not None and kind not in self._facts.heap_classes:
            return Known(constant)
        if kind is types.FunctionType and not value.__closure__:
            return Known(value)
        return self._object_type(value, site)

    def _array_type(self, array: np.ndarray, site: Site) -> Type:
        if array.dtype.type not in NUMPY_KINDS or not array.dtype.isnative:
            raise unsupported_dtype(array.dtype)
        sites = frozenset([site[:2]] if site[0] == CONSTANT else [])
        return Array(array.dtype, array.shape, array.strides, sites)

    def _list_type(self, items: Any, site: Site) -> Type:
        facts = self._facts
        inner = (*site, ITEM)
        if type(items) is list and len(items) <= MAX_GROUP and site not in facts.heap_lists:
            return Group(list, tuple(self.type_of(x, inner) for x in items), frozenset([site]))
        heap = facts.heap(type(items), site)
        self._seen[id(items)] = items, heap
        kinds = dict.fromkeys(map(type, items))
        if NUMBER_KINDS.issuperset(kinds):
            found = dict.fromkeys(map(Number, kinds))
        else:
            found = dict.fromkeys(self.type_of(item, inner) for item in items)
        objects = [type(x.value) for x in found if isinstance(x, Known) and not is_atom(x.value)]
        if len(objects) > MAX_RECORD and not any(map(is_foreign, objects)):
            facts.decide(facts.heap_classes, *objects)
            return POISON.type
        for type_ in found:
            facts.widen(heap.layout, ITEM, type_)
        return heap

    def _object_type(self, value: Any, site: Site) -> Type:
        kind = type(value)
        check_plain_class(kind)
        heap = self._facts.object_type(kind, site)
        if site[0] == CONSTANT and site[:2] not in heap.layout.sites:
            heap.layout.sites.add(site[:2])
            self._facts.has_widened = True
        inner = site[:2] if site[0] == CONSTANT else ("class",)
        return self._record_type(value, heap, own_attributes(value), (*inner, kind))

    def _record_type(self, value: Any, heap: Heap, fields: dict[Any, Any], site: Site) -> Type:
        self._seen[id(value)] = value, heap
        if issubclass(heap.kind, tables.Table):  # whose lists are always on the heap
            self._facts.heap_lists.update((*site, key) for key in fields)
        found = {key: self.type_of(item, (*site, key)) for key, item in fields.items()}
        self._facts.widen_all(heap.layout, found)
        return heap


_HARMLESS = ("ABC", "Generic", "Protocol", "SimpleNamespace")


def check_plain_class(kind: type) -> None:
    """Refuse a class whose objects hold more than their attributes."""
    if any(is_foreign(base) for base in kind.__mro__[:-1] if base.__name__ not in _HARMLESS):
        raise unsupported(kind)
    if isinstance(class_attribute(kind, "__new__"), staticmethod):
        raise Obstacle(f"{kind.__name__} defines __new__", "Do that work in __init__.")


def unsupported_dtype(dtype: np.dtype) -> Obstacle:
    if dtype.kind in "SUO":
        return Obstacle("arrays of text or objects are not compiled", USE_PLAIN_CODE)
    return Obstacle(f"the dtype {dtype} is not compiled", "Use int64, float32 or float64.")
