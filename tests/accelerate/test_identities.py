"""The machine code that guards dicts agrees with a plain comparison, whatever happens to them."""

import random

import pytest

from trainer.accelerate.python_state.identities import Identities


class Holder:
    pass


def assign(holder, value):
    holder.a = value  # Python specialises this line once it has run often.


@pytest.mark.parametrize("seed", range(5))
def test_guards_follow_random_changes(seed):
    rng, values = random.Random(seed), [object(), object()]
    holders, identities = [Holder(), Holder()], Identities()
    for holder in holders:
        holder.a = holder.b = values[0]
        identities.require_size(vars(holder), 2, "size")
        identities.require_order(vars(holder), "order")
        for key in "ab":
            identities.require_item(vars(holder), key, values[0], key)
    expected, hold = list(vars(holders[0]).items()), identities.compile()

    answers = []
    for _ in range(2000):
        holder, draw = rng.choice(holders), rng.random()
        if draw < 0.5:
            assign(holder, rng.choice(values))
        elif draw < 0.7:
            key = rng.choice("ab")
            vars(holder)[key] = vars(holder).pop(key)
        answers.append(hold())
        assert answers[-1] == all(list(vars(x).items()) == expected for x in holders)
    assert 0 < sum(answers) < len(answers)
