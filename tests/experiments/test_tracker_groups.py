"""The runs of a sweep or a study are one group in a tracker."""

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
