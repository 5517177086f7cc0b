"""The epoch loop, evaluation, normalisation and what is logged."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import trainer
from support import envs
from support.runs import ROOT, metrics, small, train
from trainer.storage.checkpoints import find_checkpoint


def test_the_tags_and_counters(tmp_path):
    result = train(tmp_path, steps_per_epoch=50, n_epochs=None, total_steps=150)
    rows = metrics(tmp_path, timing=True)
    assert [(r["epoch"], r["env_steps"], r["gradient_steps"]) for r in rows] == [
        (1, 64, 8),
        (2, 128, 16),
        (3, 160, 20),
    ]
    assert ["eval/episode_return" in row for row in rows] == [False, True, True]
    assert rows[0]["timing/fps"] == pytest.approx(64 / rows[0]["timing/epoch_time"])
    assert {f"timing/{part}_time" for part in ("collect", "update", "eval", "checkpoint")} < set(
        rows[0]
    )
    assert {
        f"{p}/{t}" for p in ("train", "eval") for t in ("episode_length", "info/is_success")
    } < set(rows[1])
    assert result.metrics["loss/value"] == rows[-1]["loss/value"] and result.output_dir == tmp_path


def test_evaluation_gives_each_environment_its_share(tmp_path):
    class Uneven(envs.Puzzle):
        """Evaluation environments are numbers 2 and 3, with episodes of 1 and 11 steps."""

        def __init__(self, rank, pay=0.0):
            super().__init__()
            self.length, self.pay = 1 + 10 * (rank % 2), pay

        def start(self):
            self.t = 0
            return 0, 0

        def respond(self, choice):
            self.t += 1
            return (0, 0), self.pay, self.t == self.length, False

    train(
        tmp_path,
        env_class=Uneven,
        env_index_kwarg="rank",
        eval_episodes=4,
        eval_env_kwargs={"pay": 2.0},
    )
    last = metrics(tmp_path)[-1]
    assert (
        last["eval/episode_length"],
        last["eval/episode_return"],
        last["train/episode_return"],
    ) == (6, 12, 0)


def test_an_evaluation_environment_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(
        trainer.ConfigError, match="In the evaluation environment, observations are"
    ):
        train(tmp_path, eval_wrappers=[trainer.FrameStack])


def test_normalisers_follow_the_data_and_reported_returns_stay_raw(tmp_path):
    class Large(envs.Puzzle):
        def start(self):
            return self.np_random.normal([500, 0], [20, 0.01])

        def respond(self, choice):
            return (0, 0), self.np_random.choice([700.0, 900.0]), True, False

    train(
        tmp_path, env_class=Large, normalize_observations=True, normalize_rewards=True, n_epochs=10
    )
    checkpoint = find_checkpoint(tmp_path, "last", ())
    weights = checkpoint.read("policy")["weights"]
    assert weights["normalizer.mean0"][0] == pytest.approx(500, abs=3)
    np.testing.assert_allclose(1 / weights["normalizer.scale0"], [20, 0.01], rtol=0.1)
    assert checkpoint.read("training")["normalization"]["returns"][2, 0] == pytest.approx(
        100**2, rel=0.05
    )
    assert (
        700 < metrics(tmp_path)[-1]["train/episode_return"] < 900
        and metrics(tmp_path)[-1]["loss/value"] < 100
    )


def test_schedules_reach_the_update(tmp_path):
    train(
        tmp_path,
        algorithm=small("PPO", learning_rate=trainer.linear(0.01, steps=64)),
        steps_per_epoch=32,
        n_epochs=4,
    )
    rows = metrics(tmp_path)
    assert [row["diagnostics/learning_rate"] for row in rows] == [0.01, 0.005, 0, 0]
    assert [row["diagnostics/approx_kl"] > 1e-6 for row in rows] == [True, True, False, False]
    assert [trainer.exponential(8, 1, steps=3)(step, 99) for step in (0, 1, 5)] == pytest.approx(
        [8, 4, 1]
    )


@pytest.mark.parametrize(("settings", "epochs"), [({"threshold": 3}, 3), ({"patience": 2}, 6)])
def test_early_stopping_ends_the_run_evaluated_and_for_good(settings, epochs, tmp_path, capsys):
    for _ in range(2):
        callbacks = [
            lambda run: run.log("my/score", min(run.epoch, 4)),
            trainer.EarlyStopping("my/score", **settings),
        ]
        train(tmp_path, callbacks=callbacks, n_epochs=20, eval_every=10)
        assert len(metrics(tmp_path)) == epochs and "eval/episode_return" in metrics(tmp_path)[-1]
    assert "is finished" in capsys.readouterr().out


def test_the_dashboards_are_written(tmp_path):
    pytest.importorskip("pygame")
    train(tmp_path, env_name="CartPole-v1", eval_video=True)
    (path,) = tmp_path.glob("events*")
    values = {
        v.tag: v for event in LegacyEventFileLoader(str(path)).Load() for v in event.summary.value
    }
    plugins = {v.metadata.plugin_data.plugin_name for v in values.values()}
    assert {"custom_scalars", "hparams", "text"} <= plugins
    assert b"    PPO.batch_size = 16\n" in values["config"].tensor.string_val[0]
    assert Image.open(io.BytesIO(values["eval/video"].image.encoded_image_string)).n_frames > 3


def test_load_policy_runs_nothing_from_the_folder(tmp_path):
    train(tmp_path)
    (tmp_path / "trap.py").write_text("raise SystemExit('ran')")
    (tmp_path / "config.gin").write_text("import trap")
    script = "import sys, trainer; trainer.load_policy(sys.argv[1]).act([0, 0, 0]); "
    script += "print('Imported:', 'trap' in sys.modules)"
    assert subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], cwd=ROOT, text=True
    ).endswith(" False\n")
    assert {path.suffix for path in tmp_path.glob("checkpoints/*/*")} == {".json", ".safetensors"}


def test_load_policy_refuses_an_observation_of_the_wrong_shape(tmp_path):
    train(tmp_path)
    with pytest.raises(ValueError, match=r"shape \(1,\), but its space has \(3,\)"):
        trainer.load_policy(tmp_path).act([0.0])


@pytest.mark.parametrize("configurable", [False, True])
def test_a_class_in_the_main_script_works_in_workers(configurable, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import sys
sys.path[:0] = [{str(ROOT)!r}, {str(ROOT / "tests")!r}]
import gin, trainer
from support.envs import ConstantValue

{"@gin.configurable" * configurable}
class Mine(ConstantValue):
    def __init__(self, pay=7.0):
        super().__init__()
        self.pay = pay
    def respond(self, choice):
        return (0, 0), self.pay, True, False

if {"__name__ == '__main__'" if configurable else True}:
    gin.parse_config("Mine.pay = 3.0" * {configurable})
    result = trainer.train_rl("run", env_class=Mine, algorithm="A2C", n_envs=2, total_steps=10)
    print(result.metrics["eval/episode_return"])
""")
    out = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert out.split()[-1] == ("3.0" if configurable else "7.0")


def test_it_trains_with_no_standard_output(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    train(tmp_path)
    assert len(metrics(tmp_path)) == 3
