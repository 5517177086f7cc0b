"""Python's and NumPy's functions, written in the Python that the compiler takes.

A call of `np.argmax` is compiled by inlining the function here that `@replaces` it. A test of a
type, a dtype or a number of dimensions costs nothing, since it is decided while compiling.
"""

import importlib

_MODULES = "basics elementwise indexing lists making mappings random reductions shapes".split()


def load() -> None:
    """Have every rule registered."""
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}")
