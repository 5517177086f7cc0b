"""Timings and long learning runs. Run each as `python -m benchmarks.NAME` from a checkout."""
