"""Mistakes in a game or in its settings are named."""

import numpy as np
import pytest
from torch import nn

import trainer
from support import games
from support.runs import small, train

GENERATED = "pettingzoo.test.example_envs.generated_agents_parallel_v0:parallel_env"


@pytest.mark.parametrize(
    ("game", "binding", "words"),
    [
        ("Shifts", "teams = {'a': ['worker_0', 'worker_1']}", "worker_2 is in no team"),
        ("Shifts", "teams = {'a': ['*'], 'b': ['worker_2']}", "worker_2 is in two teams, 'a' and"),
        ("Shifts", "teams = {'a': ['wroker_0']}", "Did you mean 'worker_0'"),
        ("Shifts", "teams = {'a/b': ['*']}", "without a '/'"),
        ("Shifts", "teams = {'a': []}", "has no agents"),
        ("Messengers", "teams = {'all': ['*']}", "its spaces differ: speaker observes Box"),
        (GENERATED, "seed = 0", "has no possible_agents"),
        (GENERATED, "wrappers = [@Seats]", "Seats.observation_size"),
        ("Shifts", "self_play = @OpponentPool", "two players, and this one has 3"),
        ("Nim", "self_play = @PPO", "must be @OpponentPool"),
        ("Nim", "fixed_agents = {'*': 'random'}", "nobody to train"),
        ("Nim", "fixed_agents = {'player_1': 'randm'}", "is not 'random', the folder"),
        ("Nim", "fixed_agents = {'player_1': '.'}", "holds no checkpoint"),
        ("Nim", "fixed_agents = {'player_1': 'operator:add'}", "must take an observation"),
        ("Nim", "fixed_agents = {'player_1': 'builtins:len'}", "chose 2, which is not in Discrete"),
        ("Nim", "eval_fixed_agents = {'player_1': 'builtins:len'}", "chose 2"),
        ("Nim", "eval_fixed_agents = {'player_2': 'random'}", "no agent 'player_2'"),
        ("Nim", "algorithm = @VDN", "take turns"),
        ("Nim", "curiosity = @RND", "is for one agent, and Nim has several"),
        ("Nim", "async_mode = True", "is for one agent"),
        ("Nim", "vec_env_class = @NativeVecEnv", "has several agents"),
        ("Nim", "wrappers = ['gymnasium.wrappers:FlattenObservation']", "a wrapper for Gymnasium"),
        ("support.envs:Walk", "algorithm = @MAPPO", "has one agent. Use @PPO"),
        ("support.envs:Walk", "self_play = @OpponentPool", "Walk has one agent"),
    ],
)
def test_a_mistake_is_named_before_training(game, binding, words, cli, tmp_path):
    source = game if ":" in game else f"support.games:{game}"
    status, _, err = cli(
        "--vec_env_class=DummyVecEnv" if "vec_env" not in binding else "--seed=0",
        "--n_envs=2",
        "--config=train_rl.total_steps = 1",
        f"--config=train_rl.env_class = '{source}'",
        "--config=train_rl.one_env_per_process = False",
        f"--config=train_rl.{binding}",
    )
    assert status == 2 and words in err
    assert not (tmp_path / "runs").exists()


def test_a_saved_run_whose_spaces_differ_is_refused(tmp_path):
    train(tmp_path / "walk", n_epochs=1, accelerate=False)
    with pytest.raises(trainer.ConfigError, match="cannot play player_1, whose observations are"):
        train(tmp_path / "nim", env_class=games.Nim, fixed_agents={"player_1": tmp_path / "walk"})


def test_a_function_may_not_make_an_illegal_move(tmp_path):
    with pytest.raises(trainer.ConfigError, match="chose 1, which its action mask forbids"):
        train(tmp_path, env_class=games.Nim, fixed_agents={"player_1": lambda _: 1})


def test_pqn_refuses_the_settings_of_an_actor_and_a_critic(tmp_path):
    with pytest.raises(trainer.ConfigError, match="takes no ent_coef"):
        train(tmp_path, algorithm=small("PQN", ent_coef=0.1))


def breaking(change):
    class Broken(games.Shifts):
        def step(self, actions):
            return change(self, *super().step(actions))

    return Broken


def vanishing(env, *result):
    env.agents.remove("worker_0")
    return result


def intruding(env, *result):
    env.agents.append("stranger")
    return result


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (vanishing, "worker_0 has left `agents`, neither terminated nor truncated"),
        (intruding, "stranger is not one of its possible_agents"),
        (lambda _, obs, *rest: ({}, *rest), "for worker_0, there is no observation"),
        (
            lambda _, obs, *rest: (obs | {"worker_1": [np.nan]}, *rest),
            "observation.worker_1 is nan",
        ),
        (
            lambda _, obs, r, *rest: (obs, {"worker_1": np.inf}, *rest),
            "worker_1, the reward is inf",
        ),
    ],
)
def test_a_bad_value_names_its_agent(change, words, tmp_path):
    with pytest.raises(trainer.RunError, match=words):
        train(tmp_path, env_class=breaking(change), accelerate=False)


def test_a_mask_that_disappears_is_named(tmp_path):
    class Forgetful(games.Messengers):
        def info(self, agent):
            return {} if self.time else super().info(agent)

    with pytest.raises(trainer.RunError, match="for speaker, info has no 'action_mask'"):
        train(tmp_path, env_class=Forgetful, accelerate=False)


def test_vdn_does_not_add_up_rivals(tmp_path):
    with pytest.raises(trainer.ConfigError, match="rewards of the two rivals"):
        train(tmp_path, env_class=games.Gifts, algorithm=small("VDN"), self_play="OpponentPool")


def test_a_saved_run_with_its_own_encoder_needs_the_same_here(tmp_path):
    settings = {"env_class": games.Gifts, "n_epochs": 1, "accelerate": False, "eval_every": 0}
    train(tmp_path / "a", algorithm=small("PPO", encoder=lambda _: nn.Tanh()), **settings)
    settings["fixed_agents"] = {"friend_1": tmp_path / "a"}
    train(tmp_path / "b", algorithm=small("PPO", encoder=lambda _: nn.Tanh()), **settings)
    for other in (None, lambda _: nn.ReLU()):
        with pytest.raises(trainer.ConfigError, match="does not have the same"):
            train(tmp_path / "c", algorithm=small("PPO", encoder=other), **settings)
