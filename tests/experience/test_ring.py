"""The ring against a plain list of transitions, over random histories."""

import numpy as np
import pytest

import trainer
from support.rings import LAYOUT, N_ENVS, fill, new_ring


def assert_holds(ring, history, steps=1, gamma=0.5):
    indices = np.array([index for index in history if index >= ring.start])
    batch = ring.batch(indices, gamma, steps)
    for row, index in enumerate(indices):
        chain = [history[index]]
        while (
            len(chain) < steps and not any(chain[-1][4:]) and index + len(chain) * N_ENVS < ring.end
        ):
            chain.append(history[index + len(chain) * N_ENVS])
        assert batch.action[row] == chain[0][1]
        assert batch.reward[row] == sum(gamma**k * step[2] for k, step in enumerate(chain))
        assert batch.discount[row] == (0 if chain[-1][4] else gamma ** len(chain))
        for name in LAYOUT:
            np.testing.assert_array_equal(batch.obs[name][row], chain[0][0][name])
            np.testing.assert_array_equal(batch.next_obs[name][row], chain[-1][3][name])


@pytest.mark.parametrize("seed", range(20))
def test_n_step_transitions_stop_at_ends_and_at_the_write_position(seed, tmp_path):
    ring = new_ring(steps=2 + seed, folder=tmp_path if seed % 2 else None)
    assert_holds(ring, fill(ring, 5 + 3 * seed, seed), steps=1 + seed % 4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(10))
def test_segments_saved_along_the_way_rebuild_the_ring(seed):
    ring, rng, saved = new_ring(12), np.random.default_rng(seed), []

    def save(chance=0.2):
        if rng.random() < chance:
            saved.extend(ring.segments(since=saved[-1]["last"] if saved else 0))

    history = fill(ring, 60, seed, each_step=save)
    save(chance=1)
    copy = new_ring(12)
    for segment in saved:
        if segment["last"] >= ring.oldest_needed:
            copy.load_segment(segment)
    assert copy.end == ring.end
    assert_holds(copy, history, steps=3)


@pytest.mark.parametrize("lam", [0, 0.6, 1])
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(lam):
    ring, gamma = new_ring(30), 0.9
    history = fill(ring, 45, seed=1, skips=False)
    rollout = ring.latest(30)

    def value_of(obs):
        return np.sin(obs["id"], dtype=np.float32)

    returns = rollout.returns(value_of(rollout.obs), value_of, gamma, lam)
    for index in range(ring.start, ring.end):
        n_step, total = [], 0.0
        for k, later in enumerate(range(index, ring.end, N_ENVS)):
            _, _, reward, after, terminated, truncated = history[later]
            total += gamma**k * reward
            n_step.append(total + (not terminated) * gamma ** (k + 1) * np.sin(after["id"]))
            if terminated or truncated:
                break
        weights = [(1 - lam) * lam**k for k in range(len(n_step) - 1)] + [lam ** (len(n_step) - 1)]
        assert returns[index - ring.start] == pytest.approx(np.dot(weights, n_step), abs=1e-4)


def test_rewards_are_scaled_when_read():
    ring = new_ring(10)
    history = fill(ring, 5, seed=0, skips=False)
    ring.reward_scale, ring.reward_limit = 2.0, 10.0
    expected = [min(2 * step[2], 10) for step in history.values()]
    assert (
        ring.batch(np.arange(15), 0.9).reward.tolist()
        == ring.latest(5).reward.ravel().tolist()
        == expected
    )


def test_a_buffer_beyond_memory_is_refused_with_its_size():
    with pytest.raises(trainer.ConfigError, match=r"needs [\d,.]+ GB, and memory holds"):
        new_ring(10**13)
