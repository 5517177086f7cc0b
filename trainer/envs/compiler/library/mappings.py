"""The methods of dicts and sets."""

import collections
import operator
from typing import Any

from trainer.envs.compiler.library import tables
from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import builtin_rules as rules
from trainer.envs.compiler.translator import containers

# Dicts


@replaces(collections.defaultdict)
def new_default_dict(default_factory: Any = None, source: Any = ()) -> Any:
    found = containers.new_default_dict(default_factory)
    update(found, source)
    return found


@replaces(collections.OrderedDict)
def new_ordered_dict(source: Any = (), /, **named: Any) -> Any:
    found = containers.new_table(tables.OrderedDict)
    update(found, source, **named)
    return found


@replaces(dict.copy)
def copy(mapping: Any) -> Any:
    if isinstance(mapping, collections.defaultdict):
        return new_default_dict(mapping.default_factory, mapping)
    return type(mapping)(mapping)


@replaces(vars(dict)["fromkeys"])
def from_keys(keys: Any, value: Any = None) -> Any:
    return {key: value for key in keys}  # noqa: C420


@replaces(dict.__getitem__)
def get_item(mapping: Any, key: Any) -> Any:
    return mapping[key]


@replaces(dict.__contains__)
def has_key(mapping: Any, key: Any) -> bool:
    return key in mapping


@replaces(dict.get, splits=False)
def get(mapping: Any, key: Any, default: Any = None) -> Any:
    return mapping[key] if key in mapping else default  # noqa: SIM401


@replaces(dict.setdefault, splits=False)
def set_default(mapping: Any, key: Any, default: Any = None) -> Any:
    if key not in mapping:
        mapping[key] = default
    return mapping[key]


@replaces(dict.pop, splits=False)
def pop(mapping: Any, key: Any, *default: Any) -> Any:
    if key not in mapping:
        if default:
            return default[0]
        raise KeyError("the key is not in the dict")
    value = mapping[key]
    del mapping[key]
    return value


@replaces(dict.clear)
def clear(mapping: Any) -> None:
    for key in reversed(tuple(mapping)):
        del mapping[key]


@replaces(dict.update)
def update(mapping: Any, source: Any = (), /, **named: Any) -> None:
    if isinstance(source, dict):
        containers.copy_entries(mapping, source)
    else:
        add_pairs(mapping, source)
    add_pairs(mapping, named.items())


@replaces()
def add_pairs(mapping: Any, pairs: Any) -> None:
    for key, value in pairs:
        mapping[key] = value


@replaces()
def operate_on_dicts(op: Any, a: Any, b: Any) -> Any:
    if op is operator.or_:
        return {**a, **b}
    is_equal = len(a) == len(b) and all(key in b and a[key] == b[key] for key in a)
    return is_equal == (op is operator.eq)


@replaces()
def refilled(container: Any, contents: Any) -> Any:
    """A list, a set or a dict, once it holds the result of an operator such as `|=`."""
    if not isinstance(container, dict):
        container.clear()
    if isinstance(container, (dict, set)):
        container.update(contents)
    else:
        container.extend(contents)
    return container


# Sets


@replaces()
def in_any_order(items: Any) -> Any:
    """The items, for a caller to whom their order is nothing."""
    is_table = isinstance(items, (set, frozenset)) and not rules.is_known(items)
    return items.entries if is_table else items


@replaces(set, set.copy)
def new_set(items: Any = ()) -> Any:
    found = containers.new_table(tables.Set)
    add_all(found, items)
    return found


@replaces(frozenset)
def new_frozen_set(items: Any = ()) -> Any:
    found = containers.new_table(tables.FrozenSet)
    add_all(found, items)
    return found


@replaces(set.update)
def add_all(target: Any, *sources: Any) -> None:
    for source in sources:
        for item in in_any_order(source):
            target.add(item)


def _changing(name: str) -> None:
    @replaces(getattr(set, name), splits=False)
    def method(target: Any, *arguments: Any) -> None:
        getattr(containers.on_heap(target), name)(*arguments)


for _name in ("add", "discard", "remove", "clear"):
    _changing(_name)


@replaces(set.union, frozenset.union)
def union(a: Any, *others: Any) -> Any:
    found = type(a)(item for item in in_any_order(a))
    add_all(found, *others)
    return found


@replaces(set.intersection, frozenset.intersection)
def intersection(a: Any, b: Any) -> Any:
    other = b if isinstance(b, (set, frozenset)) else set(b)
    return type(a)(item for item in in_any_order(a) if item in other)


@replaces(set.difference, frozenset.difference)
def difference(a: Any, b: Any) -> Any:
    other = b if isinstance(b, (set, frozenset)) else set(b)
    return type(a)(item for item in in_any_order(a) if item not in other)


@replaces(set.issubset, frozenset.issubset)
def is_subset(a: Any, b: Any) -> bool:
    return len(difference(a, b)) == 0


@replaces(set.issuperset, frozenset.issuperset)
def is_superset(a: Any, b: Any) -> bool:
    return all(item in a for item in in_any_order(b))


@replaces(set.isdisjoint, frozenset.isdisjoint)
def is_disjoint(a: Any, b: Any) -> bool:
    return not any(item in a for item in in_any_order(b))


@replaces()
def operate_on_sets(op: Any, a: Any, b: Any) -> Any:
    if op is operator.or_:
        return union(a, b)
    if op is operator.and_:
        return intersection(a, b)
    if op is operator.sub:
        return difference(a, b)
    if op is operator.xor:
        return union(difference(a, b), difference(b, a))
    if op is operator.eq or op is operator.ne:
        return (len(a) == len(b) and is_subset(a, b)) == (op is operator.eq)
    if op is operator.le or op is operator.lt:
        return op(len(a), len(b)) and is_subset(a, b)
    if op is operator.ge or op is operator.gt:
        return op(len(a), len(b)) and is_subset(b, a)
    raise Obstacle("this operator of sets is not compiled", "Use |, & or -.")
