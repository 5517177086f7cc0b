"""Twenty environments in the styles that users write, a model's work and older than the compiler.

They are test data: do not adapt them to the compiler. `edited.py` has the edits that it asks for.
"""
