"""Making environments and stepping many at once. Nothing here imports torch."""
