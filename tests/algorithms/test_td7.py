"""TD7's checkpoints of the best actor, and its sampler."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import trainer
from support.runs import held, small, train
from trainer.algorithms.td7 import Trial

KEEPING = {"keep_best_policy": True, "train_freq": 1, "gradient_steps": 1}


class Scripted(gym.Env):
    """Episodes of four steps, whose returns are given."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, returns):
        self.rewards, self.t = np.repeat(returns, 4) / 4, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.t += 1
        return action, self.rewards[self.t - 1], False, self.t % 4 == 0, {}


def test_the_policy_is_the_actor_whose_worst_episode_was_best(tmp_path):
    # Random actions, three short trials, and long ones against 90% of the best: 9, and then 9.5.
    returns = [99, 5, 10, 7, 12, 8, 9.5, 20, 30, 30]
    late = {"long_trials_after": 12, "long_trial_episodes": 2, "learning_starts": 4}
    settings = {"env_class": Scripted, "env_kwargs": {"returns": returns}, "n_envs": 1}
    settings |= {"steps_per_epoch": 4, "n_epochs": 10, "eval_every": 0, "accelerate": False}
    updates, kept = [], []
    with held(tmp_path, algorithm=small("TD7", **KEEPING, **late), **settings) as run:
        actor, policy = (
            net.head.output.bias for net in (run.algorithm.actor, run.algorithm.policy)
        )
        for _ in returns:
            judged = actor.clone()
            updates.append(run.train_epoch()["gradient_steps"])
            kept.append(torch.equal(policy, judged))
        best = run.policy.act([0.5])
    assert updates == [0, 4, 8, 12, 12, 20, 20, 28, 28, 36]
    assert kept == [True, True, True, False, False, False, False, True, False, True]
    assert trainer.load_policy(tmp_path).act([0.5]) == pytest.approx(best, abs=1e-6)
    with pytest.raises(trainer.ConfigError, match="TD7's critic is of its own class"):
        trainer.load_policy(tmp_path).q_values([0.5], [0.5])


def test_an_endless_episode_is_judged_too():
    trial = Trial()
    verdicts = [trial.add_step(1.0, False, 1) for _ in range(Trial.LONGEST_EPISODE)]
    assert verdicts[-1] == "passed" and not any(verdicts[:-1])


def test_checkpoints_need_one_environment(tmp_path):
    with pytest.raises(trainer.ConfigError, match="needs n_envs and train_freq of 1"):
        train(tmp_path, algorithm=small("TD7", **KEEPING), env_kwargs={"discrete": False})


def test_another_run_gives_its_best_actor_and_its_range_of_values_or_nothing(tmp_path):
    settings = {"env_kwargs": {"discrete": False}, "n_envs": 1, "n_epochs": 1, "accelerate": False}
    with held(tmp_path / "a", algorithm=small("TD7", **KEEPING), **settings) as run:
        run.train()
        source = run.algorithm
    assert not torch.equal(source.actor.head.output.bias, source.policy.head.output.bias)
    settings |= {"algorithm": small("TD7"), "seed": 1, "init_from": tmp_path / "a"}
    with held(tmp_path / "b", **settings) as run:
        assert torch.equal(run.algorithm.actor.head.output.bias, source.policy.head.output.bias)
        assert run.algorithm.critic.clip_range[0] == source.critic.clip_range[0] < 0
    with pytest.raises(trainer.ConfigError, match="work only together"):
        held(tmp_path / "c", **settings, init_parts=["encoder", "body"])


def test_a_setting_of_the_default_sampler_is_recorded(cli):
    lines = ["train_rl.algorithm = @TD7", "LossAdjusted.alpha = 0.9", "TD7.hidden_sizes = [4]"]
    lines += ["train_rl.env_name = 'Pendulum-v1'", "train_rl.total_steps = 8"]
    flags = ["--vec_env_class=DummyVecEnv", "--output_dir=out", "--config=train_rl.eval_every = 0"]
    status, _, err = cli(*flags, *(f"--config={line}" for line in lines))
    assert status == 0 and "no effect" not in err
    assert "LossAdjusted.alpha = 0.9" in Path("out/config.gin").read_text("utf-8")


def test_priorities_are_at_least_one_and_the_largest_is_found_anew(tmp_path):
    algorithm = small("TD7", learning_starts=1000)
    with held(tmp_path, algorithm=algorithm, env_kwargs={"discrete": False}, eval_every=0) as run:
        run.train_epoch()
        sampler, ring = run.algorithm.replay, run._run.agent.experience
        sampler.sample(ring, 1)
        sampler.report(np.array([0, 1, 2]), np.array([1000, 0.001, -32]))
        sampler.report(np.array([0]), np.array([0.5]))
        batch = sampler.sample(ring, 6700)
        assert (batch.weight == 1).all()
        np.testing.assert_allclose(np.bincount(batch.indices)[:4], [100, 100, 400, 100], atol=2)
        assert sampler.state_dict()["largest"] == pytest.approx(1000**0.4)
        for _ in range(248):
            sampler.report(np.array([0]), np.array([0.5]))
        assert sampler.state_dict()["largest"] == pytest.approx(4)
