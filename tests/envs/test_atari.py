"""Atari's seeding, lives and FIRE, on the real emulator."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import trainer
from support.runs import metrics, train
from trainer.envs.factory import EnvFactory

pytest.importorskip("ale_py")
BACKENDS = [trainer.DummyVecEnv, trainer.NativeVecEnv]


def played(env, seed):
    rng = np.random.default_rng(0)
    seen = [env.reset(seed=seed)]
    seen += [env.step(rng.integers(env.action_space.n)) for _ in range(100)]
    return seen


@pytest.mark.parametrize("kwargs", [{}, {"mode": 4, "difficulty": 1}])
def test_a_seed_gives_ale_pys_own_game_without_loading_the_rom(kwargs, monkeypatch):
    from ale_py import roms

    ours, _ = EnvFactory.resolve("ALE/Breakout-v5", kwargs=kwargs).build(0)
    theirs = gym.make("ALE/Breakout-v5", **kwargs)
    expected = [played(theirs, seed) for seed in (2, 3)]
    assert not np.array_equal(expected[0][-1][0], expected[1][-1][0])  # by their sticky actions
    for seed in (0, 1):
        played(ours, seed)
    monkeypatch.delattr(roms, "get_rom_path")
    np.testing.assert_equal([played(ours, seed) for seed in (2, 3)], expected)


def lives_of_games(backend, name, n_envs, act):
    """For each environment's first game, how many episodes it was to the learner."""
    ends, games = np.zeros(n_envs, int), {}
    with backend(EnvFactory.resolve(name, wrappers=[trainer.Atari]), n_envs) as envs:
        envs.reset(0)
        for _ in range(1000):
            step = envs.step(act())
            ends += step.terminated
            for episode in step.episodes:
                games.setdefault(episode.env, ends[episode.env])
            if len(games) == n_envs:
                break
    return [games.get(env) for env in range(n_envs)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_breakout_serves_every_ball_to_a_policy_that_never_fires(backend):
    left = np.full(2, 3)
    assert lives_of_games(backend, "BreakoutNoFrameskip-v4", 2, lambda: left) == [5, 5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_last_life_ends_one_episode_although_the_game_lingers(backend):
    rng = np.random.default_rng(0)
    assert lives_of_games(backend, "QbertNoFrameskip-v4", 1, lambda: rng.integers(6, size=1)) == [4]


def test_native_breakout_trains_without_the_steps_that_pressed_fire(tmp_path):
    class Watching(trainer.A2C):
        def learn(self, experience, clock):
            rollouts.append(experience.latest(self.n_steps))
            return super().learn(experience, clock)

    rollouts = []
    settings = {"env_name": "ALE/Breakout-v5", "wrappers": [(trainer.Atari, {"screen_size": 16})]}
    settings |= {"vec_env_class": "NativeVecEnv", "accelerate": False, "eval_every": 0}
    train(tmp_path, algorithm=functools.partial(Watching, n_steps=400), n_epochs=1, **settings)
    (rollout,) = rollouts
    lost = rollout.terminated & ~rollout.skipped
    assert lost.sum() >= 10 and np.array_equal(rollout.skipped[1:], lost[:-1])
    assert metrics(tmp_path)[0]["train/episode_length"] > 400
