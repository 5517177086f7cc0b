"""Weights & Biases and MLflow, with their real clients: offline, and on a local store."""

import json
import os
import socket
import struct
import sys
import threading
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

import trainer
from support.runs import metrics, small, start, train
from trainer.trackers import uploader
from trainer.trackers.tracker import Order, own_file

os.environ |= {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
CONFIG = """
train_rl.env_class = 'support.games:Shifts'
train_rl.vec_env_class = @DummyVecEnv
train_rl.one_env_per_process = False
train_rl.accelerate = False
train_rl.n_envs = 1
train_rl.n_epochs = 5
train_rl.steps_per_epoch = 16
train_rl.checkpoint_every = 2
train_rl.eval_episodes = 1
train_rl.eval_video = True
train_rl.callbacks = [@WandB(), @MLflow(), 'dying:in_epoch_four']
PPO.n_steps = 16
PPO.n_epochs = 1
WandB.mode = 'offline'
MLflow.tracking_uri = 'sqlite:///mlflow.db'
"""
DYING = """
import os, signal

def in_epoch_four(run):
    if run.epoch == 4 and not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
"""


def wandb_records(path):
    """The records in an offline run's file, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, parts = path.read_bytes(), 7, b""
    while position < len(data):
        if (room := -position % 32_768 or 32_768) < 7:
            position += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        parts += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def test_after_a_kill_each_tracker_holds_one_run_with_every_epoch_once(tmp_path, monkeypatch):
    pytest.importorskip("pettingzoo")  # A game is the harder case for the final policy.
    pytest.importorskip("wandb")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb_home"))
    Path("a.gin").write_text(CONFIG)
    Path("dying.py").write_text(DYING)
    Path("rates/first/trackers").mkdir(parents=True)
    for package in ("wandb", "mlflow"):  # as a sweep leaves them
        own_file("rates/first", package, "group").write_text("rates")
    flags = "--config_file=a.gin", "--output_dir=rates/first"
    killed = start(*flags)
    killed.communicate()  # which the uploaders hold open until they are done
    assert killed.returncode and len(metrics("rates/first")) == 3
    resumed = start(*flags, "--config=train_rl.n_epochs = 6")
    assert "warning" not in resumed.communicate()[1] and resumed.returncode == 0
    expected = [(row["env_steps"], row["loss/value"]) for row in metrics("rates/first")]
    assert len(expected) == 6

    assert own_file("rates/first", "mlflow", "complete").exists()
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("rl-trainer").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss/value")
    assert sorted((point.step, point.value) for point in history) == expected
    assert (run.info.status, run.info.run_name, run.data.tags["group"]) == (
        "FINISHED",
        "first",
        "rates",
    )
    assert (run.data.params["train_rl.n_epochs"], run.data.tags["train_rl.n_epochs"]) == ("5", "6")
    artifacts = Path(urllib.request.url2pathname(urllib.parse.urlparse(run.info.artifact_uri).path))
    assert {path.name for path in artifacts.glob("eval/video/*")} == {
        "video-80.gif",
        "video-96.gif",
    }
    assert trainer.load_policy(artifacts / "policy", agent="worker_0").act([1.0]) in (0, 1)

    (file,) = Path("rates/first/trackers/wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(file))
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    assert [(row["_step"], row["loss/value"]) for row in rows] == expected
    assert ["eval/video" in row for row in rows] == [False] * 4 + [True] * 2
    assert {record.run.run_group for record in records if record.HasField("run")} == {"rates"}
    config = {x.key or x.nested_key[0]: x.value_json for one in records for x in one.config.update}
    assert config["train_rl.n_epochs"] == "6" and config["train_rl.algorithm"] == '"@PPO"'
    (artifact,) = (record.artifact for record in records if record.HasField("artifact"))
    assert any(entry.path.endswith("policy.safetensors") for entry in artifact.manifest.contents)


def test_a_tracker_that_never_answers_neither_stops_nor_holds_training(tmp_path, capfd):
    pytest.importorskip("mlflow")
    connections = []
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)

        def once_it_hangs(run):
            if run.epoch == 1:
                connections.append(silent.accept()[0])

        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        callbacks = [trainer.MLflow(uri, timeout=0.2), once_it_hangs]
        train(
            tmp_path,
            algorithm=small("A2C"),
            accelerate=False,
            callbacks=callbacks,
        )
        connections[0].close()
    assert len(metrics(tmp_path)) == 3
    assert "mlflow has not finished within 0.2 s" in capfd.readouterr().err


def test_a_finished_run_sends_what_its_tracker_lacks_once(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    train(tmp_path, n_epochs=1, accelerate=False)
    starts = []
    monkeypatch.setattr(trainer.MLflow, "on_start", lambda self, run: starts.append(run.epoch))
    train(tmp_path, n_epochs=1, callbacks=[trainer.MLflow])
    own_file(tmp_path, "mlflow", "complete").parent.mkdir()
    own_file(tmp_path, "mlflow", "complete").touch()
    train(tmp_path, n_epochs=1, callbacks=[trainer.MLflow])
    assert starts == [1]


def test_a_missing_client_names_its_extra_only_for_training(tmp_path, monkeypatch):
    train(tmp_path / "tracked", n_epochs=1, accelerate=False)
    with (tmp_path / "tracked/config.gin").open("a") as file:
        file.write("train_rl.callbacks = [@WandB()]\n")
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert trainer.export(tmp_path / "tracked", tmp_path / "policy.h").exists()
    assert len(trainer.evaluate(tmp_path / "tracked", 2)["returns"]) == 2
    with pytest.raises(trainer.ConfigError, match=r"rl-trainer\[wandb\]"):
        train(tmp_path / "new", callbacks=[trainer.WandB()])
    assert not (tmp_path / "new").exists()


def test_mlflows_record_follows_a_folder_whose_config_has_changed(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    store = f"sqlite:///{tmp_path / 'mlflow.db'}"
    client = mlflow.MlflowClient(store)
    experiment = client.create_experiment("tried", (tmp_path / "artifacts").as_uri())
    options = {"tracking_uri": store, "experiment": "tried"}
    order = Order("mlflow", str(tmp_path), "id", "name", None, 1, options)
    has_ended = threading.Event()
    has_ended.set()

    def send(rate, steps):
        (tmp_path / "config.gin").write_text(f"PPO.learning_rate = {rate}\n")
        rows = [{"epoch": n, "env_steps": step} for n, step in enumerate(steps, 1)]
        (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        uploader._send(order, has_ended)

    send(0.5, [])  # It failed in its first epoch.
    send(0.25, [10, 20, 30])
    send(0.25, [10, 50, 90])  # It was killed, and resumed from epoch 1 with longer epochs.
    (run,) = client.search_runs([experiment])
    assert run.data.params == {"PPO.learning_rate": "0.25"}
    history = client.get_metric_history(run.info.run_id, "env_steps")
    assert sorted(point.step for point in history) == [10, 20, 30, 50, 90]
