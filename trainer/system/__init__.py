"""The process and its machine: cores, threads, signals and seeds. Knows nothing of RL."""
