"""Failures and signals, through the real command and its workers."""

import os
import signal
import sys
import time

import pytest

import trainer
from support.runs import metrics, shared_files, start, survivors

if sys.platform != "linux":
    pytest.skip("it reads signals and shared memory as Linux has them", allow_module_level=True)

CONFIG = """
train_rl.env_class = 'support.envs:Faulty'
train_rl.env_index_kwarg = 'rank'
train_rl.n_envs = 4
train_rl.steps_per_epoch = 64
train_rl.n_epochs = 4
train_rl.checkpoint_every = 1
train_rl.eval_episodes = 2
train_rl.one_env_per_process = False  # or else a spare environment meets the fault first
SubprocVecEnv.n_workers = 2
SubprocVecEnv.timeout = 3
PPO.n_steps = 16
PPO.n_epochs = 2
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run.gin").write_text(CONFIG)

    def launch(*bindings, folder="out", **env_kwargs):
        bindings = [f"train_rl.env_kwargs = {env_kwargs!r}", *bindings]
        return start(
            "--config_file=run.gin",
            f"--output_dir={folder}",
            *(f"--config={b}" for b in bindings),
            cwd=tmp_path,
        )

    return launch


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("raise", ["Environment 1 (Faulty) raised", "envs.py", "KeyError: 'the gripper fell off'"]),
        ("die", ["Environment 1 (Faulty) died", "SIGKILL"]),
        ("hang", ["Environment 1 (Faulty) did not answer within 3 s"]),
        ("nan", ["Environment 1 (Faulty)", "at step", "entry 0 of observation is nan"]),
        ("inf_reward", ["Environment 1 (Faulty)", "the reward is inf"]),
        ("huge_reward", ["loss/", "in gradient step 3, at environment step 128"]),
        ("shape", ["Environment 1 (Faulty)", "has shape (1,), but its space has (3,)"]),
    ],
)
def test_a_failure_is_named_and_leaves_the_last_checkpoint_and_no_process(
    fault, says, run, tmp_path
):
    process = run(fault=fault, child=True)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 1 and all(part in err for part in says), err
    assert survivors(process) == []
    assert trainer.load_policy(tmp_path / "out", 1).act([0, 0, 0]) in range(3)


def test_training_goes_on_after_a_restart(run, tmp_path):
    process = run("SubprocVecEnv.max_restarts = 1", fault="die", marker="once")
    _, err = process.communicate(timeout=120)
    assert (
        process.returncode == 0
        and "Restarting its worker" in err
        and len(metrics(tmp_path / "out")) == 4
    )


def test_an_old_gym_environment_is_a_mistake_in_the_config(run):
    process = run("train_rl.env_class = 'support.envs:OldGym'")
    assert "Port it to Gymnasium" in process.communicate(timeout=120)[1] and process.returncode == 2


def test_signals_and_kills_change_nothing_and_leave_nothing(run, tmp_path):
    bindings = [
        "train_rl.env_class = 'support.envs:Sleepy'",
        "train_rl.env_index_kwarg = None",
        "train_rl.n_epochs = 24",
    ]
    run(*bindings, folder="whole", step=0.004).communicate(timeout=120)
    stops = [
        (os.killpg, signal.SIGINT, 130),
        (os.killpg, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ]
    for send, number, status in [*stops, (os.killpg, signal.SIGKILL, -9)]:
        process = run(*bindings, step=0.004)
        while not (line := process.stdout.readline()).startswith("epoch"):
            assert line, process.stderr.read()
        shared = shared_files(process.pid)
        time.sleep(0.07)
        send(process.pid, number)
        out, err = process.communicate(timeout=60)
        assert process.returncode == status and "Traceback" not in err and "leaked" not in err
        assert ("Stopped and saved" in out) == (status > 0)
        assert survivors(process) == []
        assert shared and not any(map(os.path.exists, shared))
    run(*bindings, step=0.004).communicate(timeout=120)
    assert (
        metrics(tmp_path / "out") == metrics(tmp_path / "whole")
        and len(metrics(tmp_path / "out")) == 24
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_trainer_stuck_on_a_hung_worker_still_ends_and_takes_it_along(
    number, status, run, tmp_path
):
    process = run("SubprocVecEnv.timeout = None", fault="hang", marker="hung", child=True)
    while not (tmp_path / "hung").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == status and survivors(process) == []
