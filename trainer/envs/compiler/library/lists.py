"""Lists, tuples and deques, with `sorted`, `heapq` and `bisect`."""

import bisect
import heapq
import operator
from collections import deque
from typing import Any

import numpy as np

from trainer.envs.compiler.library import mappings, shapes
from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import builtin_rules as rules
from trainer.envs.compiler.translator import containers

# Reading


@replaces()
def sliced(items: Any, start: int, count: int, step: int) -> list[Any]:
    return [items[start + step * i] for i in range(count)]


@replaces()
def joined(a: Any, b: Any) -> Any:
    found = a.copy() if isinstance(a, deque) else []
    if not isinstance(a, deque):
        extend(found, a)
    extend(found, b)
    return tuple(found) if isinstance(a, tuple) else found


@replaces()
def repeated(items: Any, times: Any) -> Any:
    found = [item for _ in range(times) for item in items]
    return tuple(found) if isinstance(items, tuple) else found


@replaces()
def _is_same(a: Any, b: Any) -> bool:
    """What containers ask of their items: `a is b or a == b`."""
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        raise Obstacle(
            "arrays are compared as the items of a list or a tuple",
            "Keep tuples in the list, or loop over it with np.array_equal.",
        )
    return bool(a == b)


@replaces()
def are_equal(a: Any, b: Any, op: Any) -> bool:
    if len(a) != len(b):
        return op is operator.ne
    for x, y in zip(a, b):  # noqa: B905
        if not _is_same(x, y):
            return op is operator.ne
    return op is operator.eq


@replaces()
def are_ordered(a: Any, b: Any, op: Any) -> Any:
    for x, y in zip(a, b):  # noqa: B905
        if not _is_same(x, y):
            return op(x, y)
    return op(len(a), len(b))


@replaces(splits=False)
def contains(items: Any, wanted: Any) -> bool:
    if isinstance(items, np.ndarray):
        return bool(np.any(items == wanted))
    if isinstance(items, str):
        raise Obstacle("text is searched for what is known only while running", "Use a tuple.")
    if isinstance(items, range) and isinstance(wanted, (int, np.integer)):
        return len(items) > 0 and _is_in_range(items, int(wanted))
    for item in items:  # noqa: SIM110
        if _is_same(item, wanted):
            return True
    return False


def _is_in_range(items: range, wanted: int) -> bool:
    first, last = items[0], items[-1]
    step = items[1] - first if len(items) > 1 else 1
    return min(first, last) <= wanted <= max(first, last) and (wanted - first) % step == 0


@replaces(list.index, tuple.index, deque.index, splits=False)
def index(items: Any, wanted: Any) -> int:
    for position, item in enumerate(items):
        if _is_same(item, wanted):
            return position
    raise ValueError("the item is not in the list")


@replaces(list.count, tuple.count, deque.count, splits=False)
def count(items: Any, wanted: Any) -> int:
    return sum(_is_same(item, wanted) for item in items)


@replaces()
def first(items: Any, *default: Any) -> Any:
    for item in items:
        return item
    if default:
        return default[0]
    raise StopIteration("there is no item")


# Changing


@replaces(deque)
def new_deque(iterable: Any = (), maxlen: Any = None) -> Any:
    if maxlen is not None and maxlen < 0:
        raise ValueError("maxlen must be non-negative")
    found = containers.new_deque(maxlen)
    for item in iterable:
        append_right(found, item)
    return found


@replaces(deque.copy)
def copy_deque(items: Any) -> Any:
    return deque(items, items.maxlen)


def _is_over(items: Any) -> bool:
    return items.maxlen is not None and len(items) > items.maxlen


@replaces(deque.append, splits=False)
def append_right(items: Any, item: Any) -> None:
    containers.append(items, item)
    if _is_over(items):
        containers.splice(items, 0, 1, 0)


@replaces(deque.appendleft, splits=False)
def append_left(items: Any, item: Any) -> None:
    containers.splice(items, 0, 0, 1)
    items[0] = item
    if _is_over(items):
        containers.splice(items, len(items) - 1, 1, 0)


@replaces(list.extend, deque.extend)
def extend(items: Any, more: Any) -> None:
    for item in tuple(more) if isinstance(more, (list, deque)) else more:  # which may be `items`
        items.append(item)


@replaces(deque.extendleft)
def extend_left(items: Any, more: Any) -> None:
    for item in tuple(more):
        append_left(items, item)


