"""A ring filled with a random history, and that history as a plain dict."""

import numpy as np

from trainer.envs.vector.base import Step
from trainer.experience.ring import Experience

N_ENVS, DEPTH = 3, 4
LAYOUT = {"id": ((), np.dtype(np.int64)), "frames": ((DEPTH, 2), np.dtype(np.uint8))}


def new_ring(steps, folder=None):
    return Experience(LAYOUT, ((), np.dtype(np.int64)), N_ENVS, steps, ["frames"], folder)


def fill(ring, count, seed, skips=True, each_step=lambda: None):
    """Returns transitions by index, as (obs, action, reward, next_obs, terminated, truncated)."""
    rng, ids, history = np.random.default_rng(seed), iter(range(10**9)), {}

    def following(obs=None):
        frames = rng.integers(256, size=(DEPTH, 2), dtype=np.uint8)
        if obs is not None and rng.random() < 0.95:
            frames[:-1] = obs["frames"][1:]
        return {"id": next(ids), "frames": frames}

    def stack(rows):
        return {name: np.array([row[name] for row in rows]) for name in LAYOUT}

    current = [following() for _ in range(N_ENVS)]
    ring.begin(stack(current))
    for time in range(count):
        fate = rng.choice(4, N_ENVS, p=[0.75, 0.1, 0.1, 0.05] if skips else [0.8, 0.1, 0.1, 0])
        action, reward = rng.integers(9, size=N_ENVS), rng.integers(9, size=N_ENVS).astype(float)
        after = [following(obs) for obs in current]
        for env, index in enumerate(range(time * N_ENVS, (time + 1) * N_ENVS)):
            if fate[env] < 3:
                history[index] = [
                    current[env],
                    action[env],
                    reward[env],
                    after[env],
                    fate[env] == 1,
                    fate[env] == 2,
                ]
            elif previous := history.get(index - N_ENVS):
                previous[5] = not previous[4]
        current = [following() if fate[env] else after[env] for env in range(N_ENVS)]
        ended, skipped = (np.flatnonzero(x).tolist() for x in (np.isin(fate, (1, 2)), fate == 3))
        ring.add(
            action,
            Step(stack(current), reward, fate == 1, fate == 2, stack(after), ended, (), skipped),
        )
        each_step()
    return history
