"""Classes and functions that a setting names as text."""

import collections

import pytest

from trainer import ConfigError
from trainer.config.imports import load


def test_a_name_may_lead_into_a_class():
    assert load("collections:Counter.update", "a.b") is collections.Counter.update


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("colections:Counter", "no module 'colections'.* Did you mean 'collections'"),
        ("collections:Countr", "collections has no 'Countr'. Did you mean 'Counter'"),
        ("collections:Counter.updat", "has no 'updat'. Did you mean 'update'"),
        ("collections:Counter()", "a.b: write 'module:Name'"),
        ("trainer:PP0", "trainer has no 'PP0'. Did you mean 'PPO'"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(ConfigError, match=message):
        load(name, "a.b")


def test_an_error_inside_a_module_is_not_taken_for_a_wrong_name(tmp_path, monkeypatch):
    (tmp_path / "half_written.py").write_text("None.shape")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AttributeError, match="shape"):
        load("half_written:Thing", "a.b")
