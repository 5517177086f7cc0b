"""ViZDoom, really stepped. Skipped where it is not installed."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

import trainer
from support.runs import metrics, small, train
from trainer.envs.factory import EnvFactory

pytest.importorskip("vizdoom")
NAME, KWARGS = "VizdoomMyWayHome-v1", {"frame_skip": 4, "screen_resolution": "RES_160X120"}


@pytest.mark.parametrize("wrappers", [[], [trainer.Doom]])
def test_it_leaves_no_files(wrappers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with trainer.ThreadedVecEnv(EnvFactory.resolve(NAME, None, KWARGS, wrappers), 2) as envs:
        envs.reset(0)
        envs.step(np.array([1, 2]))
    assert Path.cwd() == tmp_path and not list(tmp_path.iterdir())


def test_a_timeout_is_a_truncation_on_a_real_frame():
    factory = EnvFactory.resolve(NAME, None, KWARGS | {"episode_timeout": 20}, [trainer.Doom])
    with trainer.DummyVecEnv(factory, 1) as envs:
        assert envs.reset(0)["observation"].shape == (1, 4, 84, 84) and envs.spec.stacked
        while not (step := envs.step(np.array([1]))).ended:
            pass
        assert step.truncated[0] and not step.terminated[0]
        assert step.final_obs["observation"][0, -1].any()


def test_a_run_with_a_bonus_resumes_exactly(tmp_path, caplog):
    settings = {"env_name": NAME, "env_kwargs": KWARGS, "n_envs": 1, "eval_every": 0}
    settings |= {"wrappers": [(trainer.Doom, {"screen_size": 36})], "steps_per_epoch": 16}
    settings |= {"algorithm": small("A2C"), "curiosity": trainer.RND, "accelerate": False}
    settings |= {"num_threads": 1}
    train(tmp_path / "whole", **settings, n_epochs=2)
    for epochs in (1, 2):
        train(tmp_path / "parts", **settings, n_epochs=epochs)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert "new episodes" not in caplog.text


def test_the_wrapper_refuses_another_environment():
    with pytest.raises(trainer.ConfigError, match="needs a ViZDoom environment"):
        trainer.Doom(trainer.Maze())
