"""Which code is a library's, whose globals need no watching, and which is the user's."""

import functools
import sys
from types import FrameType

# What their functions do follows from their arguments. The objects that they are given are
# watched like any other, so only their globals and their closures are taken to be constant.
_TRUSTED_PACKAGES = frozenset(
    """
    trainer torch numpy gin einops opt_einsum sympy mpmath typing_extensions
    builtins abc bisect cmath collections contextlib copy copyreg dataclasses enum functools heapq
    inspect itertools math numbers operator re statistics struct types typing warnings weakref
    _abc _bisect _collections _functools _heapq _operator _struct _warnings _weakref _weakrefset
    """.split()
)
# Users edit the algorithms' files, and add their own beside them.
_UNTRUSTED_MODULES = (
    "numpy.random",
    "numpy.ctypeslib",
    "trainer.algorithms.",
    "trainer.curiosity.",
)
_TRUSTED_AMONG_THEM = ("trainer.algorithms.core", "trainer.curiosity.base")
_UNTRUSTED_FUNCTIONS = {
    "builtins": {"print", "input", "open", "eval", "exec", "globals", "breakpoint", "__import__"},
    "numpy": {"load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savez", "savetxt"},
}


def package_of(module: str | None) -> str:
    """The first part of a module's name."""
    return (module or "").partition(".")[0]


@functools.cache
def is_trusted(module: str | None, function: str = "") -> bool:
    """Whether this module's code reads and changes only what it is given."""
    package = package_of(module)
    if package.startswith("namedtuple_"):  # the constructor that `collections` generates
        return True
    if str(module).startswith(_UNTRUSTED_MODULES):
        return str(module).startswith(_TRUSTED_AMONG_THEM)
    if package not in _TRUSTED_PACKAGES:
        return False
    return function not in _UNTRUSTED_FUNCTIONS.get(package, ())


def is_standard(module: str | None) -> bool:
    """Whether a module belongs to Python's standard library."""
    return package_of(module) in sys.stdlib_module_names and module != "__main__"


def module_of(frame: FrameType) -> str:
    """The name of the module whose code the frame runs."""
    return frame.f_globals.get("__name__", "")
