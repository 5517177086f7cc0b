"""Guards that dicts and lists still hold the very same objects, compared in machine code.

A network has hundreds of them, for its layers, parameters and hooks. In Python they would take
as long as a small update.
"""

import ctypes
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.accelerate.compiler import jit
from trainer.accelerate.compiler.ir import Kernel
from trainer.accelerate.python_state.values import ABSENT, same

_LOOK_UP = "PyDict_GetItemWithError"

_ORDER = "PyDict_Next"

# Up to Python 3.12, the word after a dict's size is a version that every change renews (PEP 509).
_HAS_VERSIONS = sys.version_info < (3, 13)
_VERSION_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
_ROW_WORDS, _EXPECTED, _HELD_AT = 6, 3, 5
_NEVER = -1  # a version that no dict has

# A row is a function of Python's C interface, its two arguments and its result; then the address
# of its dict's version or 0, and the version at which the row last held, which spares the call.
# The table starts with a word for the number of the first row that fails, and ends with a 0.
# PyDict_Next steps through the dict from where the row before left off, or with a second argument
# of 0 from its start, and its result is the key that it comes to.
_COMPARE = """entry:
  %position = alloca i64
  %next_key = alloca i64
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %held]
  %row = getelementptr [6 x i64], ptr %arguments, i64 %number, i64 1
  %function = load ptr, ptr %row
  %is_end = icmp eq ptr %function, null
  br i1 %is_end, label %end, label %find_version
find_version:
  %address_at = getelementptr i64, ptr %row, i64 4
  %held_at = getelementptr i64, ptr %row, i64 5
  %version_at = load ptr, ptr %address_at
  %has_version = icmp ne ptr %version_at, null
  br i1 %has_version, label %compare_version, label %read
compare_version:
  %version = load i64, ptr %version_at
  %last = load i64, ptr %held_at
  %is_unchanged = icmp eq i64 %version, %last
  br i1 %is_unchanged, label %held, label %read
read:
  %now = phi i64 [0, %find_version], [%version, %compare_version]
  %holder_at = getelementptr i64, ptr %row, i64 1
  %key_at = getelementptr i64, ptr %row, i64 2
  %expected_at = getelementptr i64, ptr %row, i64 3
  %holder = load i64, ptr %holder_at
  %key = load i64, ptr %key_at
  %expected = load i64, ptr %expected_at
  %is_order = icmp eq ptr %function, inttoptr (i64 {order} to ptr)
  br i1 %is_order, label %step, label %call
call:
  %result = call i64 %function(i64 %holder, i64 %key)
  br label %compare
step:
  %reached = load i64, ptr %position
  %is_first = icmp eq i64 %key, 0
  %start = select i1 %is_first, i64 0, i64 %reached
  store i64 %start, ptr %position
  call i32 %function(i64 %holder, ptr %position, ptr %next_key, ptr null)
  %found_key = load i64, ptr %next_key
  br label %compare
compare:
  %found = phi i64 [%result, %call], [%found_key, %step]
  %holds = icmp eq i64 %found, %expected
  br i1 %holds, label %note_version, label %end
note_version:
  store i64 %now, ptr %held_at
  br label %held
held:
  %following = add i64 %number, 1
  br label %next
end:
  store i64 %number, ptr %arguments
  ret void"""


@dataclasses.dataclass
class _Row:
    function: str
    holder: Any
    key: Any  # an object to look up in a dict, or a position
    expected: Any
    subject: str


class Identities:
    """A table of facts about particular dicts and lists. It keeps all that it names alive."""

    def __init__(self) -> None:
        self.rows: list[_Row] = []
        self._known: set[tuple[int, ...]] = set()
        self.failed = ""  # the subject of the fact that last failed
        self._table = np.zeros(0, np.int64)

    def require_item(self, holder: Any, key: Any, value: Any, subject: str) -> None:
        """That a dict has this value for a key, or none. Or, after its size, a list's item."""
        function = _LOOK_UP if isinstance(holder, dict) else "PyList_GetItem"
        self._add(_Row(function, holder, key, value, subject))

    def require_size(self, holder: Any, size: int, subject: str) -> None:
        """That a dict or a list has so many items."""
        function = "PyDict_Size" if isinstance(holder, dict) else "PyList_Size"
        self._add(_Row(function, holder, 0, size, subject))

    def require_order(self, holder: dict[Any, Any], subject: str) -> None:
        """After its size, that a dict's keys come in their present order."""
        for position, key in enumerate(dict.keys(holder)):
            self.rows.append(_Row(_ORDER, holder, position, key, subject))

    def compile(self) -> Callable[[], bool]:
        """A function that tells whether all the facts still hold."""
        words = [word for row in self.rows for word in _words(row)]
        self._table = table = np.array([0, *words, 0], np.int64)
        compare, address, count = _comparer(), table.ctypes.data, len(self.rows)
        first_failure, versions = table.data, table[1 + _HELD_AT :: _ROW_WORDS]

        def hold() -> bool:
            compare(address)
            while first_failure[0] != count:
                versions.fill(_NEVER)  # of all rows, since those of a dict's order go together
                if not self._accept_equal(first_failure[0]):
                    return False
                compare(address)
            return True

        return hold

    def _add(self, row: _Row) -> None:
        if _words(row) not in self._known:
            self._known.add(_words(row))
            self.rows.append(row)

    def _accept_equal(self, number: int) -> bool:
        """Where a number or a text has been replaced by an equal one, expect that from now on."""
        row = self.rows[number]
        if "GetItem" in row.function:
            is_dict = isinstance(row.holder, dict)
            now = dict.get(row.holder, row.key, ABSENT) if is_dict else row.holder[row.key]
            if now is not row.expected and same(now, row.expected):
                row.expected = now
                self._table[1 + _ROW_WORDS * number + _EXPECTED] = id(now)
                return True
        self.failed = row.subject
        return False


def _words(row: _Row) -> tuple[int, ...]:
    key = id(row.key) if row.function == _LOOK_UP else row.key
    expected = row.expected
    if not row.function.endswith("Size"):
        expected = 0 if expected is ABSENT else id(expected)
    has_version = _HAS_VERSIONS and isinstance(row.holder, dict)
    version_at = id(row.holder) + _VERSION_OFFSET if has_version else 0
    return _address(row.function), id(row.holder), key, expected, version_at, _NEVER


@functools.cache
def _address(function: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, function), ctypes.c_void_p).value or 0


@functools.cache
def _comparer() -> Callable[[int], None]:
    """It is called with the GIL held."""
    kernel = Kernel(_COMPARE.format(order=_address(_ORDER)), frozenset())
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(jit.addresses([kernel])[kernel])
