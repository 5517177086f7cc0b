"""Gaussians are fitted to their ranges, boards are convolved, and a stored run stays as it was."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from offline.making import tiny
from torch import nn

import trainer
from benchmarks.advice.envs import Dial
from support.envs import Spaces
from support.onnx_models import session_of
from support.runs import held, small, train, weights_of
from trainer.algorithms.core.algorithm import Setup
from trainer.envs.spec import EnvSpec
from trainer.networks.actions import choose_units
from trainer.networks.conventions import Conventions
from trainer.networks.planes import Planes
from trainer.networks.policy import Policy

SEEN = Box(0, 1, (1,))
QUICK = {"n_epochs": 1, "steps_per_epoch": 32, "eval_every": 0, "accelerate": False}


@pytest.mark.parametrize(
    ("name", "options", "low", "high", "learns"),
    [
        ("PPO", {}, 40, 80, True),
        ("PPO", {"rescale_actions": False}, 40, 80, False),
        ("PPO", {"use_sde": True, "sde_sample_freq": 1}, -5000, -1000, True),
        ("A2C", {}, -1e-3, 1e-3, True),
    ],
)
def test_a_range_of_any_place_and_size_is_learned(name, options, low, high, learns, tmp_path):
    algorithm = small(name, learning_rate=1e-2, **options)
    dial = {"env_class": Dial, "env_kwargs": {"low": low, "high": high}}
    train(tmp_path, **dial, algorithm=algorithm, steps_per_epoch=3200, n_epochs=1, eval_every=0)
    share = Dial(low, high).share(trainer.load_policy(tmp_path).act([1]))
    assert (abs(share - 0.8) < 0.1) == learns


@pytest.mark.parametrize(
    ("low", "high", "log_std", "units"),
    [
        (-1, 1, 0, []),
        (-2, 2, -3, []),  # Pendulum
        (-0.4, 0.4, 0, []),  # Humanoid
        (0, 1, 0, []),
        (0, np.inf, 0, []),
        (-3e38, 3e38, 0, []),
        (7, 7, 0, []),
        (-100, 100, 3, []),  # The user has made up for the size.
        (-100, 100, -1, [[0, 100]]),
        (40, 80, 2, [[60, 1]]),
        (0.5, 1.5, 0, [[1, 0.5]]),
        (40, np.inf, 0, [[60, 20]]),
        (-np.inf, -1, 0, [[-2, 1]]),
    ],
)
def test_only_a_range_that_needs_it_is_rescaled(low, high, log_std, units):
    assert choose_units(EnvSpec.of(SEEN, Box(low, high, (1,))), log_std) == units


def test_each_entry_of_a_mixed_action_has_its_own_units():
    heat, valves = Box(40, 80, (1,)), Box(np.float32([-1, 0]), np.float32([1, 0.01]))
    spec = EnvSpec.of(SEEN, Dict(a=heat, b=Discrete(2), c=valves))
    distribution = small("PPO")(Setup(spec)).policy({"observation": torch.zeros(20_000, 1)})
    drawn = distribution.sample()
    boxes = drawn[:, [0, 2, 3]].detach()
    assert boxes.std(0).tolist() == pytest.approx([20, 1, 0.005], rel=0.03)
    assert (boxes.mean(0) / boxes.std(0)).tolist() == pytest.approx([3, 0, 1], abs=0.08)
    entropy = distribution.entropy().mean().item()
    assert -distribution.log_prob(drawn).mean().item() == pytest.approx(entropy, abs=0.05)


def test_a_run_that_starts_from_a_clone_takes_the_units_of_its_data(tmp_path):
    actions = np.random.default_rng(0).uniform(70, 74, (200, 1))
    arrays = {"observations": np.ones((200, 1)), "rewards": np.zeros(200)}
    np.savez(tmp_path / "d.npz", actions=actions, terminals=np.ones(200), **arrays)
    shape = {"hidden_sizes": [16], "activation": "tanh"}
    data = {"dataset": tmp_path / "d.npz", "normalize_observations": False, "accelerate": False}
    trainer.train_rl(tmp_path / "bc", algorithm=tiny("BC", **shape), total_steps=5, **data)
    cloned = trainer.load_policy(tmp_path / "bc").act([1])
    dial = {"env_class": Dial, "env_kwargs": {"low": 40, "high": 80}}
    with held(tmp_path / "ppo", **dial, init_from=tmp_path / "bc") as run:
        assert run.policy.act([1]) == cloned == pytest.approx(72, abs=1.5)


def encoder_of(space, encoder=None):
    spec = EnvSpec.of(space, Discrete(2))
    return Policy(spec, "stochastic", {}, [], "relu", encoder=encoder).features


def first_channels(module):
    return [x.in_channels for x in module.modules() if isinstance(x, nn.Conv2d)][:1]


@pytest.mark.parametrize(
    ("space", "by_default", "if_asked"),
    [
        (Box(0, 1, (10, 10, 4), bool), [4], [4]),
        (Box(0, 1, (4, 10, 10), np.uint8), [4], [4]),
        (Box(0, 1, (8, 8, 111), bool), [111], [111]),
        (Box(0, 255, (8, 8, 111), np.uint8), [111], [111]),
        (Box(-1, 1, (17, 9, 9)), [17], [17]),
        (Box(0, 1, (6, 7, 2), np.int8), [2], [2]),
        (Box(0, 1, (3, 6, 7, 2), np.int8), [6], [6]),
        (MultiBinary((2, 6, 7)), [2], [2]),
        (Box(0, 10, (64, 64, 1)), [1], [1]),
        (Dict(board=Box(0, 1, (5, 5, 3)), recent=Box(0, 1, (4, 9))), [3], [3]),
        (Box(0, 10, (40, 40)), [], [1]),
        (Box(0, 255, (4, 128), np.uint8), [], [1]),
        (MultiDiscrete(np.broadcast_to([11, 6, 4], (7, 7, 3))), [], [21]),
        (MultiDiscrete([[2, 3], [4, 5]]), [], []),
        (Box(0, 1, (100,)), [], []),
    ],
    ids=str,
)
def test_planes_are_convolved_over_their_channels(space, by_default, if_asked):
    assert first_channels(encoder_of(space)) == by_default
    for encoder in (trainer.NatureCNN, trainer.ImpalaCNN):
        assert first_channels(encoder_of(space, encoder)) == if_asked


def test_a_cell_keeps_its_place_in_its_plane():
    def planes(space, value):
        features = encoder_of(space, trainer.NatureCNN)
        (layout,) = (x for x in features.modules() if isinstance(x, Planes))
        return layout(features.reader({"observation": torch.tensor(value)[None]}))[0].numpy()

    board = np.random.default_rng(0).integers(0, 2, (6, 7, 2))
    assert (planes(Box(0, 1, (6, 7, 2), int), board) == np.moveaxis(board, 2, 0)).all()
    codes = [board[..., plane] == code for plane, n in enumerate([2, 3]) for code in range(n)]
    assert (planes(MultiDiscrete(np.broadcast_to([2, 3], (6, 7, 2))), board) == codes).all()


def test_a_users_encoder_gets_a_board_as_it_is():
    def encoder(space):
        assert space == Box(0, 1, (6, 7, 2), bool)
        return nn.Sequential(nn.Linear(2, 1), nn.Flatten())

    assert encoder_of(Box(0, 1, (6, 7, 2), bool), encoder).size == 42


def test_an_encoder_with_nothing_to_convolve_says_so(tmp_path, caplog):
    with held(tmp_path / "vector", algorithm=small("PPO", encoder=trainer.NatureCNN)):
        assert "PPO's encoder NatureCNN only flattens" in caplog.text
    caplog.clear()
    seen = Dict(board=Box(0, 1, (3, 3, 2)), state=SEEN)
    kwargs = {"observation_space": seen, "action_space": Discrete(2)}
    algorithm = small("PPO", encoder=trainer.NatureCNN, critic_keys=["state"])
    with held(tmp_path / "board", env_class=Spaces, env_kwargs=kwargs, algorithm=algorithm):
        assert "flattens" not in caplog.text


class Board(Spaces):
    def __init__(self):
        super().__init__(Box(0, 1, (4, 4, 2), np.uint8), Box(40, 80, (1,)))


def test_a_board_and_a_range_are_compiled_and_exported(tmp_path, caplog):
    train(tmp_path, env_class=Board, **QUICK | {"accelerate": True})
    assert "eager" not in caplog.text
    trainer.export(tmp_path, tmp_path / "policy.onnx")
    board = Board().reset(seed=0)[0]
    session = session_of(tmp_path / "policy.onnx")
    (exported,) = session.run(None, {"observation": board[None]})
    assert exported[0] == pytest.approx(trainer.load_policy(tmp_path).act(board), abs=1e-3)
    assert 50 < exported[0, 0] < 70


@pytest.mark.parametrize("encoder", [None, functools.partial(trainer.NatureCNN, features_dim=8)])
def test_a_run_of_the_first_release_goes_on_as_it_was(encoder, tmp_path, monkeypatch):
    describe = Policy.describe

    def as_released(policy):
        description = describe(policy)
        known = description["arguments"].keys() - set(Conventions._fields)
        return description | {"arguments": {name: description["arguments"][name] for name in known}}

    settings = {"env_class": Board, "algorithm": small("PPO", encoder=encoder), "curiosity": "RND"}
    settings |= QUICK
    with monkeypatch.context() as patch:
        patch.setattr("trainer.run.build.conventions_of", lambda *_: Conventions(False, []))
        patch.setattr(Policy, "describe", as_released)
        train(tmp_path / "stored", **settings)
        with held(tmp_path / "whole", **settings | {"n_epochs": 2}) as run:
            run.train()
            expected = weights_of(run)
    board = np.ones((4, 4, 2), np.uint8)
    stored = trainer.load_policy(tmp_path / "stored")
    assert stored.act(board) == 40
    with held(tmp_path / "next", **settings, init_from=tmp_path / "stored") as run:
        assert run.policy.act(board) == 40
        assert run.policy.value(board) == pytest.approx(stored.value(board))
    with held(tmp_path / "stored", **settings | {"n_epochs": 2}) as run:
        run.train()
        torch.testing.assert_close(weights_of(run), expected, rtol=0, atol=0)
    assert trainer.load_policy(tmp_path / "stored").act(board) == 40
