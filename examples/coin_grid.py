"""A grid game with action masks: collect the coins before the ghost catches you."""

from enum import IntEnum

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LEVEL = [
    "#########",
    "#P..#..c#",
    "#.#...#.#",
    "#c..#...#",
    "#.#...#.#",
    "#..c#..G#",
    "#########",
]


class Move(IntEnum):
    UP = 0
    DOWN = 1
    LEFT = 2
    RIGHT = 3


STEPS = {Move.UP: (-1, 0), Move.DOWN: (1, 0), Move.LEFT: (0, -1), Move.RIGHT: (0, 1)}


def cells_with(mark):
    return [(r, c) for r, row in enumerate(LEVEL) for c, found in enumerate(row) if found == mark]


def moved(cell, move):
    rows, columns = STEPS[move]
    return cell[0] + rows, cell[1] + columns


class CoinGrid(gym.Env):
    """Moves into walls are masked. The ghost walks at random."""

    def __init__(self, max_steps=100):
        self.max_steps = max_steps
        self.walls = np.array([[mark == "#" for mark in row] for row in LEVEL])
        self.coin_cells = cells_with("c")
        self.starts = cells_with("P")[0], cells_with("G")[0]
        self.action_space = spaces.Discrete(len(Move))
        sizes = [*self.walls.shape, *self.walls.shape] + [2] * len(self.coin_cells)
        self.observation_space = spaces.MultiDiscrete(sizes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.player, self.ghost = self.starts
        self.coins = np.ones(len(self.coin_cells), np.int64)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.player = moved(self.player, Move(action))
        reward = 0
        for number, cell in enumerate(self.coin_cells):
            if cell == self.player and self.coins[number]:
                self.coins[number] = 0
                reward += 1
        if self.ghost != self.player:
            choices = np.flatnonzero(self.open_moves(self.ghost))
            self.ghost = moved(self.ghost, Move(self.np_random.choice(choices)))
        is_caught, has_won = self.ghost == self.player, not self.coins.any()
        self.steps += 1
        truncated = self.steps == self.max_steps
        info = {"is_success": has_won}
        return self.observe(), reward - is_caught, is_caught or has_won, truncated, info

    def open_moves(self, cell):
        return [not self.walls[moved(cell, move)] for move in Move]

    def action_masks(self):
        return self.open_moves(self.player)

    def observe(self):
        return np.array([*self.player, *self.ghost, *self.coins])
