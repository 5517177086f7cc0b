"""Python numbers in tensor arithmetic become tensors with no axes, and so inputs of the graph.

Every such number does, whether it changes or not. The machine code, and with it the rounding, is
then the same before and after a number is first seen to change, as exact resuming needs.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from trainer.accelerate.libraries import module_of, package_of
from trainer.accelerate.python_state.symbols import is_number, pinned, value_of, variable_of

NewScalar = Callable[[Any, torch.dtype, str | None, Hashable], Tensor]

# These take a tensor wherever they take a number. Names are without their underscores.
_ARITHMETIC = frozenset(
    """
    add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv divide true_divide
    truediv rtruediv itruediv pow rpow ipow lt le gt ge eq ne clamp clip clamp_min clamp_max
    lerp where masked_fill fill addcmul addcdiv
    """.split()
)
_FACTORS = ("alpha", "value")  # keywords of add and addcmul that scale the last operand
_TAKE_A_FACTOR = ("add", "sub", "subtract", "addcmul", "addcdiv")
_FILLED_BY_POSITION = {
    "tensor": 0,
    "as_tensor": 0,
    "scalar_tensor": 0,
    "new_tensor": 1,
    "full": 1,
    "full_like": 1,
    "new_full": 2,
}
_CHEAP_EXPONENTS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)  # each has code of its own
_TYPES = (torch.float32, torch.float64, torch.int64)


def call_with_scalars(
    func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], new_scalar: NewScalar
) -> Any:
    """`func(*args, **kwargs)`, with tensors for its numbers where torch allows that."""

    def scalar(number: Any, dtype: torch.dtype) -> Tensor:
        return new_scalar(value_of(number), dtype, variable_of(number), _origin())

    name = name.strip("_")
    if name in _FILLED_BY_POSITION and not kwargs.get("requires_grad"):
        position = _FILLED_BY_POSITION[name]
        if len(args) > position and is_number(number := args[position]):
            blank = (*args[:position], type(value_of(number))(0), *args[position + 1 :])
            result = func(*pinned(blank), **pinned(kwargs))
            is_input = result.dtype in _TYPES
            return result.fill_(scalar(number, result.dtype) if is_input else pinned(number))
    elif name in _ARITHMETIC and not _has_a_cheap_exponent(name, args):
        args, kwargs = _with_scalars(func, name, list(args), dict(kwargs), scalar)
    elif name == "broadcast_tensors":  # A distribution has taken a symbol for a tensor.
        like = next((x for x in args if isinstance(x, Tensor)), None)
        options = {} if like is None else {"dtype": like.dtype, "device": like.device}
        args = tuple(
            call_with_scalars(torch.tensor, "tensor", (x,), options, new_scalar)
            if is_number(x)
            else x
            for x in args
        )
    elif name == "setitem" and type(value_of(args[2])) in (int, float) and args[0].dtype in _TYPES:
        args = (*args[:2], scalar(args[2], args[0].dtype))
    return func(*pinned(args), **pinned(kwargs))


def _with_scalars(
    func: Any, name: str, args: list[Any], kwargs: dict[str, Any], scalar: Callable[..., Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    operands = [*args, *(x for key, x in kwargs.items() if key != "condition")]
    if name == "where" and "condition" not in kwargs:
        del operands[0 if func is torch.where else 1]
    tensors = [x for x in operands if isinstance(x, Tensor)]

    def converted(operand: Any) -> Any:
        if not is_number(operand):
            return operand
        value = value_of(operand)
        if name in ("fill", "masked_fill"):
            dtype = tensors[0].dtype
        else:
            dtype = torch.result_type(tensors[0] if tensors else value, value)
        return scalar(operand, dtype) if dtype in _TYPES else operand

    if name in _TAKE_A_FACTOR:
        if len(args) != (3 if name.startswith("addc") else 2):  # an old or unusual signature
            return tuple(args), kwargs
        factors = [key for key in _FACTORS if is_number(kwargs.get(key))]
        if factors and isinstance(args[1], Tensor) and args[1].dtype == tensors[0].dtype:
            args[1] = args[1] * converted(kwargs.pop(factors[0]))
        return tuple(map(converted, args)), kwargs
    return tuple(map(converted, args)), {key: converted(x) for key, x in kwargs.items()}


def _has_a_cheap_exponent(name: str, args: tuple[Any, ...]) -> bool:
    if name not in ("pow", "ipow"):
        return False
    if len(args) < 2 or not is_number(args[1]):
        return len(args) < 2
    return not args[0].is_floating_point() or args[1] in _CHEAP_EXPONENTS


def _origin() -> Hashable:
    """The instruction, outside torch, that uses the number."""
    frame = sys._getframe(1)
    own = (__name__, "trainer.accelerate.torch_functions")
    while frame.f_back and (module_of(frame) in own or package_of(module_of(frame)) == "torch"):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti
