import types

import gymnasium as gym
import numpy as np
import pytest

import trainer
from support.rings import N_ENVS, fill, new_ring
from support.runs import held, metrics, small, train
from trainer.experience.prioritized import find_leaves, set_leaves
from trainer.experience.returns import add_to_moments
from trainer.experience.samplers import shuffled


def prepared(sampler):
    rng = np.random.default_rng(0)
    sampler.prepare(types.SimpleNamespace(rng=rng, gamma=0.9, return_steps=1, batch_size=60))
    return sampler


@pytest.fixture
def stored():
    ring = new_ring(20)
    history = fill(ring, 33, seed=2)
    return ring, {index: step for index, step in history.items() if index >= ring.start}


@pytest.mark.parametrize("kind", [trainer.Uniform, trainer.WithoutReplacement, trainer.Prioritized])
def test_every_stored_transition_is_drawn_about_equally_and_nothing_else(kind, stored):
    ring, history = stored
    drawn, counts = np.unique(prepared(kind()).sample(ring, 20_000).indices, return_counts=True)
    assert drawn.tolist() == sorted(history) and len(history) < len(ring)
    assert counts.max() < 1.5 * counts.min()


def test_without_replacement_repeats_nothing_within_a_pass(stored):
    ring, history = stored
    sampler = prepared(trainer.WithoutReplacement())
    drawn = np.concatenate([sampler.sample(ring, 7).indices for _ in range(9)])
    assert sorted(drawn[: len(history)]) == sorted(history)


@pytest.mark.parametrize("count", range(1, 20))
@pytest.mark.parametrize("size", [1, 2, 6])
def test_minibatches_cover_every_row_and_leave_none_alone(count, size):
    batches = list(shuffled(np.arange(count), size, np.random.default_rng(0), np.copy))
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert all(min(2, size, count) <= len(batch) <= size + 1 for batch in batches)


def test_slices_stay_inside_an_episode(stored):
    ring, history = stored
    slices = prepared(trainer.Slices(4)).sample(ring, 600).indices.reshape(-1, 4)
    allowed = {
        start
        for start in history
        if start + 3 * N_ENVS in history
        and not any(any(history.get(start + k * N_ENVS, [1] * 6)[4:]) for k in range(3))
    }
    assert (np.diff(slices) == N_ENVS).all() and set(slices[:, 0]) == allowed


def test_priorities_set_frequencies_and_weights(stored):
    ring, history = stored
    sampler, indices = (
        prepared(trainer.Prioritized(alpha=0.5, beta=0.4, eps=1e-9)),
        np.array(sorted(history)),
    )
    sampler.sample(ring, 1)
    sampler.report(indices, errors := np.arange(1.0, len(indices) + 1))
    batch, chance = sampler.sample(ring, 50_000, progress=0.5), errors**0.5 / (errors**0.5).sum()
    _, first, counts = np.unique(batch.indices, return_index=True, return_counts=True)
    np.testing.assert_allclose(counts / 50_000, chance, rtol=0.03)
    np.testing.assert_allclose(batch.weight[first], (chance / chance.min()) ** -0.7, rtol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 100])
def test_the_sum_tree_of_any_size_never_picks_an_empty_leaf(size):
    rng, tree = np.random.default_rng(size), np.zeros(2 * size)
    weights = rng.random(size) * (np.arange(size) % 3 == 0)
    set_leaves(tree, np.arange(size), weights)
    counts = np.bincount(find_leaves(tree, np.linspace(0, 1, 10_001)), minlength=size)
    np.testing.assert_allclose(counts / 10_001, weights / weights.sum(), atol=1e-3)
    assert not counts[weights == 0].any()


def test_running_moments_equal_those_of_all_the_data():
    data, moments = np.random.default_rng(0).normal(1e6, [1, 30], (500, 2)), np.zeros((3, 2))
    for part in np.array_split(data, 7):
        add_to_moments(moments, part)
    np.testing.assert_allclose(moments, [[500, 500], data.mean(0), data.var(0)], rtol=1e-8)


