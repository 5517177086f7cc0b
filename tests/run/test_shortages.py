"""A machine that lacks memory, disk space or file handles gets a message, and loses nothing."""

import contextlib
import errno
import multiprocessing.synchronize
import os
import tempfile
import threading

import minari
import numpy as np
import pytest
import torch

import trainer
from support import envs
from support.runs import held, metrics, small, train
from support.systems import needs_linux
from trainer.envs.factory import EnvFactory
from trainer.envs.vector import shared_memory
from trainer.experience import storage
from trainer.experience.datasets.hdf5_output import Hdf5Output
from trainer.run import sizes
from trainer.system.machine import free_file_handles

resource = pytest.importorskip("resource")
pytestmark = needs_linux


@contextlib.contextmanager
def limited(kind, limit):
    """This process under a `ulimit`."""
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def with_free_handles(count):
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limited(resource.RLIMIT_NOFILE, limit - free_file_handles() + count)


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"num_threads": 1e6}, "num_threads must be .* at most 1024"),
        ({"algorithm": small("PPO", hidden_sizes=[9000, 9000])}, r"shape \[9000, 9000\].* 1.3 GB"),
        ({"algorithm": small("PPO", hidden_sizes=[1e30])}, "networks are too large"),
        ({"algorithm": small("PPO", recurrent=True, recurrent_size=1e6)}, "networks are too large"),
        ({"algorithm": small("SAC", n_critics=1e9)}, "networks are too large"),
        ({"algorithm": small("DQN", batch_size=2e7, buffer_size=2e7)}, "Lower its batch_size"),
        ({"algorithm": small("PPO", n_steps=1e15)}, "Lower PPO.n_steps"),
        ({"wrappers": [(trainer.FrameStack, {"n_frames": 1e9})]}, "n_frames must be"),
    ],
)
def test_a_size_beyond_the_memory_is_refused_before_it_is_filled(
    settings, says, tmp_path, monkeypatch
):
    monkeypatch.setattr(sizes, "usable_memory", lambda: 10**9)
    with pytest.raises(trainer.ConfigError, match=says):
        train(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_sequence_longer_than_the_rollout_is_the_rollout(tmp_path):
    algorithm = small("PPO", recurrent=True, n_steps=12, sequence_length=1e15)
    with held(tmp_path, algorithm=algorithm, accelerate=False) as run:
        run.train_epoch()
        samples, rows = run.algorithm.samples(run._run.agent.experience, 1)
        assert next(run.algorithm.minibatches(samples, rows, 16, 10**15)).sequences.length == 12


def test_many_layers_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "usable_memory", lambda: 10**6)
    train(tmp_path / "few", algorithm=small("A2C", hidden_sizes=[100] * 2), accelerate=False)
    with pytest.raises(trainer.ConfigError, match="networks are too large"):
        train(tmp_path / "many", algorithm=small("A2C", hidden_sizes=[100] * 20))


def test_more_threads_than_the_system_starts_are_refused(tmp_path, monkeypatch):
    start, allowed = threading.Thread.start, iter(range(20))

    def start_a_few(thread):
        if next(allowed, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_a_few)
    with pytest.raises(trainer.ConfigError, match="enough threads for num_threads = 1000"):
        train(tmp_path, num_threads=1000)


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: np.empty(2**58)])
def test_memory_that_runs_out_in_training_is_told(allocate, tmp_path):
    class Greedy(envs.Walk):
        def step(self, action):
            allocate()

    for settings in ({"callbacks": [lambda run: allocate()]}, {"env_class": Greedy}):
        with pytest.raises(trainer.RunError, match="Out of memory.* one array needs") as caught:
            train(tempfile.mkdtemp(dir=tmp_path), accelerate=False, **settings)
        assert "Traceback" not in caught.value.message


def test_replay_on_disk_reserves_its_space(tmp_path, monkeypatch):
    reserved = []
    mapped = storage.mmap.mmap

    def counting(descriptor, size):
        reserved.append(os.fstat(descriptor).st_blocks * 512)
        return mapped(descriptor, size)

    layout = {"observation": ((1000, 250), np.dtype(np.float32))}
    monkeypatch.setattr(storage.mmap, "mmap", counting)
    storage.allocate(layout, tmp_path)
    assert reserved[0] >= 10**6
    monkeypatch.setattr(os, "posix_fallocate", no_space)
    with pytest.raises(trainer.ConfigError, match="needs 1.0 MB.*No space left"):
        storage.allocate(layout, tmp_path)


