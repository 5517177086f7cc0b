"""Matrix products."""

import math

from trainer.accelerate.graph import FLOAT32, UnsupportedError, Value
from trainer.accelerate.rules.reductions import total
from trainer.accelerate.rules.table import RULES, Site, rule


def product(a: Value, b: Value) -> Value:
    """a @ b, in the cheapest of three ways. Costs are rough processor cycles."""
    *stack, m, k = a.shape
    n = b.shape[-1]
    if k == 1:
        return a * b
    if a.dtype != FLOAT32 or not a.size * b.size:
        raise UnsupportedError("a product that is empty, or not of float32")

    def tiled(rows: int, right: Value) -> float:
        columns = right.shape[-1]
        return rows * k * -(-columns // 16) / 2 + (right.strides[-1] > 1) * k * columns / 3

    direct, swapped = tiled(m, b), tiled(n, a.transposed()) + (min(m, n) > 1) * m * n / 3
    along_rows = a.strides[-1] <= 1 and b.strides[-2] <= 1 and min(m, n) <= 4
    if along_rows and m * n * (k / 16 + 5) < min(direct, swapped):
        rows, columns = a.reshape([*stack, m, 1, k]), b.transposed().reshape([*stack, 1, n, k])
        return total(rows * columns, -1).reshape([*stack, m, n])
    if swapped < direct:
        return tiled_product(b.transposed(), a.transposed()).transposed()
    return tiled_product(a, b)


def tiled_product(a: Value, b: Value) -> Value:
    """The rows of `a`, and its columns, may each run over several axes."""
    if b.shape[-1] > 1 and b.strides[-1] != 1:
        b = b.unexpanded().dense().expand(b.shape) if b.strides[-1] else b.dense()
    rows = a.size // math.prod(b.shape[:-1])
    return a.graph.node("MatMul", a, b, shape=(*b.shape[:-2], rows, b.shape[-1]))


@rule("addmm", "baddbmm")
def _add_product(
    s: Site, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1
) -> Value:
    scaled = product(a, b).dense() * alpha
    return scaled + bias * beta if beta else scaled


RULES.update(
    mm=lambda s, a, b: product(a, b),
    bmm=lambda s, a, b: product(a, b),
    mv=lambda s, a, b: product(a, b.reshape([b.size, 1])),
    dot=lambda s, a, b: total(a * b, 0),
    vdot=lambda s, a, b: total(a * b, 0),
)
