"""The shipped gin files. This file makes them installable as `trainer.configs`."""
