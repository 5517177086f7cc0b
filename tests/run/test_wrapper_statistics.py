"""The statistics of normalising wrappers are saved, and frozen wherever the policy is tried."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

import trainer
from support.onnx_models import session_of
from support.runs import held, metrics, small, train
from trainer.envs.layers import Layers
from trainer.envs.statistics import Normalizers, pooled


class Room(gym.Env):
    """Four readings of one temperature. A point for heating below 21 degrees, or not above."""

    observation_space, action_space = gym.spaces.Box(0, 40, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t = 21 + self.np_random.choice([-4, 4]) + self.np_random.random(), 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.t += 1
        reward = float(action == (self.level < 21))
        return np.float32([self.level]), reward, False, self.t == 5, {}


class OwnMoments(gym.ObservationWrapper):
    """With no switch to freeze it."""

    def __init__(self, env):
        super().__init__(env)
        self.seen = {"all": RunningMeanStd(shape=(1,))}

    def observation(self, observation):
        self.seen["all"].update(observation[None])
        return (observation - self.seen["all"].mean) / 4


class OwnState(gym.ObservationWrapper):
    update_running_mean, total, count = True, 0.0, 0

    def observation(self, observation):
        if self.update_running_mean:
            self.total, self.count = self.total + float(observation[0]), self.count + 1
        return (observation - self.total / self.count) / 4

    def state_dict(self):
        return self.total, self.count

    def load_state_dict(self, state):
        self.total, self.count = state


def rooms(num_envs):
    return gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Room] * num_envs))


LEARNING = {
    "env_class": Room,
    "algorithm": small("PPO", learning_rate=1e-2, gamma=0.0),
    "steps_per_epoch": 1024,
    "n_epochs": 1,
    "n_envs": 4,
    "eval_episodes": 12,
    "n_eval_envs": 12,  # so that no wrapper could measure the two levels by itself
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    train(folder, **LEARNING, wrappers=[NormalizeObservation, NormalizeReward])
    return folder


@pytest.mark.parametrize(
    "settings", [{"wrappers": [OwnMoments]}, {"wrappers": [OwnState]}, {"env_class": rooms}]
)
def test_every_kind_is_frozen_for_evaluation(settings, tmp_path):
    with held(tmp_path, **LEARNING | settings) as run:
        assert run.train_epoch()["eval/episode_return"] == run.evaluate()["mean_return"] == 5


def test_a_stored_run_is_evaluated_with_them(trained):
    wrappers = [NormalizeObservation, NormalizeReward]
    assert metrics(trained)[0]["eval/episode_return"] == 5
    assert trainer.evaluate(trained, env_class=Room, wrappers=wrappers)["mean_return"] == 5


def test_a_loaded_policy_freezes_an_environments_wrappers(trained, caplog):
    policy, env = trainer.load_policy(trained), NormalizeObservation(Room())
    assert "freeze_wrappers(env)" in caplog.text
    policy.freeze_wrappers(env)
    mean = env.obs_rms.mean.copy()
    assert all(env.step(policy.act(env.reset(seed=seed)[0]))[1] for seed in range(10))
    assert env.obs_rms.mean == mean == pytest.approx(21.5, abs=1)
    with pytest.raises(trainer.ConfigError, match="has the obs_rms"):
        policy.freeze_wrappers(Room())


def test_an_export_takes_raw_observations(trained, tmp_path):
    session = session_of(trainer.export(trained, tmp_path / "policy.onnx"))
    (actions,) = session.run(None, {"observation": np.float32([[17], [18], [25], [26]])})
    assert actions.tolist() == [1, 1, 0, 0]
    left_out = json.loads(session.get_modelmeta().custom_metadata_map["wrappers_not_included"])
    assert [name.rpartition(":")[2] for name in left_out] == ["NormalizeReward"]


def test_only_the_last_wrapper_to_change_observations_can_be_exported():
    inner = NormalizeObservation(Room())
    for env, is_last in [(NormalizeReward(inner), True), (trainer.FrameStack(inner), False)]:
        assert Normalizers(Layers(env)).state_dict()["obs_rms"]["is_last"] == is_last


def test_init_from_takes_them(trained, tmp_path):
    with held(tmp_path, **LEARNING, wrappers=[NormalizeObservation], init_from=trained) as run:
        assert run.evaluate()["mean_return"] == 5


def test_a_resumed_run_is_the_same(tmp_path, caplog):
    settings = {"env_class": Room, "wrappers": [NormalizeObservation, NormalizeReward, OwnMoments]}
    train(tmp_path / "whole", **settings, eval_every=1)
    for epochs in (1, 2, 3):
        train(tmp_path / "parts", **settings, eval_every=1, n_epochs=epochs)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert "new episodes" not in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_pooled_statistics_are_those_of_all_the_samples(seed):
    rng = np.random.default_rng(seed)
    parts = [rng.normal(rng.normal(0, 9), 2, (rng.integers(1, 50), 3)) for _ in range(4)]
    of_each = [{"x": {"mean": x.mean(0), "var": x.var(0), "count": len(x)}} for x in parts]
    found, whole = pooled(of_each)["x"], np.concatenate(parts)
    np.testing.assert_allclose([found["mean"], found["var"]], [whole.mean(0), whole.var(0)])
    assert found["count"] == len(whole)
