"""The table of aten operators, by name. A rule serves every overload and the in-place form."""

from trainer.accelerate.rules import elementwise, indexing, layers, reductions, sources
from trainer.accelerate.rules.table import RULES, Site

__all__ = ["RULES", "Site", "elementwise", "indexing", "layers", "reductions", "sources"]
