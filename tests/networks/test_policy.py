import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import distributions as D
from torch import nn

import trainer
from support.envs import UNIT, Recall, Spaces
from support.runs import metrics, small, train
from trainer.accelerate.capture import Accelerator, Captured
from trainer.algorithms.core.algorithm import Setup
from trainer.deploy.onnx_export import to_onnx
from trainer.envs.spec import EnvSpec
from trainer.networks.distributions import Categorical, Gaussian, SquashedGaussian, masked
from trainer.networks.memory import Memory, Sequences
from trainer.run.stored_policy import read_policy
from trainer.storage.checkpoints import find_checkpoint


def test_densities_and_entropies_equal_torchs():
    mean, log_std, logits = torch.randn(50, 3), torch.randn(3) / 3, torch.randn(50, 2, 4)
    normal = D.Independent(D.Normal(mean, log_std.exp()), 1)
    for ours, theirs in [
        (Gaussian(mean, log_std), normal),
        (Categorical(logits), D.Independent(D.Categorical(logits=logits), 1)),
    ]:
        action = ours.sample()
        torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action))
        torch.testing.assert_close(ours.entropy(), theirs.entropy())
    action, log_prob, _ = SquashedGaussian(mean.double(), log_std.double()).support()
    squashed = D.TransformedDistribution(normal, D.TanhTransform())
    torch.testing.assert_close(log_prob[:, 0], squashed.log_prob(action), atol=1e-4, rtol=0)


def test_samples_follow_the_probabilities_and_the_mask():
    logits = masked(
        torch.tensor([0.1, 0.5, 0.3, 0.1]).log(), torch.tensor([True, False, True, True])
    )
    counts = Categorical(logits.expand(40_000, 4)).sample().bincount() / 40_000
    torch.testing.assert_close(counts, torch.tensor([0.2, 0, 0.6, 0.2]), atol=0.01, rtol=0)
    assert counts[1] == 0 and Categorical(logits[None]).entropy().isfinite()


def test_a_saturated_squashed_action_has_a_finite_density_when_replayed():
    fn = Captured(lambda mean: SquashedGaussian(mean, mean * 0).support()[1], "f", Accelerator())
    assert np.isfinite(fn(np.linspace(-60, 60, 999, dtype="f")[:, None])).all() and not fn.fallback


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_memory_equals_torchs_cell_and_unrolls_as_it_stepped(kind):
    memory, cell = Memory(kind, 3, 5), {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[kind](3, 5)
    cell.weight_ih, cell.bias_ih = memory.from_input.parameters()
    cell.weight_hh, cell.bias_hh = memory.from_state.parameters()
    x, state, stored, outputs = torch.randn(6, 2, 3), torch.randn(2, memory.state_size), [], []
    for t in range(6):
        state = state * torch.tensor([[t != 3], [1]])  # the first sequence begins a new episode
        expected = cell(x[t], state.chunk(2, 1))[0] if kind == "lstm" else cell(x[t], state)
        stored.append(state)
        output, state = memory(x[t], state)
        torch.testing.assert_close(output, expected)
        outputs.append(output)
    torch.testing.assert_close(
        memory.unroll(x.flatten(0, 1), torch.cat(stored), Sequences(6, None)), torch.cat(outputs)
    )


@pytest.mark.parametrize(
    ("options", "wrappers", "remembers"),
    [
        ({"recurrent": "lstm"}, [], True),
        ({"recurrent": "gru"}, [], True),
        ({}, [trainer.FrameStack], True),
        ({}, [], False),
    ],
)
def test_a_cue_is_remembered_only_with_memory(options, wrappers, remembers, tmp_path):
    algorithm = small(
        "PPO", learning_rate=1e-2, batch_size=64, sequence_length=8, recurrent_size=16, **options
    )
    train(
        tmp_path,
        env_class=Recall,
        wrappers=wrappers,
        algorithm=algorithm,
        n_envs=8,
        n_epochs=30,
        eval_every=30,
        eval_episodes=40,
    )
    assert (metrics(tmp_path)[-1]["eval/episode_return"] == 1) == remembers
    if options:
        policy = trainer.load_policy(tmp_path)
        for sign in (1, -1, 1):
            policy.reset()
            assert [policy.act(obs) for obs in ([sign, 0], [0, 0], [0, 0])][-1] == (sign > 0)


@pytest.mark.parametrize("name", ["PPO", "AWR", "SAC", "TD3"])
def test_actor_and_critic_share_an_image_encoder(name):
    spec = EnvSpec.of(Box(0, 255, (36, 36, 3), np.uint8), UNIT)
    counts = [
        sum(
            isinstance(m, nn.Conv2d) and m.weight.requires_grad
            for m in small(name, share_encoder=share)(Setup(spec)).modules()
        )
        for share in (None, False)
    ]
    assert counts == [3, 6]


@pytest.mark.parametrize(
    ("name", "encoder", "shape"),
    [
        ("PPO", None, (200, 260, 3)),
        ("SAC", trainer.NatureCNN, (5, 5, 1)),
        ("TD3", None, (36, 36)),
        ("PPO", trainer.ImpalaCNN, (3, 20, 20)),
    ],
)
def test_image_policies_train_load_and_export(name, encoder, shape, tmp_path):
    observations = gym.spaces.Dict(camera=Box(0, 255, shape, np.uint8), gear=Discrete(3))
    kwargs = {"observation_space": observations, "action_space": UNIT}
    train(
        tmp_path,
        env_class=Spaces,
        env_kwargs=kwargs,
        algorithm=small(name, encoder=encoder),
        n_epochs=1,
        steps_per_epoch=32,
        eval_every=0,
    )
    policy = read_policy(find_checkpoint(tmp_path, "last", ("policy",)))
    assert sum(p.numel() for p in policy.parameters()) < 10**7
    assert [x.name for x in onnx.load_from_string(to_onnx(policy, []).data).graph.input] == [
        "observation.camera",
        "observation.gear",
    ]


class Mine(nn.Sequential):
    def __init__(self, space):
        super().__init__(
            nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.GELU()
        )


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_users_encoder_is_accelerated_and_must_be_passed_to_load_policy(name, tmp_path, caplog):
    train(tmp_path, algorithm=small(name, encoder=Mine))
    assert "eager" not in caplog.text
    with pytest.raises(trainer.ConfigError, match=r"encoder of its own \(Mine\)"):
        trainer.load_policy(tmp_path)
    assert trainer.load_policy(tmp_path, encoder=Mine).act([0, 1, 2]) in Discrete(3)
