"""Wrappers see the environment that they would see without the trainer."""

import copy
import inspect
import pickle

import gymnasium as gym
import numpy as np
import pytest

import trainer
from support.envs import UNIT, Puzzle
from support.runs import metrics, train
from trainer.envs.factory import EnvFactory
from trainer.envs.vector.adapter import VectorAdapter


class Track(gym.Env):
    """A step pays 1, and an episode has `finish` steps."""

    observation_space, action_space = gym.spaces.Discrete(31), gym.spaces.Discrete(2)
    finish = 5

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return self.place, 1.0, self.place >= self.finish, False, {"action": action}

    def legal_moves(self):
        return [False, True]


def episodes(env_class, *wrappers, steps=10):
    """The reward and length of each episode that ends within the steps."""
    with trainer.DummyVecEnv(EnvFactory.resolve(None, env_class, {}, wrappers), 1) as envs:
        envs.reset(0)
        ended = [one for _ in range(steps) for one in envs.step(np.zeros(1, int)).episodes]
    return [(one.reward, one.length) for one in ended]


def tenfold(env):
    return gym.wrappers.TransformReward(env, lambda reward: 10 * reward)


def test_the_first_wrapper_is_given_the_environment_itself():
    track = Track()

    def shorter(env):
        assert env is track and type(env) is Track
        assert "seed" in inspect.signature(env.reset).parameters
        env.finish = 4
        return tenfold(env)

    assert episodes(lambda: track, shorter) == [(4, 4), (4, 4)]
    assert set(vars(track)) == {"finish", "place"}


def test_action_masker_of_sb3_contrib(tmp_path):
    from sb3_contrib.common.wrappers import ActionMasker

    train(
        tmp_path, env_class=Track, wrappers=[(ActionMasker, {"action_mask_fn": Track.legal_moves})]
    )
    assert [row["train/info/action"] for row in metrics(tmp_path)] == [1, 1, 1]


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_wrapper_may_look_ahead_in_a_copy(copier):
    class LookAhead(gym.Wrapper):
        def step(self, action):
            assert copier(self.env).step(action)[0] == self.env.place + 1
            return self.env.step(action)

    assert episodes(Track, LookAhead) == [(5, 5), (5, 5)]


def test_steps_that_an_environment_takes_by_itself_are_not_counted():
    class Settling(Track):
        def reset(self, **kwargs):
            super().reset()
            return self.step(0)[0], {}

    assert episodes(Settling, tenfold) == [(4, 4), (4, 4)]


@pytest.mark.parametrize("reward", [np.ones(2), {"speed": 1}, None, np.nan])
def test_a_wrapper_may_repair_the_reward(reward):
    class Odd(Track):
        def step(self, action):
            place, _, *rest = super().step(action)
            return place, reward, *rest

    assert episodes(Odd, (gym.wrappers.TransformReward, {"func": lambda _: 2.0})) == [(10, 5)] * 2


class Foreign:
    """No environment at all."""

    __slots__ = ("ticks",)


class Ported(gym.Env):
    observation_space, action_space = UNIT, gym.spaces.Discrete(2)

    def __init__(self, env):
        self.simulator = env

    def reset(self, *, seed=None, options=None):
        self.simulator.ticks = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.simulator.ticks += 1
        return np.zeros(1, "f"), 3.0, self.simulator.ticks == 4, False, {}


def test_a_wrapper_may_make_an_environment_of_something_else():
    assert episodes(Foreign, Ported) == [(12, 4), (12, 4)]
    with pytest.raises(trainer.ConfigError, match="Foreign is not an environment"):
        episodes(Foreign, tenfold)


def test_a_wrapper_may_port_the_old_interface():
    class Old(Track):
        def reset(self):
            return super().reset()[0]

        def step(self, action):
            place, reward, done, _, info = super().step(action)
            return place, reward, done, info

    class New(gym.Wrapper):
        def reset(self, **kwargs):
            return self.env.reset(), {}

        def step(self, action):
            place, reward, done, info = self.env.step(action)
            return place, reward, done, False, info

    assert episodes(Old, New, tenfold) == [(5, 5), (5, 5)]


def test_a_reused_array_does_not_fill_a_frame_stack():
    class Counting(Puzzle):
        def respond(self, choice):
            return self.obs / 2, 0.0, False, False

    factory = EnvFactory.resolve(None, Counting, {}, [(trainer.FrameStack, {"n_frames": 2})])
    with trainer.DummyVecEnv(factory, 1) as envs:
        envs.reset(0)
        assert envs.step(np.zeros(1, int)).obs["observation"][0, :, 0].tolist() == [1, 0.5]


def test_a_state_dict_may_be_all_of_an_environments_attributes(tmp_path):
    class Whole(Track):
        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    for epochs in (1, 2):
        train(tmp_path, env_class=Whole, wrappers=[tenfold], n_epochs=epochs)
    assert [row["train/episode_return"] for row in metrics(tmp_path)] == [5, 5]


def test_a_vector_wrapper_is_given_the_environment_itself():
    def check(env):
        assert type(env) is gym.vector.SyncVectorEnv
        return gym.wrappers.vector.TransformReward(env, lambda reward: 10 * reward)

    def many(num_envs):
        return gym.vector.SyncVectorEnv([Track] * num_envs)

    with VectorAdapter(EnvFactory.resolve(None, many, {}, [check]), 2) as envs:
        envs.reset(0)
        last = [envs.step(np.zeros(2, int)) for _ in range(5)][-1]
        assert (last.reward[0], last.episodes[0].reward) == (10, 5)
