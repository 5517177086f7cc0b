"""Backends that act for themselves, and steps taken during an update, against the plain cycle."""

import functools
import signal

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import trainer
from support import envs
from support.runs import held, metrics, small, train
from support.systems import needs_posix
from trainer.envs.compiler import checking
from trainer.envs.compiler.vec_env import CompiledVecEnv
from trainer.envs.vector import remote_backend
from trainer.envs.vector.stretch import Stretch
from trainer.experience.ring import Experience


def subproc(**options):
    return functools.partial(trainer.SubprocVecEnv, **{"n_workers": 2} | options)


def outcome(folder, **settings):
    train(folder, **{"eval_every": 0} | settings)
    return metrics(folder), max(folder.glob("checkpoints/*/policy.safetensors")).read_bytes()


@pytest.fixture
def stretches(monkeypatch):
    """The length of each stretch that reaches the ring."""
    lengths, add_steps = [], Experience.add_steps

    def noting(self, steps):
        lengths.append(len(steps.reward))
        add_steps(self, steps)

    monkeypatch.setattr(Experience, "add_steps", noting)
    monkeypatch.setattr(checking, "FIRST_STEPS", 8)
    return lengths


class Remembering(trainer.StochasticHead):
    extras = {"spread": ()}  # noqa: RUF012

    def act(self, latent, mask, state, deterministic):
        return super().act(latent, mask, state, deterministic)[0], {"spread": latent.std(1)}


class UsingExtras(trainer.PPO):
    def update(self, batch):
        used = batch.extras["spread"] * batch.info["cost"]
        return super().update(batch) | {"used": used.mean()}


class Mixing(trainer.StochasticHead):
    def forward(self, latent, mask):
        return super().forward(latent - latent.mean(0), mask)


LONG = {"n_envs": 5, "steps_per_epoch": 200, "n_epochs": 3}
RANKED = {"env_index_kwarg": "rank", "unique_env_indices": False}
EVERYTHING = LONG | {
    "env_class": envs.Masked,
    "algorithm": functools.partial(
        UsingExtras, n_steps=40, batch_size=100, n_epochs=1, recurrent=True, head_class=Remembering
    ),
    "info_keys": ["cost"],
    "normalize_observations": True,
    "normalize_rewards": True,
}


def test_masks_memory_and_normalisation_are_the_same_on_every_backend(stretches, tmp_path):
    plain = outcome(tmp_path / "plain", **EVERYTHING)
    assert not stretches and "train/info/high" in plain[0][-1]
    for number, backend in enumerate([subproc(), "NativeVecEnv"]):
        stretches.clear()
        found = outcome(tmp_path / str(number), vec_env_class=backend, num_threads=2, **EVERYTHING)
        assert found == plain and stretches[-1] == 40


@pytest.mark.parametrize(
    "settings",
    [
        {
            "algorithm": small("PPO", n_steps=40, n_epochs=1),
            "env_kwargs": {"discrete": False},
            "wrappers": [trainer.FrameStack],
            "n_envs": 12,
            "steps_per_epoch": 480,
        },
        {"algorithm": small("DQN", train_freq=20, buffer_size=170)},
        {
            "algorithm": small("TD3", train_freq=20, buffer_size=50, action_noise_theta=0.2),
            "env_kwargs": {"discrete": False},
            "n_envs": 1,
            "steps_per_epoch": 40,
        },
    ],
)
def test_workers_that_act_train_as_the_plain_cycle_does(settings, stretches, tmp_path):
    found = outcome(tmp_path / "acting", vec_env_class=subproc(), **LONG | settings)
    assert stretches and found == outcome(tmp_path / "plain", **LONG | settings)


def test_what_needs_python_between_steps_keeps_the_plain_cycle(stretches, tmp_path):
    class Doubling(trainer.SubprocVecEnv):
        def step(self, action):
            step = super().step(action)
            return step._replace(reward=2 * step.reward)

    mixing = small("PPO", n_steps=40, head_class=Mixing)
    outcome(tmp_path / "mixing", algorithm=mixing, vec_env_class=subproc(), **LONG)
    outcome(tmp_path / "own", algorithm=small("PPO", n_steps=40), vec_env_class=Doubling, **LONG)
    assert not stretches


