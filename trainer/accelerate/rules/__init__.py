"""The table of aten operators, by name. A rule serves every overload and the in-place form."""

# Importing a file adds its rules.
from trainer.accelerate.rules import (  # noqa: F401
    convolutions,
    elementwise,
    functions,
    indexing,
    joining,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    sources,
)
from trainer.accelerate.rules.table import RULES, Site

__all__ = ["RULES", "Site"]
