"""Find two halves of a graph that do not depend on each other, such as an actor and a critic.

A thread that runs a whole branch keeps its weights and gradients in its own cache. For a small
batch that beats chunks of rows, whose gradients have to cross between cores.
"""

from collections.abc import Collection, Sequence

from trainer.accelerate.compiler.cuts import operands
from trainer.accelerate.compiler.matrices import product_cycles
from trainer.accelerate.graph import Value

BEFORE, FIRST, SECOND, AFTER = range(4)
_LEAST_SHARE = 0.4  # of the products' cycles, in the smaller branch


def branch_numbers(
    operations: Sequence[Value], outputs: Collection[Value]
) -> dict[Value, int] | None:
    """For each operation and output: `BEFORE`, in the `FIRST` or `SECOND` branch, or `AFTER`."""
    if any(value.op in ("Check", "Scatter") for value in operations):
        return None
    products: dict[Value, frozenset[Value]] = {}  # those that each operation depends on, or is
    for value in operations:
        earlier = (products.get(operand.base, frozenset()) for operand in operands(value))
        products[value] = frozenset([value] if value.op == "MatMul" else []).union(*earlier)
    halves = _halves([products[value] for value in operations if value.op == "MatMul"])
    if halves is None:
        return None

    numbers = dict.fromkeys(outputs, AFTER)  # so that no branch overwrites what the other reads
    readers: dict[Value, set[int]] = {value: set() for value in operations}
    for value in reversed(operations):
        if products[value]:
            inside = [n for n in (FIRST, SECOND) if products[value] <= halves[n - FIRST]]
            numbers[value] = inside[0] if inside else AFTER
        elif readers[value] >= {FIRST, SECOND}:
            numbers[value] = BEFORE
        else:
            numbers[value] = min(readers[value], default=AFTER)
        for operand in operands(value):
            readers.get(operand.base, set()).add(numbers[value])
    return numbers


def _halves(chains: Sequence[frozenset[Value]]) -> list[frozenset[Value]] | None:
    """Two sets of products of about equal cost, neither of which splits a chain."""
    groups: list[frozenset[Value]] = []
    for chain in chains:
        touched = [group for group in groups if group & chain]
        groups = [group for group in groups if not group & chain] + [chain.union(*touched)]

    def cycles(group: frozenset[Value]) -> float:
        return sum(map(product_cycles, group))

    halves: list[frozenset[Value]] = [frozenset(), frozenset()]
    for group in sorted(groups, key=cycles, reverse=True):
        halves[cycles(halves[1]) < cycles(halves[0])] |= group
    if min(map(cycles, halves)) <= _LEAST_SHARE * sum(map(cycles, halves)):
        return None
    # The earlier network's weights come first in the optimiser's vector, of which the calling
    # thread takes the first half.
    return sorted(halves, key=lambda half: not chains[0] <= half)
