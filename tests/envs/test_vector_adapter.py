"""Environments that are already vectorised."""

import dataclasses
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from support.envs import Bootstrap, Spaces
from support.runs import metrics, small, train
from trainer import ConfigError, load_policy
from trainer.envs.factory import EnvFactory
from trainer.envs.vector.adapter import VectorAdapter


class Counter(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return (
            np.full(1, self.t, "f"),
            1.0,
            over and self.t == 2,
            over and self.t != 2,
            {"t": self.t},
        )


class Many(gym.vector.SyncVectorEnv):
    def __init__(self, num_envs, mode, make=lambda i: Counter(2 + i)):
        super().__init__([lambda i=i: make(i) for i in range(num_envs)], autoreset_mode=mode)


every_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


@every_mode
def test_every_mode_gives_the_same_transitions(mode):
    envs = VectorAdapter(EnvFactory.resolve(None, Many, {"mode": mode}), 2)
    before, seen, episodes = envs.reset(0)["observation"].copy(), [[], []], set()
    for _ in range(12):
        step = envs.step(np.zeros(2, int))
        for env in {0, 1} - set(step.skipped):
            after = (step.final_obs if env in step.ended else step.obs)["observation"][env, 0]
            seen[env].append((before[env, 0], after, step.terminated[env], step.truncated[env]))
        episodes |= {(e.env, e.reward, e.length, e.info["t"]) for e in step.episodes}
        before = step.obs["observation"].copy()
    assert seen[0][:4] == [(0, 1, False, False), (1, 2, True, False)] * 2
    assert seen[1][:6] == [(0, 1, False, False), (1, 2, False, False), (2, 3, False, True)] * 2
    assert episodes == {(0, 2, 2, 2), (1, 3, 3, 3)}


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_next_step_mode_bootstraps_and_trains_on_no_reset_step(name, tmp_path):
    kwargs = {"mode": AutoresetMode.NEXT_STEP, "make": lambda i: Bootstrap()}
    algorithm = small(name, learning_rate=1e-2, gamma=0.9)
    train(
        tmp_path,
        env_class=Many,
        env_kwargs=kwargs,
        algorithm=algorithm,
        n_envs=4,
        n_epochs=50,
        eval_every=0,
    )
    assert load_policy(tmp_path).act(Bootstrap.HALL) == 1


def test_explained_variance_counts_no_reset_step(tmp_path):
    """With γ = 0 every target is the reward of 1, so there is no variance to explain."""
    for gamma in (0, 0.9):
        settings = {"env_kwargs": {"mode": AutoresetMode.NEXT_STEP}, "eval_every": 0, "n_epochs": 1}
        train(
            tmp_path / f"{gamma}", env_class=Many, algorithm=small("A2C", gamma=gamma), **settings
        )
        assert ("diagnostics/explained_variance" in metrics(tmp_path / f"{gamma}")[0]) == (
            gamma > 0
        )


@every_mode
@pytest.mark.parametrize("recurrent", [False, True])
def test_nested_and_masked_spaces_train(mode, recurrent, tmp_path):
    def make(i):
        observations = gym.spaces.Dict(
            a=gym.spaces.Discrete(3, start=1), b=gym.spaces.Box(0, 1, (2,))
        )
        return Spaces(observations, gym.spaces.Discrete(5), masks="info")

    algorithm = small("PPO", recurrent=recurrent, sequence_length=4)
    train(tmp_path, env_class=Many, env_kwargs={"mode": mode, "make": make}, algorithm=algorithm)
    assert metrics(tmp_path)[-1]["eval/episode_length"] >= 1


class Counted(gym.vector.VectorWrapper):
    steps = 0

    def step(self, actions):
        self.steps += 1
        return super().step(actions)

    def state_dict(self):
        return self.steps

    def load_state_dict(self, state):
        self.steps = state


def test_a_wrappers_state_is_kept_but_does_not_pass_for_the_environments(tmp_path, caplog):
    source = functools.partial(gym.make_vec, "CartPole-v1")
    settings = {"env_class": source, "wrappers": [Counted]}
    settings["callbacks"] = [lambda run: run.log("my/steps", run.envs.call("steps")[0])]
    for epochs in (1, 2):
        train(tmp_path, **settings, n_epochs=epochs)
    assert "start new episodes" in caplog.text and metrics(tmp_path)[-1]["my/steps"] == 64
    assert load_policy(tmp_path).act(np.zeros(4)) in (0, 1)


class Undeclared(Many):
    """It has no `autoreset_mode`, and gives final observations under `key`, as older ones do."""

    def __init__(self, num_envs, mode, key=None):
        super().__init__(num_envs, mode)
        self.metadata, self.key = {}, key

    def step(self, actions):
        *result, info = super().step(actions)
        if "final_obs" in info:
            finals, ended = info.pop("final_obs"), info.pop("_final_obs")
            lengths = info["final_info"]["t"]
            info["final_info"] = [{"t": t} if ended[i] else None for i, t in enumerate(lengths)]
            info |= {self.key: finals} if self.key else {}
        return *result, info


def first_episodes(setting=None, **kwargs):
    """Of environment 1: the reward, length, last info and final observation."""
    factory = dataclasses.replace(
        EnvFactory.resolve(None, Undeclared, kwargs), autoreset_mode=setting
    )
    found = []
    with VectorAdapter(factory, 2) as envs:
        envs.reset(0)
        for _ in range(8):
            step = envs.step(np.zeros(2, int))
            final = step.final_obs["observation"][1, 0]
            found += [(e.reward, e.length, e.info["t"], final) for e in step.episodes if e.env]
    return found


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_final_observations_show_same_step_mode(key, caplog):
    assert first_episodes(mode=AutoresetMode.SAME_STEP, key=key) == [(3, 3, 3, 3)] * 2
    assert not caplog.text


def test_next_step_mode_is_a_guess_that_is_announced_and_checked(caplog):
    assert first_episodes(mode=AutoresetMode.NEXT_STEP) == [(3, 3, 3, 3)] * 2
    assert caplog.text.count("Set train_rl.autoreset_mode") == 1
    with pytest.raises(ConfigError, match="does not spend that step on a reset"):
        first_episodes(mode=AutoresetMode.SAME_STEP)


def test_the_setting_gives_the_mode():
    assert first_episodes("disabled", mode=AutoresetMode.DISABLED) == [(3, 3, 3, 3)] * 2
    assert first_episodes("same_step", mode=AutoresetMode.SAME_STEP) == [(3, 3, 3, 2)] * 2
