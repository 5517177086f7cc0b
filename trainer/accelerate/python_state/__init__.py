"""The Python side of a replay: what a function reads and changes, other than tensors' contents."""
