"""One pass over an environment's Python, which writes LLVM as it goes.

It runs the code on types in place of values. What is constant is computed at once, every call is
inlined, and an operation on a union is written once for each option. `context.py` has what all
parts share. The others call one another as Python's semantics do, so they import each other whole.
"""
