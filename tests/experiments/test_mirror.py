"""The copy of a run's folder that is kept while the run trains on another machine."""

import shutil

import pytest

from support.runs import contents, metrics, small, train
from trainer.experiments.cluster import mirror
from trainer.storage.checkpoints import Checkpoints


def files(folder):
    return {path.relative_to(folder): data for path, data in contents(folder).items()}


def copy(sender, target):
    changes = [change for batch in sender.batches() for change in batch]
    mirror.receive(target, changes)
    return changes


def test_the_copy_is_whole_after_every_change_and_resumes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(mirror, "_CHUNK_BYTES", 5000)
    source, target = tmp_path / "node", tmp_path / "here"
    sender, kinds = mirror.Sender(source), []

    def follow(run):
        for change in (change for batch in sender.batches() for change in batch):
            mirror.receive(target, [change])
            kinds.append(change.kind)
            if newest := Checkpoints(target).newest_whole(("policy", "training"), segments=True):
                sizes = newest.facts["log_sizes"]
                assert all((target / name).stat().st_size >= size for name, size in sizes.items())
            else:
                assert "remove" not in kinds
        if run and run.epoch == 5:
            shutil.copytree(target, tmp_path / "lost")

    settings = {"algorithm": small("DQN"), "n_epochs": 6, "checkpoint_every": 1, "eval_every": 0}
    train(source, callbacks=[follow], **settings)
    follow(None)
    assert files(target) == files(source) and "damaged" not in caplog.text
    assert set(kinds) == {"stage", "commit", "append", "remove"} and not copy(sender, target)
    train(tmp_path / "lost", **settings)
    assert metrics(tmp_path / "lost") == metrics(source)


def test_a_log_that_is_cut_back_and_written_again_is_sent_anew(tmp_path):
    source, target = tmp_path / "node", tmp_path / "here"
    source.mkdir()
    (source / "metrics.jsonl").write_text("one\ntwo\n")
    (source / "empty").touch()
    copy(mirror.Sender(source), target)
    sender = mirror.Sender(source, is_copied=True)
    for text, sent in [("one\ntwo\n3\n", b"3\n"), ("one\nTWO\n3\n4\n", None), ("one\n", None)]:
        (source / "metrics.jsonl").write_text(text)
        assert copy(sender, target)[0].data == (sent or text.encode())
        assert files(target) == files(source)


def test_a_checkpoint_that_is_pruned_on_the_way_never_arrives(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_CHUNK_BYTES", 1)
    checkpoint, target = tmp_path / "node/checkpoints/epoch-000001", tmp_path / "here"
    checkpoint.mkdir(parents=True)
    for name in "ab":
        (checkpoint / name).write_text(name)
    for batch in mirror.Sender(tmp_path / "node").batches():
        mirror.receive(target, batch)
        shutil.rmtree(checkpoint)
    assert (target / ".incoming").exists() and not (target / "checkpoints").exists()


@pytest.mark.parametrize("name", ["../outside", "", "."])
def test_nothing_is_written_or_removed_outside_the_folder(name, tmp_path):
    with pytest.raises(ValueError, match="not inside"):
        mirror.receive(tmp_path / "run", [mirror.Change("remove", name)])
