"""Windows, macOS and other releases of torch, with stand-ins for what they do."""

import mmap
import os
import subprocess
import sys
import time
from subprocess import PIPE, STDOUT

import pytest

from support.envs import Sleepy
from support.runs import ROOT, metrics, train
from support.systems import needs_posix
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
# On Windows `terminate` kills at once, and a console's streams cannot write to a file.
AS_ON_WINDOWS = """
import io, multiprocessing.process, os, sys
multiprocessing.process.BaseProcess.terminate = multiprocessing.process.BaseProcess.kill

class Console(io.FileIO):
    def write(self, data):
        if os.path.isfile(self.fileno()):
            raise OSError("Incorrect function")
        return super().write(data)

sys.stdout, sys.stderr = (
    io.TextIOWrapper(Console(n, "w", False), write_through=True) for n in (1, 2)
)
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


@needs_posix
def test_a_sweep_trains_stops_and_saves_as_it_would_on_windows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_POSIX + AS_ON_WINDOWS)
    bindings = [
        "env_name = 'CartPole-v1'",
        "steps_per_epoch = 32",
        "checkpoint_every = 100000",
        "accelerate = False",
        "eval_every = 0",
    ]
    flags = [f"--config=train_rl.{binding}" for binding in bindings]
    flags += ["--config=PPO.n_steps = 16", "--n_envs=2", f"--output_dir={tmp_path / 'sweep'}"]
    command = [sys.executable, ROOT / "rl_trainer.py", "sweep", *flags]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=PIPE, stderr=STDOUT, text=True) as sweep:
        while not any(log.stat().st_size for log in tmp_path.glob("sweep/*/metrics.jsonl")):
            assert sweep.poll() is None, sweep.stdout.read()
            time.sleep(0.05)
        sweep.terminate()
        assert "Stopped and saved" in sweep.communicate()[0]
    (log,) = tmp_path.glob("sweep/*/train.log")
    assert "epoch 1 " in log.read_text() and any(log.parent.glob("checkpoints/epoch-*"))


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
