"""Record a torch function once, then replay it with no Python in between. Knows nothing of RL."""
