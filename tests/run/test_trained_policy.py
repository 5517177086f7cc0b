"""What a policy answers, on a live run's weights and on a checkpoint's."""

import functools
import shutil

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import trainer
from support import envs
from support.runs import RAINBOW, ROOT, held, small, train

OBSERVATION = [0.3, -1.0, 2.0]
EAGER = {"accelerate": False, "n_epochs": 1, "eval_every": 0}


def both_policies(folder, **settings):
    with held(folder, **EAGER | settings) as run:
        run.train()
    return run.policy, trainer.load_policy(folder)


class Choice(envs.Puzzle):
    """One step, which pays 100 for the first choice and 300 for the second."""

    def respond(self, choice):
        return (0, 0), 300.0 if choice > 0 else 100.0, True, False


@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_q_values_are_the_returns_in_the_environments_own_reward(name, tmp_path):
    explores = {"exploration_final_eps": 1.0} if name == "DQN" else {"ent_coef": 10.0}
    algorithm = small(name, learning_rate=1e-2, buffer_size=1000, **explores)
    settings = {"env_class": Choice, "normalize_rewards": True, "steps_per_epoch": 1500}
    for policy in both_policies(tmp_path, algorithm=algorithm, **settings | {"accelerate": True}):
        np.testing.assert_allclose(policy.q_values([1, 0]), [100, 300], rtol=0.05)
        assert policy.q_values([1, 0], 1) == policy.q_values([1, 0])[1]
        assert policy.q_values([1, 0], action_mask=[1, 0])[1] == -np.inf


def test_the_value_is_the_return_that_the_probabilities_lead_to(tmp_path):
    algorithm = small("PPO", learning_rate=1e-2, ent_coef=1.0)
    settings = {"env_class": Choice, "normalize_rewards": True, "steps_per_epoch": 1500}
    for policy in both_policies(tmp_path, algorithm=algorithm, **settings | {"accelerate": True}):
        probabilities = policy.probabilities([1, 0])
        assert policy.value([1, 0]) == pytest.approx(probabilities @ [100, 300], rel=0.15)
        drawn = policy.act_batch(np.tile([1, 0], (4000, 1)), deterministic=False)
        assert drawn.mean() == pytest.approx(probabilities[1], abs=0.03)
        assert policy.probabilities([1, 0], action_mask=[1, 0]).tolist() == [1, 0]


@pytest.mark.parametrize("name", ["TD3", "TQC", "DroQ"])
def test_q_of_a_box_action_is_the_critics_mean_at_the_scaled_action(name, tmp_path):
    algorithm = small(name, critic_hidden_sizes=[7, 5])
    with held(tmp_path, algorithm=algorithm, env_name="Pendulum-v1", **EAGER) as run:
        run.train()
    obs = {"observation": torch.tensor([OBSERVATION])}
    expected = run.algorithm.critic(obs, torch.tensor([[0.5]])).mean().item()
    for policy in (run.policy, trainer.load_policy(tmp_path)):
        assert policy.q_values(OBSERVATION, [1.0]) == pytest.approx(expected)  # of ±2
        with pytest.raises(ValueError, match="is not in Box"):
            policy.q_values(OBSERVATION, [3.0])


def test_noisy_layers_add_no_noise_to_q_values(tmp_path):
    live, loaded = both_policies(tmp_path, algorithm=small("DQN", **RAINBOW))
    assert live.q_values(OBSERVATION) == pytest.approx(loaded.q_values(OBSERVATION), abs=1e-6)
    assert live.q_values(OBSERVATION).argmax() == live.act(OBSERVATION)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_nested_observations_joint_actions_and_a_critic_with_keys_of_its_own(name, tmp_path):
    seen = spaces.Dict(place=envs.UNIT, colour=spaces.Discrete(3, start=2))
    taken = spaces.MultiDiscrete([2, 3], start=[1, -1])
    algorithm = small(name, actor_keys=["place"], critic_keys=["colour"])
    env_class = functools.partial(envs.Spaces, seen, taken)
    live, loaded = both_policies(tmp_path, algorithm=algorithm, env_class=env_class)
    red, blue = ({"place": [0.5], "colour": colour} for colour in (2, 4))

    probabilities = loaded.probabilities(red)
    drawn = loaded.act_batch([red] * 4000, deterministic=False)
    shares = [np.mean(drawn[:, 0] == 1 + i) for i in range(2)]
    shares += [np.mean(drawn[:, 1] == i - 1) for i in range(3)]
    np.testing.assert_allclose(probabilities, shares, atol=0.03)
    masked = loaded.probabilities(red, action_mask=[0, 1, 1, 0, 0])
    np.testing.assert_allclose(masked, [0, 1, 1, 0, 0], atol=1e-6)
    if name == "PPO":
        assert live.value(red) == loaded.value(red) != loaded.value(blue)
    else:
        assert live.q_values(red, [2, 0]) == loaded.q_values(red)[1, 1]
        assert loaded.q_values(red).shape == (2, 3)


