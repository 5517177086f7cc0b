"""What is done with a trained policy: loading, scoring and exporting it."""
