"""Generated algorithms that keep state in Python, accelerated and held against eager torch."""
