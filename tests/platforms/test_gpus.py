"""CUDA and MPS, with stand-ins for what they do."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import trainer
from support.envs import Walk, in_tensors
from support.runs import ROOT, metrics, small, train
from trainer.accelerate.capture import Accelerator, Captured
from trainer.algorithms.core import device_replay
from trainer.config.statements import Statements
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.base import Step
from trainer.experience.ring import Experience
from trainer.experiments.jobs import tasks
from trainer.experiments.jobs.job import Job
from trainer.run import generators, hardware
from trainer.run.process_modes import users_side
from trainer.run.settings import Settings

PIXELS, VECTOR = (
    EnvSpec.of(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    for shape in ((4, 84, 84), (17,))
)


def test_everything_runs_on_a_stand_in_device(tmp_path):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot have a device that is written in Python")
    scenarios = Path(__file__).with_name("device_scenarios.py")
    options = "-q", "-x", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inside'}"
    command = [sys.executable, "-m", "pytest", *options, scenarios]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


@pytest.fixture
def cards(monkeypatch):
    """Three GPUs. Those in the list that it gives are too old for this build of torch."""
    ones, too_old = torch.ones, []

    def ones_on(size, device):
        if device in too_old:
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, ...")
        return ones(size)

    monkeypatch.setattr(torch, "ones", ones_on)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    return too_old


@pytest.mark.parametrize(
    ("spec", "too_old", "chosen"),
    [(VECTOR, [], "cpu"), (PIXELS, [], "cuda"), (PIXELS, ["cuda"], "cpu")],
)
def test_auto_takes_a_gpu_that_works_for_pixels(spec, too_old, chosen, cards, caplog):
    cards += too_old
    assert hardware.choose_accelerator(Settings(), spec).device == chosen
    assert torch.backends.cudnn.deterministic == (chosen != "cpu")
    assert ("no kernel image" in caplog.text) == bool(too_old)


def test_a_gpu_that_cannot_compute_is_refused(cards):
    cards.append("cuda:2")
    hardware.check_device("cuda:1")
    with pytest.raises(trainer.ConfigError, match=r"no kernel image is available\. Use --device"):
        hardware.check_device("cuda:2")


@pytest.mark.parametrize(
    ("visible", "slot", "device", "order"),
    [("", 4, "auto", "1,2,0"), ("5,6,7", 2, "cuda", "7,5,6"), ("5,6,7", 2, "cuda:0", "5,6,7")],
)
def test_a_sweeps_runs_take_the_gpus_in_turn(visible, slot, device, order, cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    hardware.put_gpu_first(slot, device)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == order


@pytest.fixture
def mps_generator(monkeypatch):
    own = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", own.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", own.set_state)
    monkeypatch.setattr(torch.mps, "manual_seed", own.manual_seed)
    return own


def test_the_generator_of_mps_is_put_back(mps_generator):
    with generators.seeded(7):
        assert mps_generator.initial_seed() == 7
    assert mps_generator.initial_seed() == 1


def test_an_environment_that_seeds_torch_leaves_a_devices_noise_alone(mps_generator, tmp_path):
    drawn = []

    class Seeding(Walk):
        def reset(self, **arguments):
            torch.manual_seed(0)
            return super().reset(**arguments)

    class Drawing(trainer.PPO):
        def learn(self, *args):
            drawn.append(torch.rand((), generator=mps_generator).item())
            super().learn(*args)

    algorithm = functools.partial(Drawing, **small("PPO").keywords)
    settings = {"algorithm": algorithm, "accelerate": False, "eval_every": 0}
    train(tmp_path / "plain", env_class=Walk, n_epochs=3, **settings)
    expected, drawn[:] = drawn[:], []
    for epochs in (1, 3):
        train(tmp_path / "seeding", env_class=Seeding, n_epochs=epochs, **settings)
    assert drawn == expected and len(set(drawn)) == len(drawn) >= 3


def test_cuda_has_a_state_for_each_side(monkeypatch):
    own = torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (own,))
    with generators.seeded(7):
        own.manual_seed(7)
        with users_side():
            assert own.initial_seed() == torch.initial_seed() != 7
            own.manual_seed(0)
        assert own.initial_seed() == 7
        with users_side():
            assert own.initial_seed() == 0


def test_a_job_takes_its_gpu_before_the_users_modules_are_imported(cards, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(tasks, "limit_threads", lambda count: None)
    monkeypatch.setattr(
        tasks, "applied", lambda *_, **__: sys.exit(os.environ["CUDA_VISIBLE_DEVICES"])
    )
    with pytest.raises(SystemExit, match="1,2,0"):
        tasks._train(Job("job", "train", Statements(), tmp_path, slot=1))


@pytest.mark.parametrize("failing", range(1, 6))
def test_running_out_of_memory_for_a_recordings_copies_leaves_eager_torch(failing, monkeypatch):
    totals, clone, copies = [torch.zeros(5), torch.zeros(5)], torch.Tensor.clone, []

    def scarce_clone(tensor):
        copies.append(None)
        if len(copies) == failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return clone(tensor)

    def add():
        return sum(total.add_(1).sum() for total in totals)

    monkeypatch.setattr(torch.Tensor, "clone", scarce_clone)
    captured = Captured(add, "add", Accelerator())
    assert [captured() for _ in range(3)] == [10, 20, 30]
    assert len(copies) >= failing


def test_a_vector_environment_of_tensors_gets_tensors_unless_it_was_written_for_arrays(
    tmp_path, caplog
):
    settings = {"env_class": in_tensors, "accelerate": False}
    train(tmp_path / "tensors", **settings)
    assert "gets arrays" not in caplog.text
    train(tmp_path / "arrays", env_kwargs={"takes_arrays": True}, **settings)
    assert "gets arrays" in caplog.text
    assert metrics(tmp_path / "tensors") == metrics(tmp_path / "arrays")


class Counter(gym.vector.VectorEnv):
    """Counts its steps, in tensors. It was written for actions that are arrays."""

    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012
    single_observation_space, single_action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return torch.zeros(self.num_envs, 1), {}

    def step(self, actions):
        self.count += 1
        assert isinstance(actions, np.ndarray)
        no = torch.zeros(self.num_envs)
        return torch.full((self.num_envs, 1), float(self.count)), no, no, no, {}

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count


def test_one_that_was_written_for_arrays_resumes_where_it_was(tmp_path):
    settings = {"env_class": Counter, "accelerate": False, "eval_every": 0}
    counts = []
    settings["callbacks"] = [lambda run: counts.append(run.envs.call("count")[0])]
    for epochs in (1, 2):
        train(tmp_path, n_epochs=epochs, **settings)
    assert counts == [32, 64]


@pytest.mark.parametrize("seed", range(8))
def test_a_devices_copy_of_replay_gives_the_rings_own_batches(seed):
    rng = np.random.default_rng(seed)
    layout = {"frames": ((3, 2), np.dtype(np.uint8)), "x": ((), np.dtype(np.float32))}
    ring = Experience(layout, ((), np.dtype(np.int64)), 2, 9, stacked=["frames"])
    copy, frames = device_replay.DeviceObservations(ring, "cpu"), np.zeros((2, 3, 2), np.uint8)
    ring.begin({"frames": frames, "x": rng.random(2)})
    for _ in range(60):
        final = np.concatenate(
            [frames[:, 1:], rng.integers(256, size=(2, 1, 2), dtype=np.uint8)], 1
        )
        ended = rng.random(2) < 0.2
        frames = np.where(
            ended[:, None, None], rng.integers(256, size=final.shape, dtype=np.uint8), final
        )
        obs, final_obs = ({"frames": x, "x": rng.random(2)} for x in (frames, final))
        ring.add(
            np.zeros(2),
            Step(obs, np.zeros(2), ended, ended & False, final_obs, list(ended.nonzero()[0])),
        )
        if rng.random() < 0.7:
            continue
        indices, steps = np.arange(ring.start, ring.end), int(rng.integers(1, 4))
        batches = []
        for ring.on_device in (None, copy):
            batches.append(ring.batch(indices, 0.9, steps))
        for name in layout:
            assert (batches[1].obs[name].numpy() == batches[0].obs[name]).all()
            assert (batches[1].next_obs[name].numpy() == batches[0].next_obs[name]).all()


@pytest.mark.parametrize("free", [0, 1 << 30])
def test_replay_goes_to_the_device_where_it_fits_and_changes_no_result(free, tmp_path, monkeypatch):
    settings = {"algorithm": small("SAC"), "accelerate": False, "n_epochs": 2}
    train(tmp_path / "host", **settings)
    reads, read = [], device_replay.DeviceObservations.read
    monkeypatch.setattr(device_replay, "free_memory", lambda device: free)
    monkeypatch.setattr(
        device_replay.DeviceObservations, "read", lambda *args: reads.append(1) or read(*args)
    )
    for epochs in (1, 2):
        train(tmp_path / "device", **settings | {"n_epochs": epochs})
    assert bool(reads) == bool(free)
    assert metrics(tmp_path / "device")[-1] == metrics(tmp_path / "host")[-1]
