"""A maze of rooms whose one reward is too far away to be found by chance."""

from collections.abc import Sequence
from typing import Any, Literal

import gin
import gymnasium as gym
import numpy as np

from trainer.config.setting_types import CountOrZero, checked
from trainer.envs.maze_layouts import MOVES, NINE_ROOMS, Layout, generate
from trainer.errors import ConfigError

GOAL_REWARD = 10.0
TV_BITS, WATCH_TV = 16, len(MOVES)
_CELL_PIXELS = 16
_COLORS = {
    "#": (52, 58, 70),
    ".": (240, 240, 235),
    "S": (200, 215, 240),
    "G": (40, 170, 90),
    "A": (220, 70, 50),
}


@gin.configurable(module="trainer")
class Maze(gym.Env):
    """A maze of rooms with one reward, at the goal: a test of exploration.

    The observation is the row and the column, each one-hot. The actions are up, down, left and
    right. The class has no time limit; the id 'trainer/Maze-v0' has one of 150 steps.

    Args:
        layout: The maze as text or rows: '#' wall, '.' floor, one 'S' and one 'G'. None is the
            standard nine rooms.
        layout_seed: A seed from which to generate nine rooms with other doors, start and goal.
        dead_ends: With `layout_seed`, whether at least one room lies off the route.
        noisy_tv: Whether to add random bits to the observation, and an action that draws them.
        render_mode: 'rgb_array' for an image, or 'ansi' for text.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 15}  # noqa: RUF012

    @checked
    def __init__(
        self,
        layout: str | Sequence[str] | None = None,
        layout_seed: CountOrZero | None = None,
        dead_ends: bool = False,
        noisy_tv: bool = False,
        render_mode: Literal["rgb_array", "ansi"] | None = None,
    ) -> None:
        if dead_ends and layout_seed is None:
            raise ConfigError("Maze.dead_ends needs a layout_seed.", "Maze.dead_ends")
        if layout_seed is None:
            self.layout = Layout(NINE_ROOMS if layout is None else layout)
        elif layout is None:
            self.layout = generate(layout_seed, dead_ends)
        else:
            raise ConfigError("Give Maze a layout or a layout_seed, not both.", "Maze.layout_seed")
        self.render_mode = render_mode
        self.cell = self.layout.start
        self._noisy_tv = noisy_tv
        self._height, width = self.layout.shape
        size = self._height + width
        self._n_actions = len(MOVES)
        if noisy_tv:
            size += TV_BITS
            self._n_actions += 1
        self._without_cell = np.zeros(size, np.int8)  # an observation with no cell marked
        self.observation_space = gym.spaces.MultiBinary(len(self._without_cell))
        self.action_space = gym.spaces.Discrete(self._n_actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.cell = self.layout.start
        if self._noisy_tv:
            self._change_channel()
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        action = int(action)
        if not 0 <= action < self._n_actions:
            raise ValueError(f"The action {action} is not in {self.action_space}.")
        if action == WATCH_TV:
            self._change_channel()
        else:
            self.cell = self.layout.neighbours[self.cell][action]
        arrived = self.cell == self.layout.goal
        reward = GOAL_REWARD if arrived else 0.0
        return self._observe(), reward, arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        grid = [list(row) for row in self.layout.rows]
        grid[self.cell[0]][self.cell[1]] = "A"
        bits = self._without_cell[-TV_BITS:]
        if self.render_mode == "ansi":
            if self._noisy_tv:
                grid.append([str(bit) for bit in bits])
            return "".join("".join(row) + "\n" for row in grid)
        cells = np.array([[_COLORS[mark] for mark in row] for row in grid], np.uint8)
        frame = cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
        if self._noisy_tv:  # a strip along the bottom
            strip = 255 * bits.astype(np.uint8).repeat(cells.shape[1])[:, None]
            frame = np.vstack([frame, np.broadcast_to(strip, frame[:_CELL_PIXELS].shape)])
        return frame

    def _change_channel(self) -> None:
        self._without_cell[-TV_BITS:] = self.np_random.random(TV_BITS) < 0.5

    def _observe(self) -> np.ndarray:
        obs = self._without_cell.copy()
        obs[self.cell[0]] = obs[self._height + self.cell[1]] = 1
        return obs
