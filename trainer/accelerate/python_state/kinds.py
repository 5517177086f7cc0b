"""What kind of thing an object is, for one who has to notice its changes."""

import collections
import enum
import functools
import gc
import operator
import re
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from trainer.accelerate.libraries import is_trusted, package_of
from trainer.accelerate.python_state.values import is_plain

_WITHOUT_STATE = (
    range,
    re.Pattern,
    operator.itemgetter,
    operator.attrgetter,
    type(threading.Lock()),
    type(threading.RLock()),
    types.CodeType,
    types.EllipsisType,
    types.NotImplementedType,
    types.GenericAlias,
    types.UnionType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    type(vars(collections.namedtuple("Sample", "field"))["field"]),
    np.dtype,
    np.ufunc,
    np.finfo,
    np.iinfo,
    torch.Size,
    torch.device,
    torch.dtype,
    torch.finfo,
    torch.iinfo,
    torch.layout,
    torch.memory_format,
)
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_SCRIPTED = (torch.ScriptModule, torch.ScriptFunction, torch.ScriptMethod, torch.ScriptObject)
# Python classes may extend these, whose own state is watched as a container's or a module's.
_KNOWN_BASES = (
    object,
    dict,
    list,
    tuple,
    set,
    frozenset,
    int,
    float,
    str,
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
    types.ModuleType,
    types.SimpleNamespace,
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_constant(value: Any) -> bool:
    """Whether nothing that a function can learn from it ever changes."""
    kind = type(value)
    if is_plain(value) or kind is object or issubclass(kind, _WITHOUT_STATE):
        return True
    if issubclass(kind, enum.Enum):
        return is_trusted(kind.__module__) or _is_only_a_label(value)
    if issubclass(kind, types.ModuleType):
        name = vars(value).get("__name__")
        return package_of(name) in ("torch", "trainer") and is_trusted(name)
    if issubclass(kind, type):
        return is_trusted(value.__module__)
    if is_python_class(kind) or kind is types.FunctionType or issubclass(kind, _SCRIPTED):
        return False
    # A compiled function is as good as its library.
    module = getattr(value, "__module__", None) or _module_of_owner(value)
    name = getattr(value, "__name__", "")
    return callable(value) and not wrapped_by(value) and is_trusted(module, name)


def is_python_class(cls: type) -> bool:
    """Whether a `class` statement made it, so that it has no state hidden in C."""
    is_mutable = cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE
    has_c_constructor = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return bool(is_mutable) and not has_c_constructor


def has_attributes_only(value: Any) -> bool:
    """Whether it is a function, a module, or a class or instance with no state hidden in C."""
    kind = type(value)
    if kind in (types.FunctionType, types.ModuleType):
        return True
    if issubclass(kind, _SCRIPTED):
        return False
    if issubclass(kind, type):
        bases = [x for x in value.__mro__ if not is_trusted(x.__module__)]
        return all(map(is_python_class, bases))
    bases = list(kind.__mro__)
    return is_python_class(kind) and all(is_python_class(x) or x in _KNOWN_BASES for x in bases)


def is_math_function(value: Any) -> bool:
    """Whether it is one of the functions of `math`."""
    return type(value) is types.BuiltinFunctionType and value.__module__ == "math"


def wrapped_by(value: Any) -> dict[str, Any]:
    """What an immutable wrapper, such as a bound method, leads to, by how its path goes on."""
    kind = type(value)
    if kind is types.MethodType:
        return {"": value.__func__, ".__self__": value.__self__}
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        owner = value.__self__
        is_function = owner is None or isinstance(owner, type | types.ModuleType)
        is_function = is_function or type(owner).__name__.startswith(("PyCapsule", "pybind11_"))
        return {} if is_function else {"": owner}
    if kind in (staticmethod, classmethod):
        return {"": value.__func__}
    if issubclass(kind, property):
        return {"": value.fget, ".fset": value.fset}
    if kind is functools.partial:
        arguments = {".args": value.args, ".keywords": value.keywords}
        return {"": value.func, ".__dict__": vars(value)} | arguments
    if issubclass(kind, weakref.ref):
        return {"()": value()}
    if kind is slice:
        return {".start": value.start, ".stop": value.stop, ".step": value.step}
    if kind in _VIEWS:
        return {"": gc.get_referents(value)[0]}
    return {}


def why_unwatchable(value: Any, path: str) -> str:
    """The obstacle of using an object of no known kind, with what to write in its place."""
    if isinstance(value, _SCRIPTED):
        return f"it uses TorchScript in `{path}`, which hides its state (use the plain module)"
    origin = f"{getattr(value, '__module__', '')} {type(value).__module__}"
    if "random" in origin or isinstance(value, torch.Generator):
        advice = "draw with torch.rand and its kin, or pass the numbers as an argument"
        return f"it uses the random generator of `{path}` ({advice})"
    advice = "do that before or after the call, and pass what is needed as an argument"
    if callable(value):
        return f"it calls `{path}`, which a replay cannot repeat ({advice})"
    return f"it uses `{path}`, a {type(value).__name__}, whose state is hidden ({advice})"


def _is_only_a_label(member: enum.Enum) -> bool:
    """Whether an enumeration's member has a constant value, and no attributes of the user's."""
    return is_constant(member._value_) and all(name.endswith("_") for name in vars(member))


def _module_of_owner(value: Any) -> str | None:
    """For a class's compiled method, which names no module of its own."""
    owner = getattr(value, "__self__", None)
    return owner.__module__ if isinstance(owner, type) else None
