"""--async_mode: the same data, a cycle later."""

import signal
import threading

import numpy as np
import pytest
import torch

import trainer
from support import envs
from support.runs import PAIRS, metrics, small, train
from trainer.experience.ring import Experience
from trainer.run.actor import Actor


@pytest.mark.parametrize(("name", "discrete"), dict(PAIRS).items())
def test_every_algorithm_does_the_same_work_with_a_bounded_lag(name, discrete, tmp_path, caplog):
    for mode in (False, True):
        settings = {"algorithm": small(name), "env_kwargs": {"discrete": discrete}}
        train(tmp_path / str(mode), async_mode=mode, eval_every=0, **settings)
    usual, overlapped = metrics(tmp_path / "False"), metrics(tmp_path / "True")
    for tag in ("env_steps", "gradient_steps"):
        assert [row[tag] for row in overlapped] == [row[tag] for row in usual]
    each_cycle = {"PPO": 4, "PQN": 4, "A2C": 1, "REINFORCE": 1, "AWR": 6}.get(name, 2)
    assert overlapped[-1]["diagnostics/policy_lag"] == each_cycle
    assert "diagnostics/policy_lag" not in usual[-1] and "eager" not in caplog.text


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_it_learns(name, tmp_path):
    algorithm = small(name, learning_rate=1e-2, **({"ent_coef": 0.01} if name == "SAC" else {}))
    settings = {"env_class": envs.Matching, "steps_per_epoch": 500, "eval_episodes": 20}
    result = train(tmp_path, algorithm=algorithm, async_mode=True, **settings)
    assert result.metrics["eval/episode_return"] == 1


def test_the_ring_gets_the_same_rows_while_the_policy_stands_still(tmp_path, monkeypatch):
    seen, latest = [], Experience.latest
    monkeypatch.setattr(Experience, "latest", lambda *a: seen.append(latest(*a)) or seen[-1])
    for mode in (False, True):
        train(
            tmp_path / str(mode),
            algorithm=small("PPO", learning_rate=0, recurrent=True),
            async_mode=mode,
        )
    assert len(seen) == 12
    np.testing.assert_equal(seen[:6], seen[6:])


def test_ppo_measures_its_ratio_against_the_policy_that_acted(tmp_path, monkeypatch):
    acted, assessed, act, samples = [], [], Actor.__call__, trainer.PPO.samples

    def noting(self, obs, *arguments):
        action = act(self, obs, *arguments)
        distribution = self._policy({k: torch.tensor(x) for k, x in obs.items()})
        acted.extend(distribution.log_prob(torch.tensor(self.action)).tolist())
        return action

    monkeypatch.setattr(Actor, "__call__", noting)
    monkeypatch.setattr(
        trainer.PPO, "samples", lambda *a: assessed.append(samples(*a)) or assessed[-1]
    )
    algorithm = small("PPO", learning_rate=0.05)
    train(tmp_path, algorithm=algorithm, async_mode=True, eval_every=0, normalize_observations=True)
    np.testing.assert_allclose(np.concatenate([x[0].log_prob for x in assessed]), acted, atol=1e-5)


def test_a_step_and_an_update_are_under_way_together(tmp_path, monkeypatch):
    both, step, learn = threading.Barrier(2, timeout=60), envs.Walk.step, trainer.PPO.learn
    steps = []

    def meeting_step(self, action):
        steps.append(len(steps) == 40 and both.wait())  # in the second rollout
        return step(self, action)

    def meeting_learn(self, experience, clock):
        clock.gradient_steps or both.wait()
        return learn(self, experience, clock)

    monkeypatch.setattr(envs.Walk, "step", meeting_step)
    monkeypatch.setattr(trainer.PPO, "learn", meeting_learn)
    train(tmp_path, async_mode=True, eval_every=0)
    assert len(steps) == 192 and not both.broken


@pytest.mark.parametrize("at_step", [9, 41, 70, 96, 130])
def test_a_stopped_run_loses_and_repeats_no_step(at_step, tmp_path, monkeypatch):
    """PPO's updates draw nothing from torch's generator, so even its async runs can be compared."""
    settings = {"algorithm": small("PPO", learning_rate=0.01), "async_mode": True, "eval_every": 1}
    train(tmp_path / "whole", **settings)
    steps, step = [], envs.Walk.step

    def signalling(self, action):
        steps.append(len(steps) == at_step and signal.raise_signal(signal.SIGTERM))
        return step(self, action)

    monkeypatch.setattr(envs.Walk, "step", signalling)
    with pytest.raises(SystemExit):
        train(tmp_path / "stopped", **settings)
    train(tmp_path / "stopped", **settings)
    whole, stopped = (
        [(row["env_steps"], row["loss/value"], row["loss/policy"]) for row in metrics(folder)]
        for folder in (tmp_path / "whole", tmp_path / "stopped")
    )
    assert stopped == whole


def test_no_noise_is_drawn_twice(tmp_path, monkeypatch, caplog):
    """A check in the learning thread winds the generator back."""
    drawn, refresh = [], Actor.refresh
    noting = lambda self, n: refresh(self, n) or drawn.append(self.state["directions"].sum().item())  # noqa: E731
    monkeypatch.setattr(Actor, "refresh", noting)
    algorithm = small("PPO", use_sde=True, sde_sample_freq=1, n_steps=64)
    settings = {"env_kwargs": {"discrete": False}, "eval_every": 0, "n_epochs": 5}
    train(tmp_path, algorithm=algorithm, async_mode=True, **settings)
    assert len(set(drawn)) == len(drawn) == 320 and "eager" not in caplog.text


def test_a_failure_on_either_side_ends_the_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer.PPO, "learn", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / "a", async_mode=True)
    left, step = iter(range(40)), envs.Walk.step
    monkeypatch.setattr(envs.Walk, "step", lambda *a: (1 / (next(left) - 39), step(*a))[1])
    with pytest.raises(trainer.RunError, match="ZeroDivisionError"):
        train(tmp_path / "b", async_mode=True)


def test_the_flag_announces_itself_and_a_run_can_go_on_without_it(cli):
    short = ["--config_file=ppo_cartpole.gin", "--output_dir=out", "--config=train_rl.eval_every=0"]
    short += ["--config=train_rl.steps_per_epoch=512", "--vec_env_class=DummyVecEnv"]
    status, _, err = cli(*short, "--async_mode", "--config=train_rl.total_steps=1024")
    assert status == 0 and "cannot be repeated exactly" in err
    assert cli(*short, "--config=train_rl.total_steps=2048")[0] == 0
    assert ["diagnostics/policy_lag" in row for row in metrics("out")] == [True, True, False, False]
