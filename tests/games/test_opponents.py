"""The fixed opponents in examples/, against which the board games are scored."""

import random
import runpy

import numpy as np
import pettingzoo
import pytest

from support.runs import ROOT

OPPONENTS = runpy.run_path(str(ROOT / "examples" / "board_opponents.py"))


def after(game, moves):
    env = pettingzoo.make("aec", f"classic/{game}")
    env.reset()
    for move in moves:
        env.step(move)
    return env


def test_the_perfect_player_never_loses_to_a_random_one():
    random.seed(0)
    outcomes = []
    for number in range(100):
        env = after("tictactoe", [])
        perfect = env.agents[number % 2]
        while not any(env.terminations.values()):
            observation = env.last()[0]
            if env.agent_selection == perfect:
                env.step(OPPONENTS["perfect_tictactoe"](observation))
            else:
                env.step(random.choice(np.flatnonzero(observation["action_mask"])))
        outcomes.append(env.rewards[perfect])
    assert min(outcomes) == 0 and sum(outcomes) > 70


@pytest.mark.parametrize(
    ("name", "moves", "expected"),
    [
        ("two_moves_ahead", [0, 6, 0, 6, 0, 6], {0}),  # a win comes before a block
        ("two_moves_ahead", [0, 6, 1, 6, 2], {3}),
        ("two_moves_ahead", [0, 1, 1, 2, 2, 3, 2, 3, 6, 3], {3}),  # on a diagonal
        ("two_moves_ahead", [2, 2, 3], set(range(7))),
        ("four_moves_ahead", [2, 2, 3], {1, 4}),  # It sees three with both ends open coming.
        ("two_moves_ahead", [0] * 6, set(range(1, 7))),
    ],
)
def test_minimax_chooses_among_its_best_moves(name, moves, expected):
    random.seed(0)
    observation = after("connect_four", moves).last()[0]
    assert {OPPONENTS[name](observation) for _ in range(40)} == expected
