"""Turn a recording into a graph, one aten call at a time."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.graph import Graph, UnsupportedError, Value
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Call, Recording, View
from trainer.accelerate.rules import RULES, Site
from trainer.accelerate.rules.foreach import is_foreach, plain_calls
from trainer.accelerate.storages import Storages, numpy_type
from trainer.accelerate.torch_fallback import call_in_torch, draws, targets

# Arguments that say how to allocate a result. The recorded result already shows their effect.
_ALLOCATION = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
# The rules whose float32 result, once rounded, is torch's bfloat16 result. Torch runs the others.
_SERVE_BFLOAT16 = set(
    "_to_copy clone copy neg abs add sub mul div clamp clamp_min clamp_max sqrt sum "
    "linalg_vector_norm mm bmm addmm baddbmm".split()
)

_signature = functools.cache(inspect.signature)


@dataclasses.dataclass
class Draw:
    """A random draw that a graph takes as an input."""

    fill: Callable[[Tensor], Any]
    buffer: Tensor  # Torch fills in memory order, so its layout is part of the draw.
    dense: Tensor  # what the graph reads, which is usually the buffer itself

    def __call__(self) -> None:
        self.fill(self.buffer)
        if self.dense is not self.buffer:
            self.dense.copy_(self.buffer)


class Lowered:
    """A recording's graph, what it leaves in memory, and the random draws that it needs."""

    def __init__(self, recording: Recording) -> None:
        self.graph = Graph()
        self.storages = Storages(self.graph, recording)
        self.draws: list[Draw] = []  # in the order in which eager torch draws
        self._draws_between_kernels = False  # once one has, the rest must, to keep their order
        for call in recording.calls:
            self._lower(call)
        self.result = map_nest(self._read, recording.result)

    def _lower(self, call: Call) -> None:
        if is_foreach(call):
            for one in plain_calls(call):
                self._lower(one)
            return
        args, kwargs = map_nest(self._read, (call.args, call.kwargs))
        try:
            views, values = leaves(call.result), leaves(self._by_rule(call, args, kwargs))
        except UnsupportedError:
            self._draws_between_kernels |= draws(call)
            views, values = targets(call), call_in_torch(self.graph, call, args, kwargs)
        for view, value in zip(views, values, strict=True):
            if view is not None and value is not None:
                fits = value.size == math.prod(view.shape)
                self.storages.write(view, value.reshape(view.shape) if fits else value)

    def _by_rule(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        name = call.op.overloadpacket.__name__
        rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
        views = [x for x in leaves((call.result, call.args)) if isinstance(x, View)]
        dtypes = {view.dtype for view in views}
        if not rule or call.op.namespace != "aten" or torch.half in dtypes:
            raise UnsupportedError(str(call.op))
        if torch.bfloat16 in dtypes and name.removesuffix("_") not in _SERVE_BFLOAT16:
            raise UnsupportedError(f"{call.op} of bfloat16")
        is_in_place = name.endswith("_") and self.storages.is_window(views[0], args[0])
        replace = functools.partial(self.storages.replace, views[0].storage)
        site = Site(
            self.graph,
            views[0].shape,
            numpy_type(views[0].dtype),
            operator=f"aten.{name}",
            replace_storage=replace if is_in_place else None,
            noise=functools.partial(self._noise, views[0]),
            assign=lambda position, value: self.storages.write(call.args[position], value),
        )
        ignored = _ALLOCATION | {a.name for a in call.op._schema.arguments if a.is_out}
        kwargs = {k: v for k, v in kwargs.items() if k not in ignored and v is not None}
        try:
            _signature(rule).bind(site, *args, **kwargs)
        except TypeError:
            raise UnsupportedError(f"{call.op} with these arguments") from None
        return rule(site, *args, **kwargs)

    def _read(self, leaf: Any) -> Any:
        return self.storages.read(leaf) if isinstance(leaf, View) else leaf

    def _noise(
        self, result: View, fill: Callable[[Tensor], Any], like: Value | None = None
    ) -> Value:
        """A graph input that `fill` draws again before each replay."""
        if self._draws_between_kernels:
            raise UnsupportedError("a draw ahead of one that torch makes between the kernels")
        if like is None:
            buffer = torch.empty_strided(result.shape, result.stride, dtype=result.dtype)
        else:
            buffer = torch.from_numpy(np.empty(like.shape, like.dtype))
        self.draws.append(draw := Draw(fill, buffer, buffer.contiguous()))
        return self.graph.input(draw.dense.numpy())
