"""What a recording sees of torch's Python functions, before they reach the dispatcher."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.accelerate.libraries import module_of, package_of
from trainer.accelerate.nests import leaves
from trainer.accelerate.observer import Observer, untraced
from trainer.accelerate.python_state.symbols import is_number
from trainer.accelerate.scalars import NewScalar, call_with_scalars

# These lie between a tensor's method and the code that calls it.
_PLUMBING = ("trainer.accelerate", "torch._", "torch.overrides", "torch.utils._")
_READERS = frozenset(
    """
    item tolist numpy apply_ map_ map2_ storage _typed_storage _version _cdata share_memory_
    __array__ __dlpack__ __cuda_array_interface__ __repr__ __format__ __reduce_ex__ __deepcopy__
    __bool__ __int__ __float__ __complex__ __index__
    """.split()
)
_CONVERSIONS = {
    "__bool__": "an `if`",
    "__int__": "int()",
    "__float__": "float()",
    "__index__": "its use as an index or a number",
    "__getitem__": "an index that is a list of tensors",
    "__setitem__": "an index that is a list of tensors",
    "__format__": "its use in a text",
    "__repr__": "its use in a text",
    "__array__": "NumPy",
}
_ADDRESS_READERS = ("data_ptr", "untyped_storage")  # the trainer's own only compare addresses
_TAKE_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
# Functions that are followed inside: for hooks and custom backward methods, or for a number.
_FOLLOWED: dict[Any, str] = {
    torch.nn.functional.gumbel_softmax: "gumbel_softmax",
    Tensor.backward: "backward",
    torch.autograd.backward: "backward",
    torch.autograd.grad: "autograd.grad",
}
_READ_BY_POSITION = {"tensor_split": 1, "_pack_padded_sequence": 1, "_pad_packed_sequence": 1}


class TorchFunctions(TorchFunctionMode):
    """Refuses the ways out of torch, and makes inputs of the Python numbers in arithmetic."""

    def __init__(
        self, observer: Observer, new_scalar: NewScalar, on_use: Callable[[Tensor, str], None]
    ) -> None:
        super().__init__()
        self._observer = observer
        self._new_scalar = new_scalar
        self._on_use = on_use

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._observer.is_on:
            return func(*args, **kwargs)
        if func in _FOLLOWED:
            self._note_uses(leaves((args, kwargs)), _FOLLOWED[func])
            with self:
                return _call_inside_mode(func, types, args, kwargs)
        if isinstance(func, FunctionType):  # It may call the user's code, as a loss's callback.
            return self._call(func, args, kwargs)
        with untraced():
            return self._call(func, args, kwargs)

    def _note_uses(self, given: list[Any], name: str) -> None:
        with self._observer.taking_notes():
            for tensor in given:
                if issubclass(type(tensor), Tensor):
                    self._on_use(tensor, name)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        is_assignment = name == "__set__"
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        given = leaves((args, kwargs))
        self._note_uses(given, name)

        if (
            name in _READERS
            or _reads_an_argument(name, args, kwargs)
            or _hands_out_an_address(name)
        ):
            self._observer.refuse(reading_a_value(_CONVERSIONS.get(name, f".{name}()")))
        elif is_assignment and name == "data":
            if _is_same_view(*args):
                return None
            self._observer.refuse("it assigns to a tensor's .data (use .copy_() instead)")
        elif name == "one_hot":
            func = _one_hot
        if self._observer.obstacle or not any(map(is_number, given)):
            return func(*args, **kwargs)
        return call_with_scalars(func, name, args, kwargs, self._new_scalar)


def _call_inside_mode(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the body of a Python function of torch's, without its handing itself to the mode."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    # For an older torch: a copy of the function, to which its check finds no mode.
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    body = FunctionType(func.__code__, func.__globals__ | checks, argdefs=func.__defaults__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body(*args, **kwargs)


def reading_a_value(how: str) -> str:
    """The obstacle of reading a tensor's value. It names the reader, if that is torch itself."""
    frame = sys._getframe(1)
    while frame.f_back and module_of(frame).startswith(_PLUMBING):
        frame = frame.f_back
    if package_of(module_of(frame)) == "torch":
        return (
            f"torch's {frame.f_code.co_qualname} reads a tensor's value in Python (call it before "
            "or after the call, or write it with tensors alone)"
        )
    return (
        f"it reads a tensor's value in Python, with {how} (return the tensor to have it logged, "
        "and choose with torch.where)"
    )


def _reads_an_argument(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether torch takes numbers out of a tensor here, with no aten call to show it."""
    if name in _READ_BY_POSITION:
        position = _READ_BY_POSITION[name]
        return len(args) > position and isinstance(args[position], Tensor)
    if name in _TAKE_LISTS:
        candidates = [*args, *kwargs.values()]
    elif name in ("__getitem__", "__setitem__"):
        candidates = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    else:
        return False
    lists = [x for x in candidates if isinstance(x, list | tuple)]
    return any(isinstance(x, Tensor) for x in leaves(lists))


def _hands_out_an_address(name: str) -> bool:
    if name not in _ADDRESS_READERS:
        return False
    return package_of(module_of(sys._getframe(3))) != "trainer"


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    """As after `x.data *= 2`, which assigns to `.data` what it got from there."""
    first, second = ((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in (a, b))
    return first == second


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the indices in Python, to check their range. A scatter checks it too."""
    classes = int(input.max()) + 1 if num_classes < 0 else num_classes
    return input.new_zeros(*input.shape, classes).scatter(-1, input[..., None], 1)
