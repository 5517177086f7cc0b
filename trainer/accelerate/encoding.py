"""A graph as the bytes of an ONNX model. The numbers are the field numbers of onnx.proto.

The `onnx` package would do this, but importing it takes most of a second of every start.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.accelerate.graph import Graph, UnsupportedError, Value

_OPSETS, _IR_VERSION = {"": 20, "com.microsoft": 1}, 9
_ELEMENT_TYPES = {
    **{"float32": 1, "float16": 10, "float64": 11, "bool": 9},
    **{"int8": 3, "int16": 5, "int32": 6, "int64": 7},
    **{"uint8": 2, "uint16": 4, "uint32": 12, "uint64": 13},
}


def encode_model(graph: Graph, outputs: Sequence[Value]) -> bytes:
    fields = [_field(2, "replay"), *(_field(12, _declaration(value)) for value in outputs)]
    for value in graph.needed(outputs):
        if value.op == "input":
            fields.append(_field(11, _declaration(value)))
        elif value.data is not None:
            header = _field(1, *value.shape) + _field(2, _element_type(value.dtype))
            fields.append(
                _field(5, header + _field(8, value.name) + _field(9, value.data.tobytes()))
            )
        else:
            fields.append(_field(1, _node(value)))
    opsets = (_field(1, domain) + _field(2, version) for domain, version in _OPSETS.items())
    return _field(1, _IR_VERSION) + _field(7, b"".join(fields)) + _field(8, *opsets)


def _node(value: Value) -> bytes:
    attributes = dict(value.attributes)
    index, count = attributes.pop("output", (0, 1))  # the i-th of an operator's n results
    return (
        _field(1, *(operand.name for operand in value.inputs))
        + _field(2, *(value.name + ("" if i == index else f"_{i}") for i in range(count)))
        + _field(4, "Expand" if value.op == "Spread" else value.op)
        + _field(7, attributes.pop("domain", ""))
        + _field(5, *(_attribute(*item) for item in attributes.items()))
    )


def _attribute(name: str, content: Any) -> bytes:
    if isinstance(content, tuple):
        return _field(1, name) + _field(20, 7) + _field(8, *content)
    content = _element_type(content) if isinstance(content, np.dtype) else content
    kind = 1 if isinstance(content, float) else 3 if isinstance(content, str) else 2
    return _field(1, name) + _field(20, kind) + _field(kind + 1, content)


def _declaration(value: Value) -> bytes:
    shape = _field(1, *(_field(1, size) for size in value.shape))
    tensor_type = _field(1, _element_type(value.dtype)) + _field(2, shape)
    return _field(1, value.name) + _field(2, _field(1, tensor_type))


def _element_type(dtype: np.dtype) -> int:
    if dtype.name not in _ELEMENT_TYPES:
        raise UnsupportedError(f"tensors of type {dtype}")
    return _ELEMENT_TYPES[dtype.name]


def _field(number: int, *items: Any) -> bytes:
    """Protobuf's wire format, for a field repeated once for each item."""
    parts = []
    for item in items:
        if isinstance(item, str | bytes):
            data = item.encode() if isinstance(item, str) else item
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
        elif isinstance(item, float):
            parts += [_varint(number << 3 | 5), struct.pack("<f", item)]
        else:
            parts += [_varint(number << 3), _varint(int(item) % (1 << 64))]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    data = bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    return bytes([*data, number])
