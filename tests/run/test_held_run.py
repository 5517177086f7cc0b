"""`trainer.Run`: a run that is held, stepped, changed and closed."""

import dataclasses
import functools
import json
import os
import random
import signal
import sys

import gin
import numpy as np
import pytest
import torch

import trainer
from support import envs
from support.onnx_models import session_of
from support.runs import contents, held, metrics, small, train, weights_of


class Noisy(envs.Walk):
    """Draws from the process's generators, as careless environments do."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + random.random() + np.random.random(), *rest


def test_two_runs_that_take_turns_each_equal_the_same_run_alone(tmp_path):
    first = {"algorithm": small("PPO"), "env_class": Noisy}
    second = {"algorithm": small("SAC"), "env_class": Noisy, "seed": 1}
    train(tmp_path / "first alone", **first)
    train(tmp_path / "second alone", **second)
    with held(tmp_path / "first", **first) as one, held(tmp_path / "second", **second) as other:
        while not one.is_finished:
            for run in (one, other):
                run.train_epoch()
                torch.rand(3), np.random.random(), random.random()
                run.policy.act([0, 0, 0], deterministic=False)
                run.evaluate(episodes=2)
    for name in ("first", "second"):
        assert metrics(tmp_path / name) == metrics(tmp_path / f"{name} alone")


def test_a_run_leaves_the_callers_generators_and_threads_alone(tmp_path):
    before = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    with held(tmp_path, env_class=Noisy, num_threads=2) as run:
        run.train_epoch()
        assert torch.get_num_threads() == 1
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    assert random.getstate() == before[2]


@gin.configurable
def wage(amount=1.0):
    return amount


class Paid(envs.Puzzle):
    def respond(self, choice):
        return (0, 0), wage(), True, False


def test_a_run_keeps_the_bindings_that_it_was_built_with(tmp_path):
    gin.parse_config("wage.amount = 5.0\ntrain_rl.eval_episodes = 4\ntrain_rl.n_epochs = 9")
    with trainer.Run(
        tmp_path,
        env_class=Paid,
        algorithm=small("PPO"),
        vec_env_class="DummyVecEnv",
        steps_per_epoch=1,
        n_epochs=2,
    ) as run:
        assert (run.settings.eval_episodes, run.settings.n_epochs) == (4, 2)
        gin.parse_config("wage.amount = 7.0")
        assert run.train_epoch()["train/episode_return"] == 5
        assert run.evaluate()["returns"] == [5] * 4
        assert wage() == 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.settings.seed = 1


def test_an_epoch_returns_its_line_and_leaving_the_block_saves(tmp_path):
    train(tmp_path / "whole", eval_every=3)
    with held(tmp_path / "parts", eval_every=3) as run:
        line = run.train_epoch()
        assert [line] == metrics(tmp_path / "parts", timing=True)
        assert not (tmp_path / "parts/checkpoints").exists()
    with held(tmp_path / "parts", eval_every=3) as run:
        assert run.train_epoch()["epoch"] == 2
        assert not run.is_finished
        result = run.train()
        assert run.is_finished
    assert result.metrics["loss/value"] == metrics(tmp_path / "whole")[-1]["loss/value"]
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_a_change_to_the_algorithm_is_trained_on(tmp_path):
    with held(tmp_path) as run:
        assert run.train_epoch()["diagnostics/entropy"] > 0.5
        with torch.no_grad():
            run.algorithm.policy.head.output.bias[0] = 30
        assert run.train_epoch()["diagnostics/entropy"] < 1e-6


def test_a_change_after_the_last_epoch_is_saved_beside_that_epoch(tmp_path):
    with held(tmp_path, n_epochs=1, keep_checkpoints=1) as run:
        run.train()
        trained = run.policy.probabilities([0, 0, 0])
        for bias in (3, 30):
            with torch.no_grad():
                run.algorithm.policy.head.output.bias[0] = bias
            run.save()
    names = sorted(path.name for path in tmp_path.glob("checkpoints/epoch-*"))
    assert names == ["epoch-000001", "epoch-000001.2"]
    assert trainer.load_policy(tmp_path).probabilities([0, 0, 0])[0] == 1
    assert (trainer.load_policy(tmp_path, "best").probabilities([0, 0, 0]) == trained).all()
    train(tmp_path, n_epochs=2)
    assert metrics(tmp_path)[1]["diagnostics/entropy"] < 1e-6


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_finished_run_opens_with_its_weights_and_is_left_as_it_was(name, tmp_path, caplog):
    with held(tmp_path, algorithm=small(name)) as run:
        run.train()
    before = contents(tmp_path)
    with held(tmp_path, algorithm=small(name)) as again:
        assert again.is_finished
        torch.testing.assert_close(weights_of(again), weights_of(run), rtol=0, atol=0)
        with pytest.raises(trainer.RunError, match="is finished, after 192 steps.*total_steps"):
            again.train_epoch()
    assert contents(tmp_path) == before
    assert "not used" not in caplog.text


def test_a_finished_run_says_that_other_settings_were_not_used(tmp_path, caplog):
    train(tmp_path)
    before = contents(tmp_path)
    train(tmp_path, algorithm=small("PPO", learning_rate=0.5))
    assert "were not used" in caplog.text
    assert "PPO.learning_rate = 0.5 (was 0.0003)" in caplog.text
    assert contents(tmp_path) == before


def test_after_ctrl_c_the_same_object_goes_on_exactly(tmp_path):
    class Interrupting(envs.Walk):
        countdown = 0

        def step(self, action):
            Interrupting.countdown -= 1
            if Interrupting.countdown == 0:
                os.kill(os.getpid(), signal.SIGINT)
            return super().step(action)

    train(tmp_path / "whole")
    with held(tmp_path / "parts", env_class=Interrupting) as run:
        Interrupting.countdown = 41
        with pytest.raises(KeyboardInterrupt):
            run.train_epoch()
        assert (tmp_path / "parts/checkpoints/epoch-000000+42").is_dir()
        run.train()
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_a_ctrl_c_at_the_end_of_an_epoch_is_not_lost(tmp_path):
    callbacks = [lambda run: os.kill(os.getpid(), signal.SIGINT)]
    with held(tmp_path, callbacks=callbacks) as run, pytest.raises(KeyboardInterrupt):
        run.train_epoch()
    assert len(metrics(tmp_path)) == 1


def test_a_closed_run_is_named_and_frees_its_folder(tmp_path):
    run = held(tmp_path)
    with pytest.raises(trainer.ConfigError, match=r"Run of this process is still open.*close\(\)"):
        held(tmp_path)
    run.close()
    run.close()
    for method in (run.train_epoch, run.train, run.evaluate, run.save):
        with pytest.raises(trainer.RunError, match=f"The run in {tmp_path} is closed"):
            method()
    train(tmp_path)
    assert len(metrics(tmp_path)) == 3


def test_a_run_that_failed_is_neither_saved_nor_continued(tmp_path):
    class Failing(trainer.PPO):
        def learn(self, experience, clock):
            super().learn(experience, clock)
            1 / (clock.env_steps - 96)

    with held(tmp_path, algorithm=functools.partial(Failing, **small("PPO").keywords)) as run:
        run.train_epoch()
        run.save()
        with pytest.raises(ZeroDivisionError):
            run.train_epoch()
        with pytest.raises(trainer.RunError, match="stopped with an error"):
            run.train_epoch()
    assert [path.name for path in tmp_path.glob("checkpoints/epoch-*")] == ["epoch-000001"]


def test_a_misspelt_parameter_is_refused(tmp_path):
    with pytest.raises(trainer.ConfigError, match="no 'n_env'. Did you mean 'n_envs'"):
        trainer.Run(tmp_path, n_env=2)


def test_the_three_ways_to_evaluate_agree(cli, tmp_path):
    with held("run", env_name="CartPole-v1", n_epochs=1, eval_deterministic=False) as run:
        run.train()
        live = run.evaluate(episodes=5)
        with pytest.raises(trainer.ConfigError, match="episodes must be a whole number"):
            run.evaluate(episodes=0)
    assert len(set(live["returns"])) > 1
    gin.parse_config("train_rl.eval_env_kwargs = {'max_episode_steps': 2}")  # not the run's
    assert trainer.evaluate("run", episodes=5) == live
    assert gin.query_parameter("train_rl.eval_env_kwargs") == {"max_episode_steps": 2}
    assert "env_name" not in gin.config_str()
    assert trainer.evaluate("run", eval_env_kwargs={"max_episode_steps": 3})["mean_length"] == 3
    assert (
        json.loads(cli("evaluate", "--output_dir=run", "--episodes=5")[1].splitlines()[-1]) == live
    )


def test_evaluate_is_given_what_config_gin_cannot_hold(tmp_path):
    train(tmp_path, env_class=lambda: envs.Walk(), n_epochs=1)
    with pytest.raises(trainer.ConfigError, match=r"(?s)train_rl.env_class = <.*keyword argument"):
        trainer.evaluate(tmp_path)
    assert len(trainer.evaluate(tmp_path, 2, env_class=envs.Walk)["returns"]) == 2
    with pytest.raises(trainer.ConfigError, match="holds no run"):
        trainer.evaluate(tmp_path / "checkpoints")


def test_an_export_is_checked_without_onnx_runtime_too(tmp_path, monkeypatch):
    train(tmp_path, env_kwargs={"discrete": False}, n_epochs=1, accelerate=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert trainer.export(tmp_path, tmp_path / "policy.onnx").exists()
    monkeypatch.setattr("onnx.reference.ReferenceEvaluator.run", lambda *_: [np.full((1, 1), 9.0)])
    with pytest.raises(trainer.RunError, match="ONNX model"):
        trainer.export(tmp_path, tmp_path / "wrong.onnx")


def test_export_writes_a_model_that_acts_as_the_policy(tmp_path):
    train(tmp_path, env_kwargs={"discrete": False}, n_epochs=1)
    with pytest.raises(trainer.ConfigError, match=r"to takes the name of a \.onnx or \.h file"):
        trainer.export(tmp_path, tmp_path / "policy.pt")
    model = session_of(trainer.export(tmp_path, tmp_path / "policy.onnx"))
    observations = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    (actions,) = model.run(None, {"observation": observations})
    expected = trainer.load_policy(tmp_path).act_batch(observations)
    np.testing.assert_allclose(actions, expected, atol=1e-5)
