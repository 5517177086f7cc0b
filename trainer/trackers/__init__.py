"""Weights & Biases and MLflow: a process beside the run sends them what its folder holds."""
