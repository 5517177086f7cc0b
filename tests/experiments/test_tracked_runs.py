"""Trackers in sweeps and studies."""

import pytest

from trainer.trackers.tracker import own_file

TRACKED = ["train_rl.callbacks = [@WandB()]", "WandB.mode = 'offline'", "WandB.timeout = 0.01"]
STUDY = ["tune.space = {'Guess.score': [1]}", "tune.finalists = 1", "tune.final_seeds = 1"]


@pytest.mark.parametrize(("name", "bindings"), [("sweep", TRACKED), ("tune", TRACKED + STUDY)])
def test_each_run_keeps_the_name_of_its_experiment(name, bindings, command, config, tmp_path):
    pytest.importorskip("wandb")
    assert command(name, config, *(f"--config={binding}" for binding in bindings))[0] == 0
    runs = [path.parent for path in (tmp_path / "out").rglob("metrics.jsonl")]
    assert {own_file(run, "wandb", "group").read_text() for run in runs} == {"out"}


def test_a_sweep_tells_of_a_tracker_that_is_behind_and_tries_it_again(command, config, caplog):
    pytest.importorskip("wandb")
    flags = [config, *(f"--config={binding}" for binding in TRACKED)]
    for _ in range(2):
        caplog.clear()
        status, out, err = command("sweep", *flags)
        assert status == 0 and "wandb lacks part of this run" in caplog.text + err
    assert "1 finished earlier" in out
