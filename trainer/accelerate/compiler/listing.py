"""A compiled program as text, for a person to read."""

import collections

from trainer.accelerate.compiler.fusion import Step
from trainer.accelerate.compiler.memory import Plan
from trainer.accelerate.graph import Value

_KINDS = {"MatMul": "matrix product", "Transposed": "transpose"}
_PREFIXES = {"input": "in", "constant": "const"}


def listing(plan: Plan) -> str:
    """A heading for each step, and under it a line for each value that the step computes.

    `in0` is an input, `const0` a constant and `v0` a computed value. A view is written as what it
    looks into, followed by its own shape. A value in brackets is never written to memory.
    """
    names: dict[Value, str] = {}
    counts: collections.Counter[str] = collections.Counter()

    def name(value: Value) -> str:
        if value.number is not None:
            return f"{value.number:g}"
        base = plan.original(value.base)
        if base not in names:
            prefix = _PREFIXES.get(base.op, "v")
            names[base] = f"{prefix}{counts[prefix]}"
            counts[prefix] += 1
        return names[base] + (str(list(value.shape)) if value.op == "View" else "")

    lines = []
    for number, step in enumerate(plan.steps):
        lines.append(f"step {number}: {heading(step)}")
        for value in step.values:
            operands = ", ".join(map(name, value.inputs))
            result = name(value) if value in plan.stored(step) else f"({name(value)})"
            lines.append(
                f"    {result} = {_operator(value)}({operands}): {value.dtype}{list(value.shape)}"
            )
    return "\n".join(lines)


def heading(step: Step) -> str:
    """What kind of step it is."""
    value = step.values[0]
    if step.shape is not None:
        reduced = f", reducing axes {list(step.axes)}" if step.axes else ""
        return f"loop over {list(step.shape)}{reduced}"
    return "call in torch" if value.op == "Call" else _KINDS.get(value.op, value.op.lower())


def _operator(value: Value) -> str:
    if value.op == "Call":
        return value.attributes["call"].name
    return value.op + (value.attributes.get("by") or "")
