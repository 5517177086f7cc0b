"""Plain values, of which only the type and the value matter, and the absence of any."""

from typing import Any

import numpy as np

ABSENT: Any = type("Absent", (), {})()  # the value of a place that holds none
_PLAIN = (bool, int, float, complex, str, bytes, type(None))


def is_plain(value: Any) -> bool:
    """Whether it is a number, a text or None."""
    kind = type(value)
    return kind in _PLAIN or issubclass(kind, np.number | np.bool_ | np.str_)


def same(a: Any, b: Any) -> bool:
    """Whether code could not tell the two apart. NaN is NaN, but 1 is not 1.0, nor 0.0 -0.0."""
    if a is b:
        return True
    if type(a) is not type(b) or not is_plain(a):
        return False
    if a == b:
        return bool(a) or str(a) == str(b)
    return bool(a != a and b != b)
