"""A function of tensors, recorded once and written as the body of a C function."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate import torch_internals
from trainer.accelerate.c_source.expressions import c_type
from trainer.accelerate.c_source.writer import Writer
from trainer.accelerate.compiler.program import Program
from trainer.accelerate.graph import Graph, UnsupportedError, Value
from trainer.accelerate.lowering import Lowered
from trainer.accelerate.observer import Observer
from trainer.accelerate.recording import Recording


class CFunction(NamedTuple):
    """The pieces of a C function, which needs <math.h> and <stdint.h>."""

    constants: list[str]  # definitions, which go before it
    temporaries: list[str]  # declarations, such as 'float t0[64];'
    statements: list[str]
    constant_bytes: int
    temporary_bytes: int


def as_c(
    fn: Callable[..., Sequence[Tensor]],
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    prefix: str,
) -> CFunction:
    """`fn(*inputs)` for inputs of these shapes, with all other tensors as constants.

    Inputs and outputs are dense C arrays with these names. Outputs are written last, so one may
    be an input too. It raises UnsupportedError for what C cannot do.
    """
    if torch_internals.missing:
        raise UnsupportedError(f"torch {torch.__version__} lacks {torch_internals.missing[0]}")
    tensors = [torch.tensor(array) for array in inputs.values()]
    observer = Observer()
    with torch.no_grad():
        recording = Recording(lambda: tuple(fn(*tensors)), observer=observer)
    if observer.obstacle:
        raise UnsupportedError(observer.obstacle)
    if recording.written:
        raise UnsupportedError("it changes a tensor of its own as it acts")
    lowered = Lowered(recording)
    graph = lowered.graph
    results = [graph.own_copy(value) for value in lowered.result]

    needed = graph.needed(results, with_effects=False)
    by_address = {x.numpy().ctypes.data: name for x, name in zip(tensors, inputs, strict=True)}
    noise = {draw.dense.numpy().ctypes.data for draw in lowered.draws}
    addresses = {x: x.attributes["data"].ctypes.data for x in needed if x.op == "input"}
    if noise.intersection(addresses.values()):
        raise UnsupportedError("it draws random numbers")
    arguments = {
        x: by_address[address] for x, address in addresses.items() if address in by_address
    }

    varying = {*arguments, *results}
    for value in needed:
        if varying.intersection(value.inputs):
            varying.add(value)
    computed = [x for x in needed if x in varying and x.op not in ("input", "View")]
    fixed = dict.fromkeys(x.base for value in computed for x in value.inputs if x not in varying)
    writer = Writer(computed, arguments, _data_of(graph, list(fixed)), prefix)
    for value, name in zip(results, outputs, strict=True):
        writer.copy_out(value, name)

    arrays = writer.temporaries
    return CFunction(
        writer.constants,
        [f"{c_type(dtype)} {name}[{size}];" for name, (dtype, size) in arrays.items()],
        [f"(void){name};" for name in inputs if name not in arguments.values()] + writer.lines,
        writer.constant_bytes,
        sum(dtype.itemsize * size for dtype, size in arrays.values()),
    )


def _data_of(graph: Graph, values: list[Value]) -> dict[Value, np.ndarray]:
    """What these values hold. Those that follow from the weights alone are computed now."""
    data = {x: x.attributes["data"] for x in values if x.op in ("input", "constant")}
    derived = {x: np.empty(x.shape, x.dtype) for x in values if x not in data}
    if derived:
        Program(graph, {graph.own_copy(x): memory for x, memory in derived.items()}, 1, None)()
    return data | derived
