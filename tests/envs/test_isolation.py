"""Environments that disturb each other in one process get a process each, or are refused."""

import dataclasses
import functools
import itertools
import threading

import gymnasium as gym
import numpy as np
import pytest

import trainer
from support import runs
from support.envs import Levels, Spaces, Unrepeatable, Walk
from support.runs import metrics
from support.worlds import Belt, FallingBall, NoisyBelt, OnlyOne, ThreadBelt
from trainer.envs.factory import EnvFactory
from trainer.envs.vector.isolation import disturb_each_other

train = functools.partial(runs.train, one_env_per_process=None)


def factory(env_class, **kwargs):
    return dataclasses.replace(EnvFactory.resolve(None, env_class, kwargs), one_per_process=None)


class SeedsNumpy(Walk):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.x += np.random.normal()
        return super().step(action)


class Alternating(Walk):
    """Its first observations have a rhythm that matches trials taken in strict turns."""

    scenarios = itertools.cycle([0, 0, 5, 5])

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        return obs + next(self.scenarios), info

    def step(self, action):
        return np.zeros(self.observation_space.shape), 0.0, False, False, {}


class Static(Walk):
    """A large image of unseeded noise."""

    observation_space = gym.spaces.Box(0, 1, (40, 40))

    def reset(self, **kwargs):
        return np.random.default_rng().random((40, 40)), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class HiddenBelt(Belt):
    """Only the length of its episodes shows the shared world."""

    def look(self):
        return np.float32([0])


ONE_WALK = Walk()
MIXED = gym.spaces.Dict(a=gym.spaces.Box(2, np.inf, (2,)), b=gym.spaces.MultiBinary(2))


@pytest.mark.parametrize(
    ("made", "verdict"),
    [
        (factory(Belt), True),
        (factory(NoisyBelt), True),
        (factory(HiddenBelt), True),
        (factory(lambda: ONE_WALK), True),
        (factory(lambda: gym.wrappers.TimeLimit(ONE_WALK, 5)), True),
        (factory(OnlyOne), None),
        *((factory(env), False) for env in (Walk, Levels, Unrepeatable, SeedsNumpy, Static)),
        (factory(Alternating), False),
        (factory(functools.partial(Spaces, MIXED, MIXED)), False),  # one space's generator
        (factory(Spaces, observation_space=MIXED, action_space=MIXED), False),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_verdict(made, verdict):
    assert disturb_each_other(made) is verdict


def test_each_gets_a_worker_in_training_and_in_evaluation(tmp_path):
    train(tmp_path, env_class=Belt, vec_env_class="SubprocVecEnv", n_envs=3, n_epochs=1)
    (row,) = metrics(tmp_path)
    assert row["train/episode_length"] == row["eval/episode_length"] == 20


def test_pybullets_default_client_falls_as_if_alone():
    pytest.importorskip("pybullet")

    def heights(made):
        with trainer.SubprocVecEnv(made, 3) as envs:
            envs.reset(0)
            return [envs.step(np.zeros(3, int)).obs["observation"].copy() for _ in range(10)][-1]

    fallen = 10 * sum(range(1, 11)) / 240**2
    np.testing.assert_allclose(heights(factory(FallingBall)), 1 - fallen, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "disturb each other.*DummyVecEnv keeps all.*Use SubprocVecEnv"),
        ({"n_envs": 1}, "evaluation's too"),
        ({"env_class": lambda unpicklable=threading.Lock(): Belt()}, "DummyVecEnv keeps all"),  # noqa: B008
        ({"vec_env_class": "ThreadedVecEnv"}, "ThreadedVecEnv keeps all"),
        (
            {"vec_env_class": functools.partial(trainer.SubprocVecEnv, n_workers=1)},
            "n_workers is 1, for 2 environments",
        ),
        ({"env_class": Walk, "one_env_per_process": True}, "one_env_per_process is True, but"),
    ],
)
def test_a_backend_that_cannot_part_them_refuses(settings, message, tmp_path):
    with pytest.raises(trainer.ConfigError, match=message):
        train(tmp_path / "run", **{"env_class": Belt} | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "is_whole"),
    [
        ({"n_envs": 1}, True),
        ({"env_class": ThreadBelt, "vec_env_class": "ThreadedVecEnv"}, True),
        ({"one_env_per_process": False}, False),
    ],
)
def test_what_is_not_refused(settings, is_whole, tmp_path):
    train(tmp_path, **{"env_class": Belt, "eval_every": 0, "n_epochs": 1} | settings)
    assert (metrics(tmp_path)[0]["train/episode_length"] == 20) == is_whole


def test_the_trial_leaves_no_trace_in_the_trainers_process(tmp_path):
    built = []
    train(tmp_path, env_class=lambda: built.append(1) or Walk(), eval_every=0, n_epochs=1)
    assert len(built) == 2


def test_one_vector_environment_cannot_train_and_evaluate(tmp_path):
    one = gym.vector.SyncVectorEnv([Walk] * 2)
    with pytest.raises(trainer.ConfigError, match="the same vector environment every time"):
        train(tmp_path, env_class=lambda num_envs: one)
