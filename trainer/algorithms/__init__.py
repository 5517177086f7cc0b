"""One file for each algorithm: its settings, its losses and its update."""
