"""Our classic-control environments against Gymnasium's, one step at a time."""

import gymnasium as gym
import numpy as np
import pytest

import trainer
from support.runs import metrics, train
from trainer.envs.factory import EnvFactory
from trainer.envs.native.classic import TASKS

# Half-widths of a box of states that includes the limits and the goals.
REACH = {"CartPole": [2.5, 3, 0.22, 3], "Acrobot": [3.1, 3.1, 12, 28], "Pendulum": [9, 8]}


@pytest.mark.parametrize("name", TASKS)
def test_steps_from_any_state_equal_gymnasiums(name):
    rng, real, ends = np.random.default_rng(0), gym.make(name).unwrapped, 0
    envs = trainer.NativeVecEnv(EnvFactory.resolve(name, kwargs={"max_episode_steps": 9999}), 1)
    envs.reset(0)
    real.action_space.seed(0)
    for number in range(1500):
        if number % 5 == 0:
            reach = np.array(REACH.get(name.split("-")[0], [0.9, 0.07]))
            envs.states[0] = rng.uniform(-reach, reach)
            envs.states[0, 0] -= 0.3 * ("Mountain" in name)
        real.reset()
        real.state, action = envs.states[0].copy(), real.action_space.sample()
        obs, reward, terminated, _, _ = real.step(action)
        step = envs.step(np.array([action]))
        ours = step.final_obs if terminated else step.obs
        np.testing.assert_allclose(ours["observation"][0], obs, rtol=1e-5, atol=1e-5)
        assert step.reward[0] == pytest.approx(reward, rel=1e-5, abs=1e-6)
        assert step.terminated[0] == terminated
        ends += terminated
    assert ends > 10 or name == "Pendulum-v1"


@pytest.mark.parametrize("name", TASKS)
def test_first_states_are_spread_like_gymnasiums(name):
    real = gym.make(name)
    theirs = np.array([real.reset(seed=seed)[0] for seed in range(2000)])
    ours = trainer.NativeVecEnv(EnvFactory.resolve(name), 2000).reset(0)["observation"]
    quantiles = [np.quantile(x, [0, 0.1, 0.9, 1], axis=0) for x in (ours, theirs)]
    assert (np.abs(quantiles[0] - quantiles[1]) <= 0.06 * np.ptp(theirs, axis=0)).all()


def test_the_time_limit_truncates():
    envs = trainer.NativeVecEnv(EnvFactory.resolve("Pendulum-v1"), 2)
    envs.reset(0)
    lengths = [e.length for _ in range(400) for e in envs.step(np.zeros((2, 1), "f")).episodes]
    assert lengths == [200] * 4


def test_evaluation_uses_the_real_environment(tmp_path):
    seen = []
    train(
        tmp_path,
        env_name="CartPole-v1",
        vec_env_class="NativeVecEnv",
        callbacks=[lambda run: seen.append(run.eval_envs.call("gravity"))],
    )
    assert seen[0] == [9.8, 9.8] and "eval/episode_return" in metrics(tmp_path)[-1]


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(trainer.ConfigError, match="no version of Pendulum-v1 with these arguments"):
        trainer.NativeVecEnv(EnvFactory.resolve("Pendulum-v1", kwargs={"g": 1.6}), 1)