def test_logs_that_cannot_grow_stop_the_run_and_it_resumes(tmp_path, capsys):
    def verbose(run):
        for number in range(1000):
            run.log(f"mine/{number}", run.epoch)

    settings = {"callbacks": [verbose], "checkpoint_every": 1, "n_epochs": 6, "accelerate": False}
    train(tmp_path / "whole", **settings)
    with (
        pytest.raises(trainer.RunError, match="Cannot write the logs .* File too large"),
        limited(resource.RLIMIT_FSIZE, 70_000),
    ):
        train(tmp_path / "parts", **settings)
    assert any(tmp_path.glob("parts/checkpoints/epoch-*"))
    train(tmp_path / "parts", **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_a_recording_that_cannot_grow_stops_the_run_and_it_resumes(tmp_path):
    def record(name, epochs):
        wide = [(trainer.FrameStack, {"n_frames": 150})]
        settings = {"wrappers": wide, "algorithm": small("A2C"), "accelerate": False}
        settings |= {"trajectory_dump_dir": tmp_path / name, "eval_every": 0}
        train(tmp_path / name, n_epochs=epochs, **settings)
        return [episode.actions.tolist() for episode in minari.MinariDataset(data(name))]

    def data(name):
        return tmp_path / name / "data"

    first = record("parts", 1)
    with (
        pytest.raises(trainer.RunError, match="Cannot write the dataset .* File too large"),
        limited(resource.RLIMIT_FSIZE, 50_000),
    ):
        record("parts", 3)
    assert minari.MinariDataset(data("parts")).total_episodes == len(first) > 0
    assert record("parts", 3) == record("whole", 3)


@pytest.mark.parametrize("room", [0, 700, 5000, 60_000])
def test_hdf5_reads_back_what_the_disk_refused(room, tmp_path):
    arrays = np.random.default_rng(room).random((20, 10_000))
    with limited(resource.RLIMIT_FSIZE, room):
        output = Hdf5Output(tmp_path / "file.hdf5", "w")
        for number, array in enumerate(arrays):
            output.root[str(number)] = array
        output.root.flush()
        found = [output.root[str(number)][:] for number in range(20)]
        with pytest.raises(OSError, match="File too large"):
            output.close()
    assert np.array_equal(found, arrays)


def test_few_file_handles_mean_fewer_workers_or_a_refusal():
    factory = EnvFactory.resolve(None, envs.Sleepy, {"step": 0.002})
    with with_free_handles(45):
        with trainer.SubprocVecEnv(factory, 32) as started:
            started.reset(0)
            assert 2 < started.n_workers < 8
        with pytest.raises(trainer.ConfigError, match="not 32. Raise it with `ulimit -n`"):
            trainer.SubprocVecEnv(factory, 32, n_workers=32)


def test_environments_that_use_up_the_file_handles_are_told(tmp_path):
    with contextlib.ExitStack() as files:

        def make():
            for _ in range(30):
                files.enter_context(open(os.devnull))
            return envs.Walk()

        with pytest.raises(trainer.RunError, match="ulimit -n") as caught, with_free_handles(50):
            train(tmp_path, env_class=make)
    assert "Traceback" not in caught.value.message


def test_too_little_shared_memory_is_told_and_leaves_no_file(monkeypatch):
    made = []
    make = tempfile.mkstemp
    monkeypatch.setattr(tempfile, "mkstemp", lambda **how: made.append(make(**how)) or made[-1])
    with (
        pytest.raises(trainer.RunError, match="need 2.0 MB of shared memory.*--shm-size"),
        limited(resource.RLIMIT_FSIZE, 10**6),
    ):
        shared_memory.create(2 * 10**6)
    assert not os.path.exists(made[0][1])

    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", no_space)
    with pytest.raises(trainer.RunError, match="cannot get shared memory.*/dev/shm"):
        trainer.SubprocVecEnv(EnvFactory.resolve("CartPole-v1"), 2)
