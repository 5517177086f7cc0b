"""Turn a recording into a graph, one aten call at a time."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.graph import Graph, UnsupportedError, Value
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Call, Recording, View
from trainer.accelerate.rules import RULES, Site
from trainer.accelerate.storages import Storages, numpy_type

# Arguments that say how to allocate a result. The recorded result already shows their effect.
_ALLOCATION = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out"}


class Lowered:
    """A recording's graph, the memory that it reads, and the random draws that it needs."""

    def __init__(self, recording: Recording) -> None:
        self.graph = Graph()
        self.storages = Storages(self.graph, recording)
        self.draws: list[Callable[[], Any]] = []  # in the order in which eager torch draws
        for call in recording.calls:
            self._lower(call)
        self.result = map_nest(self._read, recording.result)

    def _lower(self, call: Call) -> None:
        name = call.op.overloadpacket.__name__
        name = name if name in RULES else name.removesuffix("_")
        if name not in RULES or call.op.namespace != "aten":
            raise UnsupportedError(str(call.op))
        results = leaves(call.result)
        first = next(view for view in results if view is not None)
        site = Site(
            self.graph,
            first.shape,
            numpy_type(first.dtype),
            noise=functools.partial(self._noise, first),
            assign=lambda position, value: self.storages.write(call.args[position], value),
        )
        args = map_nest(self._read, call.args)
        kwargs = {k: map_nest(self._read, v) for k, v in call.kwargs.items()}
        kwargs = {k: v for k, v in kwargs.items() if k not in _ALLOCATION and v is not None}
        try:
            inspect.signature(RULES[name]).bind(site, *args, **kwargs)
        except TypeError:
            raise UnsupportedError(f"{call.op} with these arguments") from None
        values = RULES[name](site, *args, **kwargs)
        for view, value in zip(results, leaves(values), strict=True):
            if view is not None and value is not None:
                fits = value.size == np.prod(view.shape)
                self.storages.write(view, value.reshape(view.shape) if fits else value)

    def _read(self, leaf: Any) -> Any:
        return self.storages.read(leaf) if isinstance(leaf, View) else leaf

    def _noise(
        self, result: View, fill: Callable[[Tensor], Any], like: Value | None = None
    ) -> Value:
        """A graph input that `fill` draws again before each replay."""
        if like is None:
            buffer = torch.empty_strided(result.shape, result.stride, dtype=result.dtype)
        else:
            buffer = torch.from_numpy(np.empty(like.shape, like.dtype))
        self.draws.append(functools.partial(fill, buffer))
        bound = buffer.contiguous()
        if bound is not buffer:  # torch fills in memory order, so the layout is part of the draw
            self.draws.append(functools.partial(bound.copy_, buffer))
        value = self.graph.input(tuple(bound.shape), numpy_type(bound.dtype))
        self.storages.inputs[value] = bound
        return value
