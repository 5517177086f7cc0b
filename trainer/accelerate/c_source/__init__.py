"""A graph as plain C99, for machines that have neither Python nor our compiler."""
