"""Windows, macOS and other releases of torch, with stand-ins for what they do."""

import mmap
import os
import subprocess
import sys
import time

import pytest

from support.envs import Sleepy
from support.runs import ROOT, metrics, train
from trainer.envs.factory import EnvFactory
from trainer.envs.vector import handoff, worker
from trainer.envs.vector.group import Group

# Imported first by every process of a command, as on a system that lacks these.
WITHOUT_POSIX = """
import asyncio, multiprocessing.connection, os, signal, subprocess
for name in "killpg setpgid sched_getaffinity sched_setaffinity sched_yield".split():
    vars(os).pop(name, None)
for name in "pthread_sigmask pthread_kill SIGTTOU".split():
    vars(signal).pop(name, None)
"""
WITH_A_CHANGED_TORCH = """
import sys, torch
exec(sys.argv[2])
from support.runs import train
train(sys.argv[1], n_epochs=1)
"""


def test_ctrl_c_on_windows_does_not_end_a_wait():
    class Interrupted:
        blocked = 0

        def acquire(self, block, timeout=None):
            self.blocked += block
            if self.blocked == 1:
                raise InterruptedError
            return block

    assert handoff.Waiter(Interrupted()).wait()


def test_a_timed_wait_on_macos_overshoots_by_little(monkeypatch):
    now = [0.0]

    class Slow:
        def acquire(self, block, timeout=None):
            assert not block, "Python would nap for 1, 2, 3… ms"
            return now[0] >= 0.004

    monkeypatch.setattr(handoff, "_HAS_TIMED_WAIT", False)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    with handoff.without_spinning():
        assert not handoff.Waiter(Slow()).wait(0.002)
        assert handoff.Waiter(Slow()).wait(0.1)
    assert now[0] < 0.0043


@pytest.mark.parametrize("computes", [True, False])
def test_cpu_time_that_comes_in_ticks_still_tells_computing_from_waiting(computes, monkeypatch):
    now, tick = [0.0], 0.0156

    class Timed(Sleepy):
        def step(self, action):
            now[0] += 0.001
            return super().step(action)

    group = Group(EnvFactory.resolve(None, Timed))
    group.build(range(1))
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "process_time", lambda: computes * now[0] // tick * tick)
    wall, cpu = worker.probe(group)
    assert wall == pytest.approx(0.001) and (cpu > wall / 2) == computes


def test_an_environment_compiles_where_memory_cannot_be_mapped_privately(tmp_path, monkeypatch):
    monkeypatch.delattr(mmap, "MAP_PRIVATE", raising=False)
    settings = {"env_name": "CartPole-v1", "eval_every": 0, "n_epochs": 1, "accelerate": False}
    train(tmp_path, vec_env_class="NativeVecEnv", **settings)
    assert metrics(tmp_path)[0]["train/episode_return"] > 8


def test_a_sweep_runs_without_the_calls_that_windows_lacks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_POSIX)
    bindings = [
        "env_name = 'CartPole-v1'",
        "total_steps = 32",
        "accelerate = False",
        "eval_every = 0",
    ]
    flags = [f"--config=train_rl.{binding}" for binding in bindings]
    flags += ["--config=PPO.n_steps = 16", "--n_envs=2", f"--output_dir={tmp_path / 'sweep'}"]
    command = [sys.executable, ROOT / "rl_trainer.py", "sweep", *flags]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    assert len(list(tmp_path.glob("sweep/*/metrics.jsonl"))) == 1


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("del torch._C._storage_Use_Count, torch._C._is_any_autocast_enabled", "lacks torch._C._"),
        ("torch.__version__ = type(torch.__version__)('2.6.0')", "2.6.0 lacks the optimisers"),
    ],
)
def test_a_torch_without_what_capture_needs_means_eager_training(change, says, tmp_path):
    command = [sys.executable, "-c", WITH_A_CHANGED_TORCH, tmp_path, change]
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    result = subprocess.run(
        command, env=os.environ | paths, capture_output=True, text=True, check=True
    )
    assert "runs in eager torch" in result.stderr and says in result.stderr
    assert metrics(tmp_path)[0]["gradient_steps"] > 0
