"""Grids, boards and cards."""

import time
from collections import deque, namedtuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class GridWorld(gym.Env):
    def __init__(self, size=5):
        self.size = size
        self._agent = np.array([-1, -1], dtype=np.int32)
        self._target = np.array([-1, -1], dtype=np.int32)
        box = spaces.Box(0, size - 1, shape=(2,), dtype=int)
        self.observation_space = spaces.Dict({"agent": box, "target": box})
        self.action_space = spaces.Discrete(4)
        self._directions = {
            0: np.array([1, 0]),
            1: np.array([0, 1]),
            2: np.array([-1, 0]),
            3: np.array([0, -1]),
        }

    def _result(self):
        info = {"distance": np.linalg.norm(self._agent - self._target, ord=1)}
        return {"agent": self._agent, "target": self._target}, info

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._agent = self.np_random.integers(0, self.size, size=2, dtype=int)
        self._target = self._agent
        while np.array_equal(self._target, self._agent):
            self._target = self.np_random.integers(0, self.size, size=2, dtype=int)
        return self._result()

    def step(self, action):
        self._agent = np.clip(self._agent + self._directions[action], 0, self.size - 1)
        terminated = np.array_equal(self._agent, self._target)
        obs, info = self._result()
        return obs, 1 if terminated else 0, terminated, False, info


Point = namedtuple("Point", "x y")


class Snake(gym.Env):
    def __init__(self, size=7):
        self.size = size
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)

    def _place_food(self):
        free = [
            Point(x, y)
            for x in range(self.size)
            for y in range(self.size)
            if Point(x, y) not in self.body
        ]
        self.food = free[self.np_random.integers(len(free))]

    def _draw(self):
        image = np.zeros((self.size, self.size, 3), dtype=np.uint8)
        for part in self.body:
            image[part.y, part.x] = (0, 255, 0)
        image[self.body[0].y, self.body[0].x, 2] = 255
        image[self.food.y, self.food.x] = [255, 0, 0]
        return image

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        middle = self.size // 2
        self.body = deque([Point(middle, middle), Point(middle - 1, middle)])
        self.direction = (1, 0)
        self.hunger = 0
        self._place_food()
        return self._draw(), {}

    def step(self, action):
        dx, dy = self.direction
        if action == 1:
            dx, dy = -dy, dx
        elif action == 2:
            dx, dy = dy, -dx
        self.direction = (dx, dy)
        head = Point(self.body[0].x + dx, self.body[0].y + dy)
        inside = 0 <= head.x < self.size and 0 <= head.y < self.size
        if not inside or head in self.body:
            return self._draw(), -1, True, False, {"length": len(self.body)}
        self.body.appendleft(head)
        reward = 0
        if head == self.food:
            reward, self.hunger = 1, 0
            self._place_food()
        else:
            self.body.pop()
            self.hunger += 1
        return self._draw(), reward, False, self.hunger > 50, {"length": len(self.body)}


