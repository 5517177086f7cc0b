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
        or torch.Tag.nondeterministic_seeded in op.tags
        or _shape_follows_data(call)
        or any(written[1:])
        or not all(isinstance(result, View | None) for result in results)
        or not any(results)
    ):
        raise UnsupportedError(str(op))
    orders = [memory_order(view.stride) if view else () for view in results]
    inputs = [x for x in leaves((args, kwargs)) if isinstance(x, Value)]

    def fn(*tensors: Tensor) -> list[Any]:
        given = iter([tensors[0].clone(), *tensors[1:]] if any(written) else tensors)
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


def _shape_follows_data(call: Call) -> bool:
    if call.op is torch.ops.aten.index.Tensor:
        return any(index and index.dtype in (torch.bool, torch.uint8) for index in call.args[1])
    return torch.Tag.dynamic_output_shape in call.op.tags
