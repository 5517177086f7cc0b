"""Every seed of a run is a pure function of the run's seed."""

_MASK = (1 << 64) - 1
TRAINING_ENVS, EVALUATION_ENVS, EVALUATION_ACTIONS, NETWORKS, SAMPLING, GLOBALS = range(6)
CURIOSITY = 100
CALLBACKS = 200
TEAMS = 300


def derive_seed(*parts: int) -> int:
    """Mix integers with SplitMix64, into 31 bits, which every simulator takes."""
    x = 0
    for part in parts:
        x = (x + part + 0x9E3779B97F4A7C15) & _MASK
        x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
        x ^= x >> 31
    return x >> 33
