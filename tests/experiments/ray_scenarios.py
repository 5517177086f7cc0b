"""What needs a live cluster. test_ray.py runs this file inside a network namespace.

The nodes cannot see the folder that holds the user's code and the runs.
"""

import dataclasses
import functools
import os
import re
import signal
import time

import numpy as np
import pytest

import trainer
from benchmarks import sealed_ray
from support.envs import Costly
from support.games import Nim
from support.runs import metrics, start, survivors, train
from support.worlds import Belt
from trainer.envs.factory import EnvFactory

pytestmark = pytest.mark.skipif(not sealed_ray.is_sealed(), reason="Run it through test_ray.py.")

SPY = """
import os, gymnasium as gym
class Spy(gym.Wrapper):
    def where(self):
        import sibling
        return os.getpid(), os.environ.get("RAY_RAYLET_PID"), sibling.WORD
def note(run):
    (run.output_dir / "where").write_text(repr(run.envs.call("where")))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with sealed_ray.cluster(hidden=tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture
def gate(tmp_path):
    """In a folder that the nodes do see."""
    path = type(tmp_path)(os.environ["HOME"], tmp_path.name, "gate")
    path.parent.mkdir()
    return path


def finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status and survivors(process) == [], out + err
    return out, err


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.05)


def test_ray_vec_env_trains_and_resumes_as_dummy_vec_env_does(cluster, cli, config, gate, tmp_path):
    (tmp_path / "project/spy.py").write_text(SPY)
    (tmp_path / "project/sibling.py").write_text("WORD = 'here'")
    flags = [
        "train_rl.n_envs = 3",
        "train_rl.total_steps = 192",
        "train_rl.wrappers = ['spy:Spy', @FrameStack]",
        "train_rl.callbacks = ['spy:note']",
        "Guess.score = 7",
        f"Guess.gate = '{gate}'",
    ]
    flags = [config, *(f"--config={flag}" for flag in flags)]
    assert cli(*flags, "--output_dir=dummy")[0] == 0

    gate.touch()
    flags += ["--vec_env_class=RayVecEnv", f"--ray_address={cluster.address}", "--output_dir=ray"]
    process = start(*flags)
    wait_for(lambda: any(gate.parent.glob("gate-*")), process)
    process.send_signal(signal.SIGTERM)
    time.sleep(0.5)
    gate.unlink()
    assert "Stopped and saved" in finish(process, 143)[0]
    assert "warning" not in finish(start(*flags))[1]
    assert metrics("ray") == metrics("dummy") and metrics("ray")[-1]["eval/info/score"] == 7
    processes, nodes, words = map(
        set, zip(*eval((tmp_path / "ray/where").read_text()), strict=True)
    )
    assert len(processes) == len(nodes) == 2 and words == {"here"}


def test_ray_vec_env_carries_info(cluster):
    factory = EnvFactory.resolve(None, Costly, index_kwarg="rank")
    with trainer.RayVecEnv(factory, 2, cluster.address, n_workers=2) as envs:
        envs.track_info(["cost"])
        envs.reset(0)
        for _ in range(4):
            step = envs.step(np.zeros(2, int))
        assert step.info["cost"].tolist() == [0.5, 2]
        assert step.episodes[0].info_totals == {"cost": 5}


def test_ray_workers_act_for_themselves(cluster, monkeypatch, tmp_path):
    stretches, act = [], trainer.RayVecEnv.act

    def noting(self, stretch):
        stretches.append(stretch.steps)
        act(self, stretch)

    monkeypatch.setattr(trainer.RayVecEnv, "act", noting)
    settings = {"env_name": "CartPole-v1", "n_envs": 3, "eval_every": 0, "n_epochs": 6}
    backend = functools.partial(trainer.RayVecEnv, address=cluster.address, n_workers=2)
    train(tmp_path / "ray", vec_env_class=backend, **settings)
    train(tmp_path / "dummy", **settings)
    assert stretches[-1] == 16 and metrics(tmp_path / "ray") == metrics(tmp_path / "dummy")


def test_ray_vec_env_runs_a_game(cluster, tmp_path):
    settings = {"env_class": Nim, "eval_every": 0, "n_epochs": 2, "accelerate": False}
    backend = functools.partial(trainer.RayVecEnv, address=cluster.address, n_workers=1)
    train(tmp_path / "ray", vec_env_class=backend, **settings)
    train(tmp_path / "dummy", **settings)
    assert metrics(tmp_path / "ray") == metrics(tmp_path / "dummy")


def test_ray_vec_env_parts_environments_that_share_a_world(cluster):
    factory = dataclasses.replace(EnvFactory.resolve(None, Belt), one_per_process=None)
    with trainer.RayVecEnv(factory, 3, cluster.address) as envs:
        envs.reset(0)
        assert envs.step(np.zeros(3, int)).obs["observation"].tolist() == [[1], [1], [1]]


def test_a_sweep_over_ray_vec_env_names_an_environment_that_dies(cluster, config, tmp_path):
    """The runs stay here. Their workers outnumber the cluster's CPUs."""
    flags = ["--vec_env_class=RayVecEnv", f"--ray_address={cluster.address}", "--n_envs=3"]
    flags += ["--config=Guess.fault = 'die'", "--config=RayVecEnv.n_workers = 3"]
    out, _ = finish(start("sweep", config, *flags, f"--output_dir={tmp_path / 'out'}"), 1)
    assert re.search(r"FAILED. Environment \d \(Guess\) was lost with its Ray worker", out)


def test_tune_on_the_cluster(cluster, config, tmp_path):
    flags = [
        "train_rl.best_metric = 'eval/info/score'",
        "tune.space = {'Guess.score': [1, 2], 'Guess.fault': [None, 'raise']}",
        "tune.finalists = 1",
        "tune.final_seeds = 1",
    ]
    flags = [config, f"--ray_address={cluster.address}", *(f"--config={flag}" for flag in flags)]
    out, _ = finish(start("tune", *flags, "--jobs=1", f"--output_dir={tmp_path / 'out'}"))
    best = (tmp_path / "out/best.gin").read_text()
    assert "2 complete, 0 pruned, 2 failed" in out and "Guess.score = 2" in best
    assert f"import_paths = ['{tmp_path / 'project'}']" in best


def test_a_sweep_survives_the_loss_of_a_node(cluster, command, config, gate, tmp_path):
    flags = [config, "--seeds=0-2", f"--config=Guess.gate = '{gate}'"]
    flags += ["--config=train_rl.checkpoint_every = 1"]
    assert command("sweep", *flags)[0] == 0

    gate.touch()
    here, there = tmp_path / "out", tmp_path / "ray"
    process = start("sweep", *flags, f"--ray_address={cluster.address}", f"--output_dir={there}")
    wait_for(lambda: len(list(there.glob("*/checkpoints/epoch-000002"))) == 2, process)
    cluster.lose_a_node()
    # A worker outlives its node for a moment, which is enough to finish so short a run.
    assert any("lost its node" in line for line in process.stderr)
    gate.unlink()
    assert "lost its node" not in finish(process)[1]
    for run in here.glob("*seed=*"):
        assert metrics(there / run.name) == metrics(run)
        assert (there / run.name / "config.gin").read_text() == (run / "config.gin").read_text()
    logs = [path.read_text() for path in there.glob("*/train.log")]
    assert sum("Resuming at step 64" in log for log in logs) == 1
    assert "3 finished earlier" in command("sweep", *flags, f"--output_dir={there}")[1]