def test_a_signal_cuts_a_stretch_short_and_the_run_resumes_exactly(
    stretches, monkeypatch, tmp_path
):
    settings = LONG | {"algorithm": small("PPO", n_steps=40, n_epochs=1)}
    monkeypatch.setattr(remote_backend, "_LONGEST_PIECE_SECONDS", 0)  # Each piece is one step.
    take = Stretch.take

    def signalling(self, share, piece):
        take(self, share, piece)
        if self.steps == 40 and self.taken[share] == 9:
            signal.raise_signal(signal.SIGTERM)
            monkeypatch.setattr(Stretch, "take", take)

    monkeypatch.setattr(Stretch, "take", signalling)
    with pytest.raises(SystemExit):
        outcome(tmp_path / "stopped", vec_env_class=subproc(), **settings)
    assert stretches[-1] in (9, 10)
    resumed = outcome(tmp_path / "stopped", vec_env_class=subproc(), **settings)
    assert resumed == outcome(tmp_path / "whole", **settings)


def faulty(fault, **kwargs):
    settings = {"env_class": envs.Faulty, "env_kwargs": {"fault": fault, "at": 100} | kwargs}
    return LONG | RANKED | settings | {"algorithm": small("PPO", n_steps=40)}


@pytest.mark.parametrize(
    ("fault", "says"),
    [("raise", "raised.*gripper"), ("die", "died.*SIGKILL"), ("hang", "did not answer")],
)
@needs_posix
def test_a_fault_in_a_stretch_names_its_environment(fault, says, stretches, tmp_path):
    backend = subproc(timeout=1.5 if fault == "hang" else None)
    pattern = r"(?s)Environment 1 \(Faulty\) " + says
    with pytest.raises(trainer.RunError, match=pattern):
        outcome(tmp_path, vec_env_class=backend, **faulty(fault))
    assert stretches


@needs_posix
@pytest.mark.parametrize("fault", ["raise", "die"])
def test_a_worker_is_restarted_in_a_stretch_and_one_step_is_left_out(fault, stretches, tmp_path):
    settings = faulty(fault, marker=str(tmp_path / "marker")) | {"eval_every": 0}
    with held(tmp_path / "run", vec_env_class=subproc(max_restarts=1), **settings) as run:
        run.train()
        rollout = run._run.agent.experience.latest(40)
    times, skipped = rollout.skipped.nonzero()
    assert stretches[-1] == 40 and skipped.tolist() == [0, 1]
    assert times.tolist() == ([19, 19] if fault == "raise" else [0, 0])


def test_environments_that_wait_for_each_other_go_on(stretches, monkeypatch, tmp_path):
    monkeypatch.setattr(remote_backend, "_LONGEST_PIECE_SECONDS", 0.005)
    settings = {"env_class": envs.Partner, "env_kwargs": {"folder": str(tmp_path)}}
    settings |= RANKED | {"algorithm": small("PPO", n_steps=32)}
    outcome(tmp_path / "run", vec_env_class=subproc(timeout=20), **settings)
    assert stretches


def test_a_signal_ends_a_stretch_in_which_one_worker_waits_for_another(tmp_path, monkeypatch):
    order = trainer.SubprocVecEnv._order

    def uneven(self, worker, orders):
        """In a whole rollout, worker 0 replies after one step, and worker 1 goes on."""
        if orders.steps == 32:
            orders = orders._replace(seconds=orders.seconds * worker)
            signal.raise_signal(signal.SIGTERM)
        return order(self, worker, orders)

    monkeypatch.setattr(remote_backend, "_LONGEST_PIECE_SECONDS", 0.2)
    monkeypatch.setattr(trainer.SubprocVecEnv, "_order", uneven)
    settings = RANKED | {"env_class": envs.Partner, "env_kwargs": {"folder": str(tmp_path)}}
    settings |= {"algorithm": small("PPO", n_steps=32), "n_epochs": 9}
    with pytest.raises(SystemExit):
        outcome(tmp_path / "run", vec_env_class=subproc(timeout=5), **settings)
    assert any((tmp_path / "run").glob("checkpoints/*"))


