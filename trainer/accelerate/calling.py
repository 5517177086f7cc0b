"""An operator without a rule stays torch's: the replay calls it between its own kernels."""

from typing import Any

import torch
from torch import Tensor

from trainer.accelerate.graph import Graph, UnsupportedError, Value
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Call, View
from trainer.accelerate.storages import numpy_type
from trainer.accelerate.strides import memory_order


def call_in_torch(graph: Graph, call: Call, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """A value for each of the call's results, laid out in memory as torch laid it out."""
    op, results = call.op, leaves(call.result)
    written = [a.alias_info is not None and a.alias_info.is_write for a in op._schema.arguments]
    if (
        op.namespace != "aten"
        or _draws(call)
        or _shape_follows_data(call)
        or any(written[1:])
        or not all(isinstance(result, View | None) for result in results)
        or not any(results)
    ):
        raise UnsupportedError(str(op))
    orders = [memory_order(view.stride) if view else () for view in results]
    inputs = [x for x in leaves((args, kwargs)) if isinstance(x, Value)]
    views = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, View)]

    def fn(*tensors: Tensor) -> list[Any]:
        owned = [tensors[0].clone(), *tensors[1:]] if any(written) else tensors
        given = map(_laid_out, owned, views)
        now = map_nest(lambda x: next(given) if isinstance(x, Value) else x, (args, kwargs))
        found = zip(results, leaves(op(*now[0], **now[1])), orders, strict=True)
        return [view and tensor.permute(order) for view, tensor, order in found]

    values: list[Any] = []
    for index, (view, order) in enumerate(zip(results, orders, strict=True)):
        if view is None:
            values.append(None)
            continue
        shape, dtype = tuple(view.shape[axis] for axis in order), numpy_type(view.dtype)
        value = graph.node("Call", *inputs, shape=shape, dtype=dtype, fn=fn, index=index)
        values.append(value.permute([order.index(axis) for axis in range(len(order))]))
    return values


def _laid_out(x: Tensor, view: View) -> Tensor:
    """Some kernels trust their callers to pass the layout that they were recorded with."""
    sizes = [
        size if stride else min(size, 1)
        for size, stride in zip(view.shape, view.stride, strict=True)
    ]
    if all(n < 2 or a == b for n, a, b in zip(view.shape, x.stride(), view.stride, strict=True)):
        return x
    fresh = torch.empty_strided(sizes, view.stride, dtype=x.dtype)
    return fresh.copy_(x[tuple(map(slice, sizes))]).expand(view.shape)


def _draws(call: Call) -> bool:
    """Attention is marked as random even where it has no dropout."""
    names = [argument.name for argument in call.op._schema.arguments]
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    is_still = "dropout_p" in names and not given.get("dropout_p")
    return torch.Tag.nondeterministic_seeded in call.op.tags and not is_still


def _shape_follows_data(call: Call) -> bool:
    if call.op is torch.ops.aten.index.Tensor:
        return any(index and index.dtype in (torch.bool, torch.uint8) for index in call.args[1])
    return torch.Tag.dynamic_output_shape in call.op.tags
