"""The running statistics, against ones worked out step by step."""

from types import SimpleNamespace

import numpy as np
import pytest

from support.rings import N_ENVS, fill, new_ring
from trainer.run.normalization import Normalization


@pytest.mark.parametrize("seed", range(3))
def test_rewards_are_scaled_by_the_discounted_returns_of_real_transitions(seed):
    steps, gamma = 200, 0.9
    policy = SimpleNamespace(normalizer=SimpleNamespace(leaves=[]))
    algorithm = SimpleNamespace(policy=policy, gamma=gamma, cycle_steps=steps)
    normalization = Normalization(algorithm, ring := new_ring(steps), rewards=True)
    history = fill(ring, steps, seed)
    normalization.before_learning()

    carried, returns = np.zeros(N_ENVS), []
    for index, (_, _, reward, _, terminated, truncated) in sorted(history.items()):
        returns.append(gamma * carried[index % N_ENVS] + reward)
        carried[index % N_ENVS] = 0 if terminated or truncated else returns[-1]
    assert len(returns) < steps * N_ENVS
    assert ring.reward_scale == pytest.approx(1 / np.std(returns), rel=1e-4)
