"""Jobs, each in a process of its own: what they do, and how they are started and shown."""
