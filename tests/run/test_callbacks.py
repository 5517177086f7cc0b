"""What a callback can reach, and when it is called."""

import pytest

import trainer
from support.runs import held, metrics, train


class Diary:
    def __init__(self):
        self.calls = []

    def on_start(self, run):
        self.calls.append(("start", run.epoch))

    def __call__(self, run):
        self.calls.append(("epoch", run.epoch))

    def on_end(self, run):
        self.calls.append(("end", run.epoch))


def test_it_is_told_of_the_start_and_the_end_in_each_process_that_trains(tmp_path):
    diary = Diary()
    with held(tmp_path, callbacks=[diary]) as run:
        assert diary.calls == []
        run.train_epoch()
        run.train_epoch()
    assert diary.calls == [("start", 0), ("epoch", 1), ("epoch", 2), ("end", 2)]
    diary.calls.clear()
    for _ in range(2):  # The second finds it finished.
        train(tmp_path, callbacks=[diary])
    assert diary.calls == [("start", 2), ("epoch", 3), ("end", 3)]


def test_on_end_comes_after_the_last_save_and_needs_no_other_method(tmp_path):
    agrees = []

    class Shipping:
        def on_end(self, run):
            saved = trainer.load_policy(run.output_dir)
            agrees.append(saved.value([1, 2, 3]) == run.policy.value([1, 2, 3]))

    with held(tmp_path, callbacks=[Shipping, Shipping()]) as run:
        run.train()
        assert agrees == [True, True]
    assert agrees == [True, True]


def test_on_end_comes_after_an_error_too(tmp_path):
    diary = Diary()
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, callbacks=[diary, lambda run: 1 / 0])
    assert diary.calls == [("start", 0), ("epoch", 1), ("end", 1)]


def test_it_reaches_the_algorithm_the_policy_and_the_settings(tmp_path):
    def freeze(run):
        run.log("mine/value", run.policy.value([1, 2, 3]))
        run.log("mine/envs", run.settings.n_envs)
        if run.epoch == 2:
            run.algorithm.learning_rate = 0.0

    train(tmp_path, callbacks=[freeze])
    first, second, third = (row["mine/value"] for row in metrics(tmp_path))
    assert first != second == third
    assert metrics(tmp_path)[0]["mine/envs"] == 2


def test_there_is_no_epoch_to_log_to_at_the_start(tmp_path):
    class Early:
        def on_start(self, run):
            run.log("mine/zero", 0)

    with pytest.raises(trainer.ConfigError, match="run.log .* in on_start or on_end"):
        train(tmp_path, callbacks=[Early])
