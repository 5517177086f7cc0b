"""Recorded data: reading it into the ring, and writing it as a Minari dataset."""
