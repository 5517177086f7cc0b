"""CUDA graphs. Those that need a GPU skip without one."""

import contextlib
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import trainer
from support.envs import in_tensors
from support.runs import PAIRS, metrics, small, train
from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.checking import MismatchError, checked_run
from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import cuda_replay

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def test_a_graph_that_does_nothing_is_caught_by_the_comparison_with_eager(monkeypatch):
    """With stand-ins for torch.cuda, so it shows only that the guard covers this path."""
    stream = types.SimpleNamespace(synchronize=lambda: None)
    for name in ("device", "stream", "graph", "synchronize", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: types.SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    state = torch.ones(3)
    recording = Recording(lambda: {"total": state.add_(1).sum(), "each": state * 2})
    replay = cuda_replay(recording)
    assert type(replay()["total"]) is float and replay()["each"].shape == (3,)
    with pytest.raises(MismatchError):
        checked_run(replay, recording, {})
    assert state.tolist() == [2, 2, 2]  # the recorded run's effect, once

    held = weakref.ref(recording)  # with every tensor that the recorded run made
    del recording
    gc.collect()
    assert held() is None and replay()["each"].shape == (3,)


def updates(accelerate):
    torch.manual_seed(0)
    with torch.device("cuda"):
        network = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
        optimizer = trainer.Optimizer(network.parameters(), 1e-2, max_grad_norm=1.0)

    def update(x, scale):
        optimizer.step(loss := (network(x) * scale - 1).square().mean())
        return {"loss": loss}

    return Captured(update, "update", Accelerator(accelerate, device="cuda"))


@needs_gpu
def test_a_cuda_graph_takes_the_steps_of_eager_torch():
    losses = []
    for accelerate in (True, False):
        update, rng = updates(accelerate), np.random.default_rng(0)
        losses.append([update(rng.random((8, 4), "f"), 1 + n / 10)["loss"] for n in range(20)])
        assert update.fallback is None
    np.testing.assert_allclose(*losses, rtol=1e-4)


@needs_gpu
@pytest.mark.parametrize(("name", "discrete"), PAIRS)
def test_every_algorithm_is_replayed_on_the_gpu(name, discrete, tmp_path, caplog):
    env = "CartPole-v1" if discrete else "Pendulum-v1"
    train(tmp_path, env_name=env, algorithm=small(name), device="cuda")
    assert metrics(tmp_path)[-1]["gradient_steps"] > 0 and "eager" not in caplog.text


@needs_gpu
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_run_moves_between_devices(name, tmp_path):
    for epochs, device in enumerate(["cuda", "cpu", "cuda"], 1):
        train(
            tmp_path, env_name="Pendulum-v1", algorithm=small(name), n_epochs=epochs, device=device
        )
        policy = trainer.load_policy(tmp_path)
        assert policy.act(np.zeros(3, "f")) in policy.action_space
    assert [row["epoch"] for row in metrics(tmp_path)] == [1, 2, 3]


@needs_gpu
def test_a_vector_environment_on_the_gpu_gets_its_actions_there(tmp_path):
    train(tmp_path, env_class=in_tensors, env_kwargs={"device": "cuda"}, device="cuda")
    assert metrics(tmp_path)[-1]["eval/episode_return"] > 7