def test_infinite_actions_of_both_signs_end_a_stretch_with_an_error(tmp_path):
    spaces = {"observation_space": envs.UNIT, "action_space": Box(-np.inf, np.inf, (16,))}
    settings = {"env_class": envs.Spaces, "env_kwargs": spaces, "eval_every": 0}
    run = held(tmp_path, vec_env_class=subproc(), algorithm=small("PPO", n_steps=96), **settings)
    with run, pytest.raises(trainer.RunError, match="action became NaN"):
        run.train_epoch()
        run.algorithm.policy.head.log_std.data.fill_(200)
        run.train_epoch()


def test_a_call_that_moves_reset_to_python_ends_the_stretches(stretches, tmp_path):
    def curriculum(run):
        if run.epoch == 2:
            run.envs.call("read_files")

    settings = LONG | {"env_class": envs.Masked, "algorithm": small("PPO", n_steps=40)}
    settings |= {"callbacks": [curriculum]}
    found = outcome(tmp_path / "native", vec_env_class="NativeVecEnv", **settings)
    assert stretches and found == outcome(tmp_path / "plain", **settings)


@pytest.mark.parametrize("backend", [subproc(), "NativeVecEnv"])
def test_a_nan_action_in_a_stretch_is_named(backend, stretches, tmp_path):
    settings = {"env_name": "Pendulum-v1", "algorithm": small("PPO", n_steps=96), "eval_every": 0}
    run = held(tmp_path, vec_env_class=backend, **settings)
    with run, pytest.raises(trainer.RunError, match="action became NaN at environment step 192:"):
        run.train_epoch()
        run.algorithm.policy.head.log_std.data.fill_(torch.nan)
        run.train_epoch()
    assert stretches


def test_a_compiled_failure_in_a_stretch_has_its_line(stretches, tmp_path):
    settings = {"env_class": envs.Masked, "env_kwargs": {"fails_at": 100}}
    settings |= LONG | {"algorithm": small("PPO", n_steps=40)}
    with pytest.raises(trainer.RunError, match=r"(?s)Environment \d .*envs\.py.*gripper"):
        outcome(tmp_path, vec_env_class="NativeVecEnv", **settings)
    assert stretches


def test_compiled_steps_and_ends_are_still_checked_in_stretches(stretches, monkeypatch, tmp_path):
    checks, check, act = [], CompiledVecEnv._check, CompiledVecEnv.act

    def noting(self, env, has_ended, info):
        checks.append(has_ended)
        check(self, env, has_ended, info)

    def acting(self, stretch):
        with monkeypatch.context() as inside:
            inside.setattr(CompiledVecEnv, "_check", noting)
            act(self, stretch)

    monkeypatch.setattr(CompiledVecEnv, "act", acting)
    monkeypatch.setattr(checking, "FIRST_ENDS", 0)
    settings = LONG | {"env_class": envs.Masked, "algorithm": small("PPO", n_steps=40)}
    outcome(tmp_path, vec_env_class="NativeVecEnv", **settings | {"n_epochs": 8})
    assert set(checks) == {True, False}


@pytest.mark.parametrize(
    ("options", "pending"),
    [({"return_steps": 3}, {True, False}), ({"sampler": trainer.Prioritized}, {False})],
)
def test_learning_during_a_step_changes_no_result(options, pending, monkeypatch, tmp_path):
    algorithm = small("SAC", train_freq=1, gradient_steps=1, batch_size=4, **options)
    is_pending, learn_from = [], trainer.SAC.learn_from
    experience, expect = [], Experience.expect

    def expecting(self, add):
        experience[:] = [self]
        expect(self, add)

    def noting(self, *args):
        is_pending.extend(bool(ring._add_expected) for ring in experience)
        return learn_from(self, *args)

    monkeypatch.setattr(Experience, "expect", expecting)
    monkeypatch.setattr(trainer.SAC, "learn_from", noting)
    found = outcome(tmp_path / "workers", algorithm=algorithm, vec_env_class=subproc())
    assert set(is_pending) == pending
    assert found == outcome(tmp_path / "plain", algorithm=algorithm)


@pytest.mark.parametrize(("use_sde", "says"), [(False, "by themselves"), (True, "at every step")])
def test_check_says_whether_the_policy_allows_stretches(use_sde, says, cli):
    flags = f"--config=PPO.use_sde = {use_sde}", "--vec_env_class=DummyVecEnv"
    status, out, _ = cli("check", "--config_file=ppo_pendulum.gin", *flags)
    assert status == 0 and says in out
