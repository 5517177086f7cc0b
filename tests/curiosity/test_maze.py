"""The maze, its noisy TV, and layouts read or generated."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import trainer
from trainer.envs.maze_layouts import NINE_ROOMS, Layout, generate

UP, DOWN, LEFT, RIGHT, TV = range(5)
ROUTE = [RIGHT] * 12 + [DOWN] * 6 + [LEFT] * 12 + [DOWN] * 6 + [RIGHT] * 12
IDS = ["trainer/Maze-v0", "trainer/NoisyTVMaze-v0"]


@pytest.mark.parametrize("name", IDS)
def test_it_keeps_gymnasiums_contract(name):
    check_env(gym.make(name, render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("name", IDS)
def test_only_the_goal_pays(name):
    env = gym.make(name)
    assert env.reset(seed=0)[0][:38].nonzero()[0].tolist() == [3, 19 + 3]
    *before, (obs, *last) = [env.step(action) for action in ROUTE]
    assert all(step[1:] == (0, False, False, {"is_success": False}) for step in before)
    assert last == [10, True, False, {"is_success": True}]
    assert obs[:38].nonzero()[0].tolist() == [15, 19 + 15]
    assert env.unwrapped.layout.route_length == len(ROUTE)


def test_a_wall_stops_the_agent_and_time_runs_out():
    env = gym.make(IDS[0])
    env.reset(seed=0)
    steps = [env.step(UP) for _ in range(150)]
    assert steps[-1][0].nonzero()[0].tolist() == [1, 19 + 3] and steps[-1][0].shape == (38,)
    assert [step[3] for step in steps] == [False] * 149 + [True]
    with pytest.raises(ValueError, match="not in Discrete"):
        env.unwrapped.step(TV)


def test_the_tv_changes_at_a_reset_and_by_its_action_alone():
    env = gym.make(IDS[1])
    start, moved, watched = env.reset(seed=0)[0], env.step(RIGHT)[0], env.step(TV)[0]
    assert start.shape == (54,) and (start[38:] == moved[38:]).all()
    assert (watched[:38] == moved[:38]).all() and (watched[38:] != moved[38:]).any()
    assert (env.reset()[0][38:] != watched[38:]).any()
    assert (env.reset(seed=0)[0] == start).all()


def test_it_draws_the_agent_where_it_is():
    text, pixels = (trainer.Maze(["S.#", "..G"], render_mode=m) for m in ("ansi", "rgb_array"))
    before = pixels.render()
    for env in (text, pixels):
        env.reset()
        env.step(DOWN)
    assert text.render() == "S.#\nA.G\n"
    assert before.shape == (32, 48, 3) and (pixels.render()[24, 8] == before[8, 8]).all()
    assert (pixels.render()[8, 8] != before[8, 8]).any()


def test_a_layout_reads_the_same_however_it_was_saved():
    rows = NINE_ROOMS.split()
    for text in (rows, "\r\n".join(rows) + "\r\n\r\n", "\ufeff" + " \n\t".join(rows)):
        assert Layout(text).rows == rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": ["S..", "G."]}, "2 cells in row 2, and 3 in row 1"),
        ({"layout": ["S.x", "..G"]}, "'x' in row 1"),
        ({"layout": "S.."}, "needs one G, and has 0"),
        ({"layout": "SSG"}, "needs one S, and has 2"),
        ({"layout": []}, "needs one S, and has 0"),
        ({"layout": "S#G"}, "no way from S to G"),
        ({"dead_ends": True}, "needs a layout_seed"),
        ({"layout": 3}, "must be text"),
        ({"layout": "SG", "layout_seed": 1}, "not both"),
    ],
)
def test_a_bad_layout_is_explained(arguments, message):
    with pytest.raises(trainer.ConfigError, match=message):
        trainer.Maze(**arguments)


def doors(layout, row, column):
    room = np.array([list(line) for line in layout.rows])[row : row + 7, column : column + 7]
    return (room != "#").sum() - 25


@pytest.mark.parametrize("dead_ends", [False, True])
def test_generated_mazes_differ_and_are_no_shorter(dead_ends):
    layouts = [generate(seed, dead_ends) for seed in range(10)]
    assert len({tuple(layout.rows) for layout in layouts}) == 10
    for layout in layouts:
        assert layout.shape == (19, 19) and 48 <= layout.route_length <= 60
        counts = {(r, c): doors(layout, 6 * r, 6 * c) for r, c in np.ndindex(3, 3)}
        ends = {(row // 6, column // 6) for row, column in (layout.start, layout.goal)}
        assert sum(counts.values()) == 2 * 8
        assert any(n == 1 for room, n in counts.items() if room not in ends) == dead_ends


def test_a_seed_always_gives_the_same_maze():
    layout = trainer.Maze(layout_seed=1, dead_ends=True).layout
    assert (layout.start, layout.goal, layout.route_length) == ((11, 15), (17, 4), 57)
