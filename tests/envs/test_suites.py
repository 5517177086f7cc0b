"""The standard suites, each really stepped. One that is not installed is skipped."""

import sys

import gymnasium as gym
import numpy as np
import pytest

import trainer
from support.runs import ROOT, metrics, small, train
from trainer.envs.factory import EnvFactory

NEEDS = {"bullet": "pybullet_envs_gymnasium", "pong": "ale_py", "minigrid": "minigrid"}
NEEDS |= {"lunarlander": "Box2D", "hopper": "mujoco", "cheetah": "mujoco", "walker": "mujoco"}
NEEDS |= {"vizdoom": "vizdoom", "minatar": "minatar"}
NEEDS |= {"simple_": "mpe2", "tictactoe": "pettingzoo", "connect_four": "pettingzoo"}


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").glob("*.gin")))
def test_every_shipped_config_passes_check(config, cli):
    pytest.importorskip(
        next((module for word, module in NEEDS.items() if word in config), "gymnasium")
    )
    status, out, err = cli(
        "check",
        f"--config_file={config}",
        "--vec_env_class=DummyVecEnv",
        "--n_envs=1",
        "--eval_batch_size=1",
    )
    assert status == 0 and "in order" in out
    assert "no effect" not in err and "eager" not in err


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("Hopper-v5", "mujoco"),
        ("LunarLander-v3", "Box2D"),
        ("HopperBulletEnv-v0", "pybullet_envs_gymnasium"),
        ("MiniGrid-DoorKey-5x5-v0", "minigrid"),
        ("FrozenLake-v1", "gymnasium"),
        ("Blackjack-v1", "gymnasium"),
    ],
)
def test_a_suite_trains_in_workers(name, module, tmp_path):
    pytest.importorskip(module)
    train(
        tmp_path, env_name=name, vec_env_class="SubprocVecEnv", eval_episodes=1, eval_max_steps=50
    )
    assert metrics(tmp_path)[-1]["eval/episode_length"] >= 1


def test_minatar_trains_in_workers_and_its_episodes_depend_on_their_seeds_alone(tmp_path, caplog):
    pytest.importorskip("minatar")
    name, always_sticky = "MinAtar/Breakout-v1", {"sticky_action_prob": 1}
    env, _ = EnvFactory.resolve(name, kwargs=always_sticky).rendering().build(0)
    env.unwrapped.game.last_action = 1  # left, from an earlier episode
    before, _ = env.reset(seed=2**40)
    assert (env.step(0)[0][..., 0] == before[..., 0]).all()  # The paddle stays.
    assert env.render().dtype == np.uint8

    algorithm = small("PQN", encoder=trainer.SmallCNN)
    train(tmp_path, env_name=name, algorithm=algorithm, vec_env_class="SubprocVecEnv")
    policy = trainer.load_policy(tmp_path)
    assert policy.q_values(before).shape == (3,) and "eager" not in caplog.text


def test_minigrid_codes_are_one_hot_and_its_mission_is_left_out(tmp_path, caplog):
    pytest.importorskip("minigrid")
    train(tmp_path, env_name="MiniGrid-Empty-5x5-v0", eval_every=0, n_epochs=1)
    assert "Text is left out of the observation: observation.mission" in caplog.text
    policy = trainer.load_policy(tmp_path)
    assert isinstance(policy.observation_space["image"], gym.spaces.MultiDiscrete)
    assert policy.act(gym.make("MiniGrid-Empty-5x5-v0").reset()[0]) in policy.action_space


@pytest.mark.parametrize("backend", [trainer.DummyVecEnv, trainer.NativeVecEnv])
def test_atari_trains_on_lives_and_signs_but_reports_whole_games(backend):
    pytest.importorskip("ale_py")
    rng, rewards, lives = np.random.default_rng(0), [], 0
    with backend(EnvFactory.resolve("ALE/SpaceInvaders-v5", wrappers=[trainer.Atari]), 1) as envs:
        assert envs.reset(0)["observation"].shape == (1, 4, 84, 84) and envs.spec.stacked
        while not (step := envs.step(rng.integers(6, size=1))).episodes:
            rewards.append(step.reward[0])
            lives += step.terminated[0]
    assert lives == 2 and set(rewards) == {0, 1}
    assert step.episodes[0].reward >= 5 * sum(rewards)
    assert step.episodes[0].length >= 4 * len(rewards)


def test_an_atari_run_resumes_exactly(tmp_path):
    pytest.importorskip("ale_py")
    settings = {
        "env_name": "ALE/Breakout-v5",
        "wrappers": [trainer.Atari],
        "n_envs": 1,
        "eval_every": 0,
    }
    settings |= {
        "algorithm": small("DQN", gradient_steps=1, train_freq=16, exploration_fraction=0),
        "steps_per_epoch": 48,
    }
    train(tmp_path / "whole", **settings, n_epochs=4)
    for epochs in (2, 4):
        train(tmp_path / "parts", **settings, n_epochs=epochs)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_envpool_serves_other_tasks():
    pytest.importorskip("envpool")
    with trainer.NativeVecEnv(EnvFactory.resolve("Hopper-v5"), 2) as envs:
        envs.reset(0)
        while not (step := envs.step(np.ones((2, 3), "f"))).ended:
            pass
    row = step.ended[0]
    assert step.obs["observation"][row, 0] == pytest.approx(1.25, abs=0.01)  # standing again
    assert abs(step.final_obs["observation"][row, 1]) > 0.2  # fallen over


@pytest.mark.parametrize("name", ["InvertedPendulum-v5", "Humanoid-v5"])
def test_envpools_mujoco_trains_and_is_evaluated_on_gymnasiums(name, tmp_path, monkeypatch):
    pytest.importorskip("envpool")
    settings = {"env_name": name, "vec_env_class": "NativeVecEnv", "accelerate": False}
    with monkeypatch.context() as patch:  # as a run that was stored with envpool's own space
        patch.setattr("trainer.envs.native.libraries._in_float32", lambda space: space)
        train(tmp_path, n_epochs=1, eval_every=0, **settings)
    train(tmp_path, n_epochs=2, eval_episodes=1, **settings)
    assert metrics(tmp_path)[-1]["eval/episode_return"] > 0
    assert trainer.load_policy(tmp_path).action_space == gym.make(name).action_space


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(trainer.ConfigError, match=r"pip install 'rl-trainer\[minigrid\]'"):
        EnvFactory.resolve("MiniGrid-Unheard-v0")


def test_our_frame_stack_equals_gymnasiums():
    ours = trainer.FrameStack(gym.make("CartPole-v1"), 3)
    theirs = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3)
    assert ours.observation_space == theirs.observation_space
    seen = [[env.reset(seed=0), *(env.step(n % 2) for n in range(6))] for env in (ours, theirs)]
    np.testing.assert_equal(*seen)
