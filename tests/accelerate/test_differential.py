"""Generated algorithms that keep state in Python do what they do in eager torch."""

import random
import re

import pytest

from benchmarks.differential import parts, programs
from benchmarks.differential.comparing import compare
from support.systems import IS_OLD_TORCH
from trainer.accelerate.python_state.identities import Identities
from trainer.accelerate.python_state.script import Script

_ADAMW = parts.Piece(build="self.optimizer = optim.AdamW(self.trained, 0.02, eps=1e-3)")
# Each holder meets one use and one change, and each of those several holders.
_NUMBERS = [
    (holder, list(parts.USES)[n % len(parts.USES)], list(parts.CHANGES)[n % len(parts.CHANGES)])
    for n, holder in enumerate(parts.HOLDERS)
]


def outcome_of(*pieces):
    program = programs.assemble(list(pieces), random.Random(0))
    return program, compare(program)


def assert_sound_and_compiled_if_it_should_be(program, outcome):
    assert outcome.difference is None
    needs_a_true_number = IS_OLD_TORCH and re.search(r"torch\.full|alpha=(?!0)", program.source)
    if program.compiles and not needs_a_true_number:
        assert outcome.fallback is None and outcome.replays > 0


@pytest.mark.parametrize(("holder", "use", "change"), _NUMBERS)
def test_a_number_kept_anywhere(holder, use, change):
    number = programs.number(holder, use, change)
    assert_sound_and_compiled_if_it_should_be(*outcome_of(programs.descent_by_hand(), number))


@pytest.mark.parametrize("name", parts.OTHERS)
def test_other_state(name):
    program, outcome = outcome_of(programs.descent_by_hand(), parts.OTHERS[name])
    assert_sound_and_compiled_if_it_should_be(program, outcome)
    assert program.compiles or outcome.fallback.startswith("at generated.py:")


@pytest.mark.parametrize("name", parts.STEPS)
def test_gradients_wherever_the_step_is(name):
    assert_sound_and_compiled_if_it_should_be(*outcome_of(_ADAMW, parts.STEPS[name]))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program(seed):
    program = programs.generate(seed)
    assert_sound_and_compiled_if_it_should_be(program, compare(program, seed))


def test_the_comparison_notices_a_missing_guard(monkeypatch):
    monkeypatch.setattr(Identities, "require_item", lambda *_: None)
    _, outcome = outcome_of(programs.flat_optimizer(), parts.OTHERS["flag"])
    assert outcome.difference


def test_the_comparison_notices_a_missing_effect(monkeypatch):
    monkeypatch.setattr(Script, "act", lambda *_: None)
    _, outcome = outcome_of(programs.flat_optimizer(), parts.OTHERS["target"])
    assert outcome.difference
