"""One run, in the terms of RL: its agent, its cycle, its evaluators, and its folder."""