@replaces(list.insert, splits=False)
def insert(items: Any, position: Any, item: Any) -> None:
    position = operator.index(position)
    position = max(position + len(items), 0) if position < 0 else min(position, len(items))
    containers.splice(items, position, 0, 1)
    items[position] = item


@replaces(list.pop, deque.pop)
def pop(items: Any, position: Any = -1) -> Any:
    containers.splice(items, 0, 0, 0)  # so that it is known to change, even if it is empty now
    item = items[position]
    containers.splice(items, int(position) + len(items) if position < 0 else position, 1, 0)
    return item


@replaces(deque.popleft)
def pop_left(items: Any) -> Any:
    return pop(items, 0)


@replaces(list.remove, deque.remove, splits=False)
def remove(items: Any, item: Any) -> None:
    pop(items, index(items, item))


@replaces(list.clear, deque.clear)
def clear(items: Any) -> None:
    containers.splice(items, 0, len(items), 0)


@replaces(list.reverse, deque.reverse)
def reverse(items: Any) -> None:
    for i in range(len(items) // 2):
        items[i], items[-1 - i] = items[-1 - i], items[i]


@replaces(deque.rotate)
def rotate(items: Any, n: Any = 1) -> None:
    for _ in range(int(n) % len(items) if items else 0):
        append_left(items, pop(items))


@replaces()
def delete(items: Any, key: Any) -> None:
    if not isinstance(key, slice):
        pop(items, key)
        return
    start, count, step = rules.slice_parts(key, len(items))
    for i in range(count):  # from the back, so that the others keep their positions
        containers.splice(items, start + step * (i if step < 0 else count - 1 - i), 1, 0)


@replaces()
def set_slice(items: Any, key: slice, values: Any) -> None:
    given = tuple(values)
    start, count, step = rules.slice_parts(key, len(items))
    if step == 1:
        containers.splice(items, start, count, len(given))
    elif count != len(given):
        raise ValueError("{} items are assigned to a slice of {}", len(given), count)
    for i, value in enumerate(given):
        items[start + step * i] = value


# Order


@replaces()
def stable_order(keys: Any, is_less: Any) -> np.ndarray:
    """The positions that sort these keys, by merging."""
    n = len(keys)
    order, merged = shapes.positions(n), shapes.positions(n)
    width = 1
    while width < n:
        for low in range(0, n, 2 * width):
            left, middle, high = low, min(low + width, n), min(low + 2 * width, n)
            right = middle
            for place in range(low, high):
                if right < high and (
                    left == middle or is_less(keys[order[right]], keys[order[left]])
                ):
                    merged[place] = order[right]
                    right += 1
                else:
                    merged[place] = order[left]
                    left += 1
        order, merged = merged, order
        width *= 2
    return order


@replaces(sorted)
def in_order(iterable: Any, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = tuple(mappings.in_any_order(iterable) if key is None else iterable)
    keys = items if key is None else [key(item) for item in items]
    order = stable_order(keys, lambda a, b: b < a if reverse else a < b)
    return [items[i] for i in order]


@replaces(list.sort)
def sort(items: Any, *, key: Any = None, reverse: Any = False) -> None:
    for i, item in enumerate(in_order(items, key=key, reverse=reverse)):
        items[i] = item


@replaces(bisect.bisect_left)
def bisect_left(items: Any, x: Any) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if items[middle] < x else (low, middle)
    return low


@replaces(bisect.bisect_right)
def bisect_right(items: Any, x: Any) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if x < items[middle] else (middle + 1, high)
    return low


@replaces(bisect.insort_right)
def insort(items: Any, x: Any) -> None:
    insert(items, bisect_right(items, x), x)


# A heap's items move as in `heapq`, so that the list is the same too.


def _rise(heap: Any, root: int, place: int) -> None:
    while place > root and heap[place] < heap[(place - 1) // 2]:
        parent = (place - 1) // 2
        heap[place], heap[parent] = heap[parent], heap[place]
        place = parent


def _sink(heap: Any, root: int) -> None:
    place = root
    while (child := 2 * place + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[place], heap[child] = heap[child], heap[place]
        place = child
    _rise(heap, root, place)


@replaces(heapq.heappush, splits=False)
def heappush(heap: Any, item: Any) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1)


@replaces(heapq.heappop)
def heappop(heap: Any) -> Any:
    item = pop(heap)
    if heap:
        item, heap[0] = heap[0], item
        _sink(heap, 0)
    return item


@replaces(heapq.heapify)
def heapify(heap: Any) -> None:
    for root in reversed(range(len(heap) // 2)):
        _sink(heap, root)
