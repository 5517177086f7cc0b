"""Returns and running statistics: the loops that NumPy cannot vectorise."""

import numpy as np

from trainer.system.compiling import compiled


@compiled
def lambda_returns(
    reward: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """G[t] = r[t] + γ ((1 − λ) V(s[t+1]) + λ G[t+1]), for [time, env] arrays.

    A termination contributes no future. A truncation, and the last row, contribute V(s[t+1]).
    λ = 0 gives TD(0), λ = 1 gives TD(1), and G − V is the generalised advantage estimate.
    """
    if lam == 0:  # No step depends on another, so this runs in vector registers.
        return np.asarray(reward + np.float32(gamma) * next_value * ~terminated, np.float32)
    steps, n_envs = reward.shape
    returns = np.empty((steps, n_envs), np.float32)
    for t in range(steps - 1, -1, -1):
        for env in range(n_envs):
            future = next_value[t, env]
            if terminated[t, env]:
                future = 0.0
            elif not truncated[t, env] and t + 1 < steps:
                future += lam * (returns[t + 1, env] - future)
            returns[t, env] = reward[t, env] + gamma * future
    return returns


@compiled
def n_step_returns(
    indices: np.ndarray,
    end: int,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    steps: int,
    gamma: float,
    scale: float,
    limit: float,
) -> tuple[np.ndarray, ...]:
    """Follow each transition for up to `steps`, stopping at an episode's end and at index `end`.

    An index is `time * n_envs + env`, and the arrays are a [row, env] ring. Returns the discounted
    reward, the discount of what follows, weights of 1, and three places in the ring: of the first
    transition, of the last one taken, and of the row after that.
    """
    rows, n_envs = reward.shape
    total, discount = np.empty(len(indices), np.float32), np.empty(len(indices), np.float32)
    last = np.empty_like(indices)
    for i, index in enumerate(indices):
        value, factor = 0.0, 1.0
        for taken in range(1, steps + 1):
            row, env = index // n_envs % rows, index % n_envs
            value += factor * min(max(reward[row, env] * scale, -limit), limit)
            factor = 0.0 if terminated[row, env] else factor * gamma
            if (
                terminated[row, env]
                or truncated[row, env]
                or taken == steps
                or index + n_envs >= end
            ):
                break
            index += n_envs
        total[i], discount[i], last[i] = value, factor, index
    size, ones = rows * n_envs, np.ones(len(indices), np.float32)
    return total, discount, ones, indices % size, last % size, (last + n_envs) % size


@compiled
def steps_to_episode_end(
    indices: np.ndarray, end: int, terminated: np.ndarray, truncated: np.ndarray, most: int
) -> np.ndarray:
    """How many stored transitions of the same episode follow each one, up to `most`."""
    rows, n_envs = terminated.shape
    counts = np.zeros_like(indices)
    for i, index in enumerate(indices):
        row, env = index // n_envs % rows, index % n_envs
        while counts[i] < most and index + (counts[i] + 1) * n_envs < end:
            if terminated[row, env] or truncated[row, env]:
                break
            counts[i] += 1
            row = (row + 1) % rows
    return counts


@compiled
def running_returns(
    carried: np.ndarray, reward: np.ndarray, ended: np.ndarray, gamma: float
) -> np.ndarray:
    """R[t] = γ R[t−1] + r[t], restarting after each episode. `carried` is R, updated in place."""
    returns = np.empty(reward.shape)
    for t in range(reward.shape[0]):
        for env in range(reward.shape[1]):
            returns[t, env] = gamma * carried[env] + reward[t, env]
            carried[env] = 0.0 if ended[t, env] else returns[t, env]
    return returns


@compiled
def add_to_moments(moments: np.ndarray, rows: np.ndarray) -> None:
    """Welford's update of [3, entry] counts, means and variances, by [row, entry] data."""
    for row in rows:
        for i in range(len(row)):
            count = moments[0, i] = moments[0, i] + 1
            error = row[i] - moments[1, i]
            moments[1, i] += error / count
            moments[2, i] += (error * (row[i] - moments[1, i]) - moments[2, i]) / count
