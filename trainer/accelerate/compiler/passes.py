"""The compiler's passes, in order."""

from collections.abc import Mapping

import numpy as np

from trainer.accelerate.compiler.fusion import fuse
from trainer.accelerate.compiler.memory import Plan
from trainer.accelerate.graph import Graph, Value


def planned(graph: Graph, outputs: Mapping[Value, np.ndarray]) -> Plan:
    """The steps that compute `outputs`, each value in its place. `Program` writes their kernels."""
    values = graph.needed(list(outputs))  # drop what nothing uses
    plan = Plan(graph, values, outputs)
    plan.place_copies()  # compute a value straight into where it would be copied
    plan.set_steps(fuse(values, plan.same))  # group elementwise values and reductions into loops
    plan.protect_inputs()  # hold back an output whose old contents are still to be read
    plan.lend_memory()  # lay out the temporary values, reusing what is free
    return plan
