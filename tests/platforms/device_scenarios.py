"""Runs on the stand-in device. test_gpus.py starts them in a process of their own."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from offline.making import played, saved, train_offline
from torch import nn

import trainer
from support import stand_in_device
from support.envs import Spaces, Walk, in_tensors
from support.runs import BOX_ONLY, DISCRETE_ONLY, PAIRS, held, metrics, small, train
from trainer.algorithms.core import device_replay
from trainer.envs.vector.tensors import as_arrays
from trainer.run import hardware

ON_DEVICE = {
    "device": stand_in_device.NAME,
    "steps_per_epoch": 32,
    "n_epochs": 1,
    "eval_episodes": 1,
}
WIDE = Dict({"x": Box(-1, 1, (3,), np.float64), "code": Discrete(3)})
MEMORY = {"recurrent": True, "recurrent_size": 4, "sequence_length": 4}


@pytest.fixture(autouse=True)
def _known_device(monkeypatch):
    monkeypatch.setattr(hardware, "check_device", lambda name: None)
    monkeypatch.setattr(device_replay, "free_memory", lambda device: 1 << 30)


def task(discrete):
    actions = Discrete(3) if discrete else Box(10, 20, (2,), np.float64)
    kwargs = {
        "observation_space": WIDE,
        "action_space": actions,
        "masks": "info" if discrete else None,
    }
    return {"env_class": Spaces, "env_kwargs": kwargs, "normalize_observations": True}


def test_the_device_is_strict():
    ones = torch.ones(2, device=stand_in_device.NAME)
    for mistake in (ones.double, ones.numpy, lambda: ones + torch.ones(2)):
        with pytest.raises((TypeError, RuntimeError)):
            mistake()


@pytest.mark.parametrize(
    ("name", "discrete", "options"),
    [
        *((name, name in DISCRETE_ONLY, {}) for name in dict(PAIRS)),
        ("PPO", True, MEMORY),
        ("PPO", False, {"use_sde": True}),
        ("SAC", True, MEMORY),
        ("DQN", True, {"noisy": True, "n_quantiles": 3, "sampler": trainer.Prioritized}),
    ],
)
def test_every_algorithm_trains_and_resumes(name, discrete, options, tmp_path):
    settings = task(discrete) | ON_DEVICE | {"algorithm": small(name, **options)}
    train(tmp_path, **settings)
    with held(tmp_path, **settings | {"n_epochs": 2}) as run:
        run.train()
        assert all(isinstance(x, stand_in_device.OnDevice) for x in run.algorithm.parameters())
        assert run.policy.act(WIDE.sample()) in run.policy.action_space
    assert metrics(tmp_path)[-1]["gradient_steps"] > metrics(tmp_path)[0]["gradient_steps"] > 0
    assert name not in BOX_ONLY or trainer.load_policy(tmp_path).act(WIDE.sample()).min() >= 10


@pytest.mark.parametrize("name", ["BC", "CQL", "IQL"])
def test_offline(name, tmp_path):
    data = saved(tmp_path / "data.npz", played(Walk(discrete=False)))
    train_offline(tmp_path / "run", data, name, **ON_DEVICE | {"steps_per_epoch": 2})


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": small("LagrangianPPO")},
        {"env_class": "support.games:Shifts", "algorithm": small("MAPPO")},
        {"env_class": "support.games:Shifts", "algorithm": small("VDN", **MEMORY)},
        {
            "env_class": "support.games:Nim",
            "algorithm": small("PPO", **MEMORY),
            "self_play": "OpponentPool",
        },
        {"curiosity": functools.partial(trainer.ICM, warmup_steps=0)},
        {"curiosity": functools.partial(trainer.RND, warmup_steps=0)},
        {
            "curiosity": functools.partial(
                trainer.EpisodicCuriosity,
                k=1,
                gap=2,
                train_every=32,
                gradient_steps=1,
                batch_size=8,
            )
        },
    ],
)
def test_games_and_bonuses(settings, tmp_path):
    train(tmp_path, **settings | ON_DEVICE | {"n_epochs": 2})


def test_a_vector_environment_on_the_device_gets_its_actions_there(tmp_path):
    kwargs = {"device": stand_in_device.NAME}
    train(tmp_path, env_class=in_tensors, env_kwargs=kwargs, **ON_DEVICE)
    assert metrics(tmp_path)[0]["eval/episode_return"] > 7


def test_what_a_user_made_on_the_cpu_is_moved(tmp_path):
    ready_made = nn.Linear(4, 4)

    class Encoder(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.projection = torch.from_numpy(np.ones((space.shape[0], 4), np.float32))
            self.layer = ready_made

        def forward(self, x):
            return self.layer(x @ self.projection)

    class Weighted(trainer.PPO):
        def build(self):
            self.weights = torch.from_numpy(np.ones(16))
            super().build()

        def loss(self, batch):
            return super().loss(batch._replace(advantage=batch.advantage * self.weights))

    algorithm = functools.partial(Weighted, encoder=Encoder, **small("PPO").keywords)
    train(tmp_path, algorithm=algorithm, **ON_DEVICE)


class Scaled(gym.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return rewards * 0.01


def test_returns_on_the_device_are_counted_under_the_wrappers(tmp_path):
    kwargs = {"device": stand_in_device.NAME}
    train(tmp_path, env_class=in_tensors, env_kwargs=kwargs, wrappers=[Scaled], **ON_DEVICE)
    assert metrics(tmp_path)[0]["eval/episode_return"] > 7


def test_final_observations_come_off_the_device():
    final = np.full(2, None)
    final[1] = {"x": torch.ones(3).to(stand_in_device.NAME)}
    nothing, found = as_arrays({"final_obs": final})["final_obs"]
    assert nothing is None and type(found["x"]) is np.ndarray and found["x"].tolist() == [1, 1, 1]
