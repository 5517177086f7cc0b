"""Games with a known answer are learned."""

import functools

import numpy as np
import pytest

import trainer
from support import games
from support.runs import PAIRS, held, metrics, small, train

QUICK = {"n_envs": 16, "steps_per_epoch": 1536, "n_epochs": 4, "eval_every": 4, "eval_episodes": 40}
QUICK |= {"n_eval_envs": 8}


def quick(name, **settings):
    settings.setdefault("hidden_sizes", [32])
    return small(name, learning_rate=1e-2, batch_size=128, activation="relu", **settings)


def test_agents_that_leave_and_join_share_a_policy_and_know_who_they_are(tmp_path):
    result = train(tmp_path, env_class=games.Shifts, algorithm=quick("PPO", gamma=0), **QUICK)
    assert result.metrics["eval/episode_return"] == pytest.approx(11 / 3)
    assert result.metrics["eval/team/worker/episode_return"] == pytest.approx(11 / 3)
    assert result.metrics["eval/episode_length"] == 6
    assert metrics(tmp_path)[0]["train/episode_return"] < 3
    policies = [trainer.load_policy(tmp_path, agent=f"worker_{n}") for n in range(3)]
    assert [policy.act([1.0]) for policy in policies] == [1, 0, 1]


def test_agents_with_different_spaces_learn_together(tmp_path):
    result = train(tmp_path, env_class=games.Messengers, algorithm=quick("PPO"), **QUICK)
    assert metrics(tmp_path)[0]["train/episode_return"] < 0.8
    assert result.metrics["eval/episode_return"] == 1
    assert {"loss/team/speaker/policy", "loss/team/listener/policy"} <= set(result.metrics)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_reward_that_comes_on_the_other_players_turn_is_learned(name, tmp_path):
    algorithm = quick(name, **({"buffer_size": 4000} if name == "DQN" else {}))
    opponent = {"player_1": games.perfect_nim}
    settings = {
        "self_play": trainer.OpponentPool(snapshot_every=500),
        "eval_fixed_agents": opponent,
    }
    result = train(tmp_path, env_class=games.Nim, algorithm=algorithm, **settings, **QUICK)
    assert result.metrics["eval/episode_return"] == 1
    assert max(row["self_play/rating"] for row in metrics(tmp_path)) > 1030


@pytest.mark.parametrize(("name", "expected"), [("VDN", 2), ("PQN", 0)])
def test_vdn_serves_the_team_where_independent_learners_serve_themselves(name, expected, tmp_path):
    settings = QUICK | {"n_epochs": 2}
    result = train(tmp_path, env_class=games.Gifts, algorithm=quick(name, gamma=0), **settings)
    assert result.metrics["eval/episode_return"] == expected


def test_vdn_leaves_absent_agents_out(tmp_path):
    result = train(tmp_path, env_class=games.Shifts, algorithm=quick("VDN", gamma=0), **QUICK)
    assert result.metrics["eval/episode_return"] == pytest.approx(11 / 3)
    assert result.metrics["loss/q"] < 0.02  # Its rewards are certain, so nothing is left over.


@pytest.mark.parametrize(
    ("name", "game", "explains"),
    [
        ("MAPPO", games.Lookout, True),
        ("MAPPO", games.HiddenLookout, True),
        ("PPO", games.Lookout, False),
    ],
)
def test_mappos_critic_sees_the_state_or_the_teams_observations(name, game, explains, tmp_path):
    settings = QUICK | {"n_epochs": 3, "eval_every": 0, "accelerate": False}
    result = train(tmp_path, env_class=game, algorithm=quick(name), **settings)
    explained = result.metrics["diagnostics/explained_variance"]
    assert explained > 0.9 if explains else explained < 0.1
    assert trainer.load_policy(tmp_path, agent="scout_0").act([1.0]) in (0, 1)


@pytest.mark.parametrize(("name", "discrete"), [*dict(PAIRS).items(), ("LagrangianPPO", True)])
def test_every_online_algorithm_is_an_independent_learner(name, discrete, tmp_path):
    settings = {"env_class": games.Shifts, "env_kwargs": {"discrete": discrete}, "n_epochs": 1}
    with held(tmp_path, algorithm=small(name), accelerate=False, **settings) as run:
        before = [weight.clone() for weight in run.algorithm.collecting_policy.parameters()]
        line = run.train_epoch()
        after = run.algorithm.collecting_policy.parameters()
        assert any((old != new).any() for old, new in zip(before, after, strict=True))
    assert line["env_steps"] == 64 and 0 < line["train/episode_return"] < 11 / 3


def test_a_teams_costs_are_those_of_its_own_agents(tmp_path):
    costs = []

    class Watching(trainer.LagrangianPPO):
        def episode_costs(self, experience):
            costs.append(super().episode_costs(experience))
            return costs[-1]

    algorithm = functools.partial(Watching, **small("LagrangianPPO").keywords)
    result = train(tmp_path, env_class=games.Shifts, algorithm=algorithm, accelerate=False)
    assert set(np.concatenate(costs)) == {6 * 1, 2 * 2, 3 * 3}
    assert result.metrics["train/info_total/is_success"] == pytest.approx(19 / 3)
    assert result.metrics["train/info/is_success"] == 2
