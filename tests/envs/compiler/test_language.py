"""Compiled code gives Python's values, types and random draws."""

import pytest

from support import generated, snippets
from trainer.envs.compiler.translator import numbers


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("group", snippets.GROUPS)
def test_what_users_write_gives_pythons_results(group, tmp_path, unoptimized):
    assert snippets.first_difference(tmp_path, snippets.GROUPS[group], steps=15) is None


def test_squares_round_as_the_c_librarys_power_does(tmp_path, unoptimized):
    """One in about a thousand is not the product."""
    lines = ["np.array([e**2 for e in rng.normal(size=20000) * np.exp(3 * i)])"]
    assert snippets.first_difference(tmp_path, lines, steps=5) is None


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 6])
def test_a_generated_step_equals_pythons(seed, tmp_path):
    assert generated.outcome(tmp_path, seed) == "equal"


def test_generated_steps_show_a_wrong_rule(tmp_path, monkeypatch, unoptimized):
    monkeypatch.setattr(numbers, "_rounded", without_rounding)
    with pytest.raises(AssertionError, match="compiled, and .* in Python"):
        generated.outcome(tmp_path, 5)


def without_rounding(ctx, word, dtype):
    """The mistake of leaving a float32's result in double precision."""
    return numbers.Value(numbers.Number(dtype.type), (word,))
