"""Sweeps: a run for every combination of seeds and settings."""
