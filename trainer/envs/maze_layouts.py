"""Read a maze from text, or generate one."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from trainer.errors import ConfigError

Cell = tuple[int, int]
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
NINE_ROOMS = """
    ###################
    #.....#.....#.....#
    #.....#.....#.....#
    #..S..............#
    #.....#.....#.....#
    #.....#.....#.....#
    ###############.###
    #.....#.....#.....#
    #.....#.....#.....#
    #.................#
    #.....#.....#.....#
    #.....#.....#.....#
    ###.###############
    #.....#.....#.....#
    #.....#.....#.....#
    #..............G..#
    #.....#.....#.....#
    #.....#.....#.....#
    ###################
"""
_ROOMS, _PITCH = 3, 6  # rooms along a side, and cells from one wall to the next
_ROUTE_LENGTHS = range(48, 61)  # that of NINE_ROOMS, and up to a quarter more


class Layout:
    """A maze, read from rows of # (wall), . (floor), one S (start) and one G (goal).

    Beyond the edge is wall. `neighbours` gives, for each cell, where each of the `MOVES` leads.
    """

    def __init__(self, text: str | Sequence[str]) -> None:
        text = text if isinstance(text, str) else "\n".join(text)
        self.rows = [row for line in text.lstrip("\ufeff").splitlines() if (row := line.strip())]
        for number, row in enumerate(self.rows, 1):
            if unknown := [mark for mark in row if mark not in "#.SG"]:
                _refuse(f"has {unknown[0]!r} in row {number}. Write it with #, ., S and G")
            if len(row) != len(self.rows[0]):
                _refuse(f"has {len(row)} cells in row {number}, and {len(self.rows[0])} in row 1")
        floor = {
            (r, c): mark
            for r, row in enumerate(self.rows)
            for c, mark in enumerate(row)
            if mark != "#"
        }
        self.start = _only("S", floor)
        self.goal = _only("G", floor)
        self.shape = len(self.rows), len(self.rows[0])
        self.neighbours = {
            cell: [other if other in floor else cell for other in _around(cell)] for cell in floor
        }
        self.route_length = self._shortest_route()

    def _shortest_route(self) -> int:
        steps = {self.start: 0}
        queue = [self.start]
        for cell in queue:
            for other in self.neighbours[cell]:
                if other not in steps:
                    steps[other] = steps[cell] + 1
                    queue.append(other)
        if self.goal not in steps:
            _refuse("has no way from S to G")
        return steps[self.goal]


def generate(seed: int, dead_ends: bool = False) -> Layout:
    """Nine rooms, joined by doors at random places, with the goal in the room furthest away.

    The route leads through every room, as in NINE_ROOMS, or with `dead_ends` passes some by.
    """
    rng = np.random.RandomState(seed % 2**32)  # whose stream NumPy promises never to change
    while True:
        layout, rooms_on_route = _draw(rng)
        if layout.route_length in _ROUTE_LENGTHS and (rooms_on_route < _ROOMS**2) == dead_ends:
            return layout


def _draw(rng: np.random.RandomState) -> tuple[Layout, int]:
    """A random maze, and the number of rooms on its route."""
    grid = np.full((_ROOMS * _PITCH + 1,) * 2, ".")
    grid[::_PITCH] = grid[:, ::_PITCH] = "#"
    rooms = [(r, c) for r in range(_ROOMS) for c in range(_ROOMS)]
    first = rooms[rng.randint(len(rooms))]
    depths = {first: 0}
    trail = [first]
    while trail:  # a depth-first walk, which opens a door into each room that it comes to
        new = [room for room in _around(trail[-1]) if room in rooms and room not in depths]
        if not new:
            trail.pop()
            continue
        room = new[rng.randint(len(new))]
        along = rng.randint(1, _PITCH)  # the door's place in the wall
        axes = zip(trail[-1], room, strict=True)
        grid[tuple(max(a, b) * _PITCH + (along if a == b else 0) for a, b in axes)] = "."
        depths[room] = len(trail)
        trail.append(room)
    for mark, room in (("S", first), ("G", max(depths, key=depths.__getitem__))):
        grid[tuple(index * _PITCH + rng.randint(1, _PITCH) for index in room)] = mark
    return Layout(["".join(row) for row in grid]), max(depths.values()) + 1


def _around(cell: Cell) -> list[Cell]:
    return [(cell[0] + down, cell[1] + right) for down, right in MOVES]


def _only(mark: str, floor: dict[Cell, str]) -> Cell:
    cells = [cell for cell, found in floor.items() if found == mark]
    if len(cells) != 1:
        _refuse(f"needs one {mark}, and has {len(cells)}")
    return cells[0]


def _refuse(problem: str) -> NoReturn:
    raise ConfigError(f"The maze's layout {problem}.", "Maze.layout")