@pytest.mark.parametrize(("sampler", "low", "high"), [(trainer.Hindsight, 0.9, 1), (None, 0, 0.3)])
def test_hindsight_solves_bit_flipping_where_uniform_replay_does_not(sampler, low, high, tmp_path):
    options = {
        "hidden_sizes": [128],
        "learning_rate": 3e-3,
        "batch_size": 128,
        "buffer_size": 20_000,
    }
    algorithm = small(
        "DQN", sampler=sampler, gamma=0.9, gradient_steps=8, target_update_interval=300, **options
    )
    train(
        tmp_path,
        env_class=trainer.BitFlip,
        env_kwargs={"n_bits": 10},
        algorithm=algorithm,
        n_envs=8,
        steps_per_epoch=16_000,
        n_epochs=1,
        eval_episodes=50,
    )
    assert low <= metrics(tmp_path)[-1]["eval/info/is_success"] <= high


class Reach(trainer.BitFlip):
    """With a Box action, and a `compute_reward` that takes only one pair."""

    def __init__(self):
        super().__init__(3)
        self.action_space = gym.spaces.Box(0, 2.9, (1,))

    def step(self, action):
        return super().step(int(action[0]))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, desired_goal)) - 1


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_relabelled_rewards_and_endings_follow_the_new_goal(name, tmp_path):
    batches = []

    class Spy(trainer.Hindsight):
        def sample(self, *args):
            batches.append(super().sample(*args))
            return batches[-1]

    train(
        tmp_path, env_class=Reach, algorithm=small(name, sampler=Spy), vec_env_class="SubprocVecEnv"
    )
    for batch in batches:
        goals = [batch.next_obs[f"observation.{kind}_goal"] for kind in ("achieved", "desired")]
        reached = (goals[0] == goals[1]).all(1)
        np.testing.assert_array_equal(batch.obs["observation.desired_goal"], goals[1])
        np.testing.assert_array_equal(batch.reward, reached - 1.0)
        np.testing.assert_array_equal(batch.discount == 0, reached)
    assert np.mean([batch.reward == 0 for batch in batches]) > 0.4


class Shaped(gym.Wrapper):
    def __init__(self, env, shape):
        super().__init__(env)
        self.shape = shape

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, self.shape(reward, action), *rest


class Rejudged(Shaped):
    def compute_reward(self, *args):
        return self.shape(self.env.compute_reward(*args), None)


@pytest.mark.parametrize(
    ("wrapper", "shape", "is_fitted"),
    [
        (gym.wrappers.TransformReward, lambda reward, action=None: 5 * reward + 1, False),
        (Rejudged, lambda reward, action: 5 * reward + 1, False),
        (Shaped, lambda reward, action: 5 * reward + 1, True),
        (Shaped, lambda reward, action: reward - action / 10, True),
    ],
)
def test_relabelled_rewards_are_those_that_wrappers_give(
    wrapper, shape, is_fitted, tmp_path, caplog
):
    batches = []

    class Spy(trainer.Hindsight):
        def sample(self, *args):
            batches.append(super().sample(*args))
            return batches[-1]

    settings = {"env_class": trainer.BitFlip, "env_kwargs": {"n_bits": 3}, "eval_every": 0}
    settings["wrappers"] = [lambda env: wrapper(env, shape)]
    train(tmp_path, **settings, algorithm=small("DQN", sampler=Spy, batch_size=64))
    batch = batches[-1]
    goals = [batch.next_obs[f"observation.{name}_goal"] for name in ("achieved", "desired")]
    reached = np.equal(*goals).all(1)
    assert reached.any() and not reached.all()
    np.testing.assert_allclose(batch.reward, shape(reached - 1.0, batch.action), atol=0.05)
    assert ("where compute_reward gives" in caplog.text) == is_fitted


def test_the_fitted_rewards_go_on_in_a_resumed_run(tmp_path):
    settings = {"env_class": trainer.BitFlip, "env_kwargs": {"n_bits": 3}, "eval_every": 0}
    settings["wrappers"] = [(Shaped, {"shape": lambda reward, action: 5 * reward - action / 10})]
    settings["algorithm"] = small("DQN", sampler=trainer.Hindsight, exploration_fraction=0.01)
    train(tmp_path / "whole", **settings, n_epochs=2)
    for _ in range(2):
        with held(tmp_path / "parts", **settings, n_epochs=2) as run:
            run.train_epoch()
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
