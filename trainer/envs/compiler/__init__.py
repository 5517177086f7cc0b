"""The environment compiler: a user's `step` and `reset`, as they are, to machine code.

In the order in which it works:

1. `episodes.py` is what is compiled: a step and a reset, with the user's inlined into them.
2. `translator/` makes one pass over that Python and writes LLVM. It finds functions by
   `source.py`, takes NumPy's and the built-ins from `library/`, and notes `obstacles.py`.
3. `passes.py` repeats the pass until `facts.py`, the `types.py` of the state, have settled. What
   never changes is in `constants.py`.
4. `garbage.py` and `runtime.py` add the collector, the generator and the loop over environments.
5. `machine_code.py` has LLVM compile that, through a cache.
6. `program.py` gives each environment its `rows.py` of memory, which `memory.py` fills and reads.
7. `vec_env.py` is the backend, with `checking.py` against Python and `saving.py` for checkpoints.
"""
