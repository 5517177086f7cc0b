"""Compare runs across seeds, as a page, a picture or a table. It reads data and runs nothing."""
