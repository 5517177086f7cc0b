"""A `_foreach_` operator, as its plain operator on each tensor of its lists."""

from typing import Any

import torch

from trainer.accelerate import torch_internals
from trainer.accelerate.graph import UnsupportedError
from trainer.accelerate.nests import map_nest
from trainer.accelerate.recording import Call, View

_PREFIX = "_foreach_"
# Where the plain operator has another name, or only another one takes numbers and works in place.
_PLAIN_NAMES = {
    "norm": "linalg_vector_norm",
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
}


def is_foreach(call: Call) -> bool:
    return call.op.namespace == "aten" and call.op.overloadpacket.__name__.startswith(_PREFIX)


def plain_calls(call: Call) -> list[Call]:
    """The calls that a `_foreach_` call stands for. An in-place form writes its first list."""
    name = call.op.overloadpacket.__name__.removeprefix(_PREFIX)
    results = call.args[0] if name.endswith("_") else call.result
    packet = getattr(torch.ops.aten, _PLAIN_NAMES.get(name, name), None)
    if packet is None or results is None:
        raise UnsupportedError(str(call.op))
    calls = []
    for number, result in enumerate(results):
        args = [x[number] if isinstance(x, list | tuple) else x for x in call.args]
        kwargs = dict(call.kwargs)
        if name.startswith("addc") and len(args) == 4:
            kwargs["value"] = args.pop()
        elif name == "norm" and len(args) == 3:
            kwargs["dtype"] = args.pop()
        if isinstance(factors := kwargs.get("value"), View):  # a tensor with one for each
            offset = factors.offset + number * factors.stride[0]
            kwargs["value"] = View(factors.storage, offset, (), (), factors.dtype)
        calls.append(Call(_overload(packet, args, kwargs), tuple(args), kwargs, result))
    return calls


def _overload(packet: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The overload of an operator that takes these arguments."""
    args = map_nest(lambda x: torch.empty(1, device="meta") if isinstance(x, View) else x, args)
    kwargs = {key: 1 if isinstance(x, View) else x for key, x in kwargs.items()}
    name = torch_internals.resolve_overload(packet._qualified_op_name, *args, **kwargs)
    return getattr(packet, name)