def test_a_batch_is_taken_from_and_given_to_a_vector_environment(tmp_path):
    seen = spaces.Tuple([envs.UNIT, spaces.Discrete(3)])
    taken = spaces.Dict(push=envs.UNIT, gear=spaces.Discrete(3, start=1))
    env_class = functools.partial(envs.Spaces, seen, taken)
    _, policy = both_policies(tmp_path, env_class=env_class)
    vector = gym.vector.SyncVectorEnv([env_class] * 3)
    observations, _ = vector.reset(seed=0)
    actions = policy.act_batch(observations)
    assert actions in vector.action_space
    for row, observation in enumerate(zip(*observations, strict=True)):
        assert policy.act(observation)["push"] == pytest.approx(actions["push"][row], abs=1e-6)


def test_each_row_has_its_own_memory_which_only_acting_moves(tmp_path):
    algorithm = small("PPO", recurrent=True, sequence_length=4)
    batch, one = both_policies(tmp_path, algorithm=algorithm, env_kwargs={"discrete": False})
    fresh = one.value(OBSERVATION)
    assert one.value(OBSERVATION) == fresh
    first, second = one.act(OBSERVATION), one.act(OBSERVATION)
    assert one.value(OBSERVATION) != fresh and (first != second).all()

    batch.act_batch([OBSERVATION] * 2)
    batch.reset(np.array([False, True]))
    np.testing.assert_allclose(batch.act_batch([OBSERVATION] * 2), [second, first], atol=1e-7)
    with pytest.raises(ValueError, match="memory of 2 episodes.*reset"):
        batch.act(OBSERVATION)


def test_a_live_policy_follows_the_weights(tmp_path):
    with held(tmp_path, **EAGER) as run:
        policy = run.policy
        before = policy.value(OBSERVATION)
        run.train()
        assert before != policy.value(OBSERVATION)
    assert policy.value(OBSERVATION) == trainer.load_policy(tmp_path).value(OBSERVATION)


@pytest.mark.parametrize(
    ("name", "discrete", "method", "says"),
    [
        ("DQN", True, "value", r"DQN learns no V\(s\), so it has no value. Ask for q_values"),
        ("DQN", True, "probabilities", "has no probabilities. Ask for q_values"),
        ("PPO", True, "q_values", r"PPO learns no Q\(s, a\), so it has no q_values. Ask for its"),
        ("PPO", False, "probabilities", "no probabilities for actions in Box"),
        ("SAC", False, "q_values", r"cannot be listed. Ask about one: q_values\(observation, a"),
        ("PPO", True, "act_batch", "For a single observation, use act"),
    ],
)
def test_what_a_policy_does_not_have_is_named(name, discrete, method, says, tmp_path):
    settings = {"algorithm": small(name), "env_kwargs": {"discrete": discrete}}
    for policy in both_policies(tmp_path, steps_per_epoch=1, **settings):
        with pytest.raises(ValueError, match=says):
            getattr(policy, method)(np.array(OBSERVATION))


def test_a_policy_acts_without_its_training_archive_and_outlives_its_checkpoint(tmp_path):
    train(tmp_path, **EAGER)
    whole = trainer.load_policy(tmp_path)
    next(tmp_path.glob("checkpoints/*/training.safetensors")).unlink()
    partial = trainer.load_policy(tmp_path)
    assert partial.act(OBSERVATION) == whole.act(OBSERVATION)
    assert np.isfinite(whole.value(OBSERVATION))
    with pytest.raises(trainer.ConfigError, match="training.safetensors is missing"):
        partial.value(OBSERVATION)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_checkpoint_that_does_not_describe_its_critics_gives_the_same_values(name, tmp_path):
    def ask(policy):
        observation = np.full(policy.observation_space.shape, 0.1)
        if name == "ppo":
            return policy.value(observation)
        return policy.q_values(observation, np.zeros(policy.action_space.shape))

    folder = shutil.copytree(ROOT / "tests/stored_runs/format_1" / name, tmp_path / "run")
    loaded = trainer.load_policy(folder)
    gin.parse_config_file(str(folder / "config.gin"))
    with trainer.Run(folder) as run:
        assert ask(loaded) == pytest.approx(ask(run.policy), rel=1e-5)
