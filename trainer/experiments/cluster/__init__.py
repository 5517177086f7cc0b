"""Jobs on a Ray cluster, with their folders mirrored on this machine."""
