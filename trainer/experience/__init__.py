"""Stored steps, and the rollouts and batches that are read from them."""