class TicTacToe(gym.Env):
    def __init__(self):
        self.action_space = spaces.Discrete(9)
        self.observation_space = spaces.Box(-1, 1, (9,), np.int8)
        self.board = np.zeros((3, 3), dtype=np.int8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.board.fill(0)
        return self.board.flatten(), {}

    def action_masks(self):
        return self.board.ravel() == 0

    def wins(self, player):
        mine = self.board == player
        return bool(
            mine.all(axis=0).any()
            or mine.all(axis=1).any()
            or np.all(np.diag(mine))
            or np.all(np.diag(np.fliplr(mine)))
        )

    def step(self, action):
        row, col = divmod(int(action), 3)
        self.board[row, col] = 1
        if self.wins(1):
            return self.board.flatten(), 1.0, True, False, {"winner": 1}
        empty = np.argwhere(self.board == 0)
        if len(empty) == 0:
            return self.board.flatten(), 0.0, True, False, {"winner": 0}
        self.board[tuple(empty[self.np_random.integers(len(empty))])] = -1
        if self.wins(-1):
            return self.board.flatten(), -1.0, True, False, {"winner": -1}
        return self.board.flatten(), 0.0, False, False, {}


class Game2048(gym.Env):
    def __init__(self):
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Box(0, 16, (4, 4), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros((4, 4), dtype=int)
        self.stuck = 0
        self._spawn()
        self._spawn()
        return self._obs(), {}

    def _obs(self):
        return np.log2(np.where(self.board > 0, self.board, 1)).astype(np.float32)

    def _spawn(self):
        rows, cols = np.where(self.board == 0)
        i = self.np_random.choice(len(rows))
        self.board[rows[i], cols[i]] = 2 if self.np_random.random() < 0.9 else 4

    @staticmethod
    def _merge(row):
        tiles = [t for t in row if t != 0]
        merged, score, i = [], 0, 0
        while i < len(tiles):
            if i + 1 < len(tiles) and tiles[i] == tiles[i + 1]:
                merged.append(2 * tiles[i])
                score += 2 * tiles[i]
                i += 2
            else:
                merged.append(tiles[i])
                i += 1
        return merged + [0] * (4 - len(merged)), score

    def step(self, action):
        turned = np.rot90(self.board, action).copy()
        reward = 0
        for r in range(4):
            turned[r], score = self._merge(turned[r])
            reward += score
        after = np.rot90(turned, -action)
        if (after != self.board).any():
            self.board = after
            self._spawn()
            self.stuck = 0
        else:
            self.stuck += 1
        return self._obs(), reward, self.stuck >= 5, False, {"max_tile": self.board.max()}


LEVEL = [
    "#########",
    "#S..c..D#",
    "#.##.##.#",
    "#c..k..c#",
    "#########",
]


class Dungeon(gym.Env):
    MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}  # noqa: RUF012

    def __init__(self):
        self.names = list(self.MOVES)
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.MultiDiscrete([5, 9, 2, 4])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.grid = [list(line) for line in LEVEL]
        self.pos = [1, 1]
        self.bag = {"coins": 0, "key": False}
        self.visited = {tuple(self.pos)}
        self.moves = 0
        return self._obs(), {}

    def _obs(self):
        return np.array(self.pos + [self.bag["key"], self.bag["coins"]])

    def step(self, action):
        dr, dc = self.MOVES[self.names[action]]
        r, c = self.pos[0] + dr, self.pos[1] + dc
        reward, done = -1, False
        match self.grid[r][c]:
            case "#":
                r, c = self.pos
            case "c":
                self.bag["coins"] += 1
                self.grid[r][c] = "."
                reward += 5
            case "k":
                self.bag["key"] = True
                self.grid[r][c] = "."
            case "D" if self.bag["key"]:
                reward, done = 50, True
        self.pos[0], self.pos[1] = r, c
        if (r, c) not in self.visited:
            self.visited.add((r, c))
            reward += 1
        self.moves += 1
        return self._obs(), reward, done, self.moves >= 120, {"explored": len(self.visited)}


class HigherOrLower(gym.Env):
    def __init__(self):
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Discrete(13)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.deck = list(range(13)) * 4
        self.np_random.shuffle(self.deck)
        self.card = self.deck.pop()
        self.lives = 3
        self.started = time.time()
        return self.card, {}

    def step(self, action):
        previous, self.card = self.card, self.deck.pop()
        right = self.card == previous or (self.card > previous) == bool(action)
        self.lives -= not right
        done = self.lives == 0 or not self.deck
        return self.card, int(right), done, False, {"seconds": time.time() - self.started}


class Minesweeper(gym.Env):
    def __init__(self, size=5, mines=4):
        self.size, self.n_mines = size, mines
        self.action_space = spaces.Discrete(size * size)
        self.observation_space = spaces.Box(-1, 8, (size, size), np.int32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.mines = np.zeros((self.size, self.size), dtype=bool)
        places = self.np_random.choice(self.size**2, self.n_mines, replace=False)
        self.mines[places // self.size, places % self.size] = True
        self.view = np.full((self.size, self.size), -1, dtype=np.int32)
        return self.view.copy(), {}

    def action_masks(self):
        return (self.view == -1).flatten()

    def reveal(self, r, c):
        if not (0 <= r < self.size and 0 <= c < self.size) or self.view[r, c] != -1:
            return
        self.view[r, c] = self.mines[max(r - 1, 0) : r + 2, max(c - 1, 0) : c + 2].sum()
        if self.view[r, c] == 0:
            for dr in (-1, 0, 1):
                for dc in (-1, 0, 1):
                    self.reveal(r + dr, c + dc)

    def step(self, action):
        r, c = action // self.size, action % self.size
        if self.mines[r, c]:
            return self.view.copy(), -1, True, False, {}
        self.reveal(r, c)
        won = np.count_nonzero(self.view == -1) == self.n_mines
        return self.view.copy(), 5 if won else 1, won, False, {"is_success": won}
