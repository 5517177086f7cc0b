"""`train_rl.info_keys`, from an environment's `info` to a loss and to the logs."""

import functools
import shutil

import pytest

import trainer
from support.envs import Costly
from support.runs import ROOT, metrics, small, train

COSTLY = {"env_class": Costly, "info_keys": ["cost"], "steps_per_epoch": 96, "eval_every": 1}


def with_cost_logged(name):
    class Watching(getattr(trainer, name)):
        def update(self, batch, *args, **kwargs):
            cost = batch.info["cost"]
            logged = {"mine/least": cost.min(), "mine/most": cost.max()}
            return super().update(batch, *args, **kwargs) | logged

    return functools.partial(Watching, **small(name, batch_size=32).keywords)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"vec_env_class": "SubprocVecEnv"}),
        ("PPO", {"async_mode": True}),
        ("SAC", {}),
    ],
)
def test_each_steps_number_reaches_the_loss_and_each_episodes_sum_the_logs(
    name, settings, tmp_path, caplog
):
    """An episode's three steps cost 0.5, 1 and 1.5."""
    for n_epochs in (1, 2):  # The second resumes.
        train(tmp_path, algorithm=with_cost_logged(name), n_epochs=n_epochs, **COSTLY, **settings)
    for row in metrics(tmp_path):
        assert (row["mine/least"], row["mine/most"]) == (0.5, 1.5)
        assert row["train/info_total/cost"] == row["eval/info_total/cost"] == 3
    assert "eager" not in caplog.text


def test_evaluate_gives_the_sums(tmp_path):
    train(tmp_path, **COSTLY, n_epochs=1)
    assert trainer.evaluate(tmp_path, episodes=2)["info_total"] == {"cost": 3}


def test_a_missing_key_is_named_with_its_line(cli):
    status, _, err = cli(
        "check",
        "--config=train_rl.env_class = 'support.envs:Costly'",
        "--config=train_rl.info_keys = ['costs']",
        "--vec_env_class=DummyVecEnv",
    )
    assert status == 2 and "--config" in err and "'costs'" in err


def test_a_run_that_stored_none_cannot_go_on_with_some(cli, tmp_path):
    """That run is from before there was such a setting."""
    shutil.copytree(ROOT / "tests/stored_runs/format_1/sac", tmp_path / "run")
    status, _, err = cli("--output_dir=run", "--config=train_rl.info_keys = ['cost']")
    assert status == 2 and "train_rl.info_keys = ['cost'] (was [])" in err
