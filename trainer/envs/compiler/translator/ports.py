"""The arrays through which compiled code takes its action and gives its results."""

import numpy as np

from trainer.envs.compiler.registry import primitive
from trainer.envs.compiler.translator import arrays, calls
from trainer.envs.compiler.translator.context import Context
from trainer.envs.compiler.types import WORD, Value, python_value


@primitive()
def port(ctx: Context, name: Value, shape: Value, dtype: Value) -> Value:
    """This environment's row of an array. The table has each one's address and its rows' stride."""
    code, known_ports = ctx.code, ctx.found.ports
    entry = 2 * WORD * known_ports.setdefault(name.type.value, len(known_ports))
    offset = code.multiply("%env", code.read("i64", "%ports", entry + WORD))
    data = code.at(code.read("ptr", "%ports", entry), offset)
    sizes, element = python_value(shape.type), np.dtype(dtype.type.value)
    return arrays.View(element, sizes, arrays.dense_strides(ctx, sizes, element), data, data).value


@primitive(splits=False)
def for_each(ctx: Context, items: Value, function: Value) -> None:
    """Call a function on each item of a constant tuple, however long."""
    for item in python_value(items.type):
        calls.call(ctx, function, [calls.constant(ctx, item)])
