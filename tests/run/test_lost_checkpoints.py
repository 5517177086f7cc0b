"""A run that goes back, having lost checkpoints, keeps what it had logged."""

import os
import shutil

from support.runs import contents, metrics, small, train

QUICK = {"accelerate": False, "eval_every": 0, "checkpoint_every": 1}


def logs(folder):
    events = b"".join(path.read_bytes() for path in sorted(folder.glob("events*")))
    return (folder / "metrics.jsonl").read_bytes(), events, (folder / "config.gin").read_bytes()


def kept(folder, number):
    names = ("metrics.jsonl", "events", "config.gin")
    return tuple((folder / f"earlier-{number}.{name}").read_bytes() for name in names)


def test_a_folder_without_checkpoints_starts_again_and_keeps_every_log(tmp_path, caplog):
    before = []
    for epochs in (3, 2, 1):
        shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)
        train(tmp_path, algorithm=small("PPO", ent_coef=epochs / 10), n_epochs=epochs, **QUICK)
        before.append(logs(tmp_path))
    assert [kept(tmp_path, 1), kept(tmp_path, 2)] == before[:2]
    assert len(metrics(tmp_path)) == 1 and "kept there, as earlier-2.*" in caplog.text


def test_epochs_after_the_only_checkpoint_left_are_kept(tmp_path):
    train(tmp_path, n_epochs=2, **QUICK)
    train(tmp_path, n_epochs=4, keep_checkpoints=9, **QUICK)
    assert not any(tmp_path.glob("earlier*"))
    lines = (tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    for epoch in (2, 3, 4):
        shutil.rmtree(tmp_path / f"checkpoints/epoch-00000{epoch}")
    train(tmp_path, n_epochs=2, **QUICK)
    assert kept(tmp_path, 1)[0] == b"".join(lines[1:]) and len(metrics(tmp_path)) == 2


def test_a_copy_of_hard_links_leaves_the_original_as_it_is(tmp_path):
    train(tmp_path / "run", **QUICK)
    before = contents(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=os.link)
    shutil.rmtree(tmp_path / "copy/checkpoints/epoch-000003")
    train(tmp_path / "copy", n_epochs=4, **QUICK)
    assert contents(tmp_path / "run") == before and len(metrics(tmp_path / "copy")) == 4
