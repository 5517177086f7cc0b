"""From a graph to machine code: fuse its loops, lay out its memory, and compile with LLVM."""
