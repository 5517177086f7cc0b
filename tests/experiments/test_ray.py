"""Ray: the live scenarios in their namespace, and all that needs no cluster."""

import importlib
import socket
import sys
import threading
import zipfile
from pathlib import Path

import pytest

from benchmarks import sealed_ray
from support.runs import ROOT
from trainer import ConfigError
from trainer.envs.factory import EnvFactory
from trainer.envs.vector import ray_cluster, ray_code


def test_on_a_two_node_cluster(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    if reason := sealed_ray.why_not_sealed():
        pytest.skip(reason)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or the tests beside it starve Ray's workers
    scenarios = Path(__file__).with_name("ray_scenarios.py")
    options = "-q", "-x", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inside'}"
    result = sealed_ray.run_sealed(
        "-m", "pytest", *options, scenarios, cwd=ROOT, capture_output=True, timeout=800
    )
    assert result.returncode == 0 and "8 passed" in result.stdout, result.stdout + result.stderr


@pytest.fixture
def no_ray(monkeypatch):
    """Whatever goes wrong in these tests, Ray cannot start."""
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray_cluster, "_PATIENCE_SECONDS", 0.5)


@pytest.mark.parametrize("name", ["sweep", "tune", "train"])
@pytest.mark.parametrize(
    ("server", "says"),
    [
        ("closed", "Cannot reach a Ray cluster at 127.0.0.1"),
        ("silent", "no answer in"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "something else answers"),
        (bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]), "pip install 'rl-trainer[ray]'"),
    ],
)
def test_a_cluster_that_cannot_be_reached(name, server, says, no_ray, cli, tmp_path):
    def answer():
        with port.accept()[0] as line:
            line.recv(100)
            line.sendall(server)

    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if server != "closed":
            port.listen()
        if isinstance(server, bytes):
            threading.Thread(target=answer, daemon=True).start()
        flags = [f"--ray_address=127.0.0.1:{port.getsockname()[1]}", "--output_dir=out"]
        flags += ["--vec_env_class=RayVecEnv"] * (name == "train")
        status, _, err = cli(name, "--config_file=ppo_cartpole.gin", *flags)
    assert status == 2 and says in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("address", ["", "auto", "local", "127.0.0.1", "127.0.0.1:99999"])
def test_an_address_that_would_let_ray_choose_is_refused(address, no_ray):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        ray_cluster.check_reachable(address)


def test_ray_vec_env_starts_no_cluster_of_its_own(no_ray, cli):
    status, _, err = cli("--config_file=ppo_cartpole.gin", "--vec_env_class=RayVecEnv")
    assert status == 2 and "needs a running cluster" in err


def test_what_travels(cli, tmp_path, monkeypatch):
    sent = ["single.py", "later.py", "more.gin", "pack/__init__.py", "pack/maps/one.txt"]
    kept = ["notes.txt", "random.py", "pack/.secret", "pack/run/metrics.jsonl", "other/__init__.py"]
    for name in sent + kept:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x = 1")
    sys.path.append(str(tmp_path))
    importlib.import_module("single"), importlib.import_module("pack")
    modules = ray_code.own_modules(EnvFactory.resolve("CartPole-v1"))
    assert not any("gymnasium" in path or "json" in path for path in modules)
    modules = [path for path in modules if str(tmp_path) in path]
    ray_code.write_package(tmp_path / "code.zip", modules)
    names = zipfile.ZipFile(tmp_path / "code.zip").namelist()
    assert {name for name in names if not name.startswith("trainer/")} == set(sent)
    assert "trainer/training.py" in names

    monkeypatch.setattr(ray_code, "_MAX_BYTES", 1000)
    with pytest.raises(ConfigError, match="The largest file is"):
        ray_code.write_package(tmp_path / "code.zip", modules)
