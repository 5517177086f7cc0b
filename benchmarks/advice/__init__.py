"""Check that advice fires on broken runs and mends them, and is silent on the shipped configs."""
