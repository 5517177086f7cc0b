"""Configuration, checkpoints, metrics, progress and signals. Knows nothing of RL."""
