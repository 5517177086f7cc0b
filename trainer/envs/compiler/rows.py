"""The memory of one environment: a header, its fields, and then its heap."""

from trainer.envs.compiler.types import WORD

(
    TOP,  # the end of the heap
    LIMIT,  # that the top may reach. As much again lies beyond, for collecting garbage.
    HEAP,  # its start
    COLLECT_AT,  # the top at which garbage is next collected
    FAILURE,  # the index of what stopped the code, and the two numbers that it gave
    _,
    _,
    FIELDS,
) = (WORD * i for i in range(8))

OUT_OF_MEMORY = "one step or reset makes more arrays and lists than the environment's memory holds"
