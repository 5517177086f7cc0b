"""What the algorithms share: their base classes, their saved state and their common losses."""
