"""A cost that is kept under its limit."""

import numpy as np
import pytest

import trainer
from support.envs import Costly
from support.runs import held, metrics, small, train
from trainer.algorithms.lagrangian_ppo import Multiplier


@pytest.mark.parametrize(("limit", "cost", "reward"), [(5, 5, 4.375), (30, 20, 10)])
def test_the_constrained_optimum_is_found(limit, cost, reward, tmp_path):
    settings = {"cost_key": "cost", "cost_limit": limit, "gamma": 0.5, "n_steps": 40}
    algorithm = small("LagrangianPPO", **settings, batch_size=128, learning_rate=0.01)
    lengths = {"n_envs": 16, "steps_per_epoch": 19_200, "eval_every": 0}
    train(tmp_path, env_class=trainer.Offers, algorithm=algorithm, **lengths)
    last = metrics(tmp_path)[-1]
    assert last["train/info_total/cost"] == pytest.approx(cost, rel=0.1)
    assert last["train/episode_return"] == pytest.approx(reward, rel=0.1)
    assert (last["diagnostics/multiplier"] > 0) == (limit < 20)
    with held(
        tmp_path / "next", env_class=trainer.Offers, algorithm=algorithm, init_from=tmp_path
    ) as run:
        assert (run.algorithm.multiplier.integral > 0) == (limit < 20)


def test_costs_add_up_across_rollouts_and_have_their_own_returns(tmp_path, monkeypatch):
    means = []
    monkeypatch.setattr(Multiplier, "move", lambda _, x, *rest: means.append(x))
    algorithm = small("LagrangianPPO", cost_key="cost", n_steps=2, gamma=0.5)
    settings = {"env_class": Costly, "n_envs": 1, "steps_per_epoch": 6, "accelerate": False}
    with held(tmp_path, algorithm=algorithm, normalize_rewards=True, **settings) as run:
        run.train_epoch()
        assert means == [3, 3]  # The first rollout ends no episode.
        samples, _ = run.algorithm.samples(run._run.agent.experience, 1)
        np.testing.assert_allclose(samples.extras["cost_target"], [1 + 0.5 * 1.5, 1.5])
    assert trainer.evaluate(tmp_path, episodes=1)["info_total"] == {"cost": 3}


def test_an_episode_that_resuming_cuts_short_adds_to_no_other(tmp_path, monkeypatch):
    means = []
    monkeypatch.setattr(Multiplier, "move", lambda _, x, *rest: means.append(x))
    algorithm = small("LagrangianPPO", cost_key="cost", n_steps=5)
    settings = {"env_class": Costly, "n_envs": 1, "steps_per_epoch": 5, "accelerate": False}
    for epochs in (1, 2):
        train(tmp_path, algorithm=algorithm, n_epochs=epochs, restore_envs=False, **settings)
    assert means == [3, 3]


def test_an_environment_without_the_cost_is_refused(tmp_path):
    with pytest.raises(trainer.ConfigError, match="'damage'"):
        train(tmp_path, algorithm=small("LagrangianPPO", cost_key="damage"))
