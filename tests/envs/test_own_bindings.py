"""The settings of our own environments and wrappers apply wherever those are built."""

import functools
import inspect
import json
from pathlib import Path

import gin
import pytest

import trainer
from support.runs import metrics, train
from trainer.config import unread_settings
from trainer.storage import checkpoints

QUICK = (
    "--n_envs=1",
    "--config=train_rl.algorithm = @A2C\ntrain_rl.accelerate = False\ntrain_rl.eval_every = 0",
)
STACKED = "train_rl.env_name = 'CartPole-v1'\ntrain_rl.wrappers = [@FrameStack]\n"
ATARI = "train_rl.env_name = 'ALE/Pong-v5'\ntrain_rl.wrappers = [@Atari]\n"


@pytest.mark.parametrize(
    ("backend", "bindings", "shape"),
    [
        ("SubprocVecEnv", STACKED + "N = 2\nFrameStack.n_frames = %N", "(2, 4)"),
        ("SubprocVecEnv", STACKED.replace("@", "@a/") + "a/FrameStack.n_frames = 3", "(3, 4)"),
        ("SubprocVecEnv", "train_rl.env_class = @BitFlip\nBitFlip.n_bits = 7", "(7,)"),
        ("NativeVecEnv", ATARI + "Atari.screen_size = 16", "(4, 16, 16)"),
    ],
)
def test_a_binding_applies_and_only_an_unused_one_is_reported(backend, bindings, shape, cli):
    pytest.importorskip("ale_py" if "ALE" in bindings else "gymnasium")
    config = f"--config={bindings}\nHideEntries.indices = [0]"
    status, out, err = cli("check", config, f"--vec_env_class={backend}", *QUICK)
    assert status == 0 and shape in out.partition("# observations:")[2].partition("# actions")[0]
    assert "no effect on this run: HideEntries.indices.\n" in err


def test_the_table_of_unread_settings_holds_the_defaults():
    for name, text in unread_settings._DEFAULTS.items():
        owner, parameter = name.split(".")
        default = inspect.signature(getattr(trainer, owner)).parameters[parameter].default
        assert repr(list(default) if default == () else default) == text


def as_the_first_release_wrote(folder, n_frames):
    config = Path(folder, "config.gin")
    text = config.read_text().replace("train_rl.unique_env_indices = True\n", "")
    config.write_text(text.replace("n_frames = 4", f"n_frames = {n_frames}"))
    for path in Path(folder).glob("checkpoints/*/checkpoint.json"):
        manifest = json.loads(path.read_text())
        settings = manifest["content"]["facts"]["settings"]
        del settings["train_rl.unique_env_indices"]
        settings["FrameStack.n_frames"] = str(n_frames)
        manifest["checksum"] = checkpoints._manifest_checksum(1, manifest["content"])
        path.write_text(json.dumps(manifest))


def test_a_run_whose_workers_used_the_default_goes_on_with_it(cli):
    run = ("--output_dir=run", "--config=train_rl.steps_per_epoch = 5")
    assert cli(*run, *QUICK, f"--config={STACKED}train_rl.n_epochs = 1")[0] == 0
    as_the_first_release_wrote("run", n_frames=2)
    gin.clear_config()
    assert len(trainer.evaluate("run", 1)["returns"]) == 1

    status, _, err = cli(*run, *QUICK, f"--config={STACKED}FrameStack.n_frames = 2")
    assert status == 2 and "FrameStack.n_frames = 2 (was 4)" in err and "only --output_dir" in err
    status, _, err = cli(*run, "--config=train_rl.n_epochs = 2")
    assert status == 0 and "They used 4" in err and len(metrics("run")) == 2
    assert "FrameStack.n_frames = 4" in Path("run/config.gin").read_text()


def test_a_run_that_passed_its_value_from_python_goes_on_with_that(tmp_path):
    settings = {"vec_env_class": "SubprocVecEnv", "accelerate": False, "eval_every": 0}
    settings["wrappers"] = [functools.partial(trainer.FrameStack, n_frames=2)]
    train(tmp_path, n_epochs=1, **settings)
    as_the_first_release_wrote(tmp_path, n_frames=2)
    train(tmp_path, n_epochs=2, **settings)
    assert len(metrics(tmp_path)) == 2
