"""Fixed opponents for PettingZoo's tic-tac-toe and Connect Four.

    train_rl.eval_fixed_agents = {'*': 'examples.board_opponents:two_moves_ahead'}

Each chooses at random among the moves that it finds equally good.
"""

import functools
import random
from typing import Any

import numpy as np

ROWS, COLUMNS = 6, 7
# A board is two numbers, one for each player's stones, with a bit for each cell.
THREES = (0o7, 0o70, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124)
HEIGHT = ROWS + 1  # A spare bit on each column keeps lines from running into the next.


def perfect_tictactoe(observation: dict[str, Any]) -> int:
    """A player who searches to the end of the game, and so never loses."""
    own, other = (_bits(observation["observation"][:, :, plane]) for plane in (0, 1))
    moves = np.flatnonzero(observation["action_mask"]).tolist()
    return _best({move: -_tictactoe_value(other, own | 1 << move) for move in moves})


def two_moves_ahead(observation: dict[str, Any]) -> int:
    """Minimax of depth 2 in Connect Four. It takes a win, and gives none away in one move."""
    return connect_four_minimax(observation, depth=2)


def four_moves_ahead(observation: dict[str, Any]) -> int:
    """Minimax of depth 4 in Connect Four."""
    return connect_four_minimax(observation, depth=4)


def connect_four_minimax(observation: dict[str, Any], depth: int) -> int:
    """The best column by wins and losses within `depth` moves, of both players together."""
    from_below = np.pad(observation["observation"][::-1], [(0, 1), (0, 0), (0, 0)])
    own, other = (_bits(from_below[:, :, plane].T) for plane in (0, 1))
    drops = _drops(own | other).items()
    return _best({column: -_connect_four_value(other, own | x, depth - 1) for column, x in drops})


def _bits(cells: np.ndarray) -> int:
    return sum(1 << cell for cell in np.flatnonzero(cells).tolist())


def _best(values: dict[int, int]) -> int:
    highest = max(values.values())
    return random.choice([move for move, value in values.items() if value == highest])


@functools.cache
def _tictactoe_value(own: int, other: int) -> int:
    """1, 0 or −1, for the player whose turn it is."""
    if any(other & line == line for line in THREES):
        return -1
    free = [1 << cell for cell in range(9) if not (own | other) >> cell & 1]
    return max((-_tictactoe_value(other, own | stone) for stone in free), default=0)


def _connect_four_value(own: int, other: int, depth: int) -> int:
    """For the player whose turn it is. The sooner a game is decided, the more that counts."""
    for step in (1, HEIGHT - 1, HEIGHT, HEIGHT + 1):
        pairs = other & other >> step
        if pairs & pairs >> 2 * step:
            return -1 - depth
    stones = _drops(own | other).values() if depth else []
    return max((-_connect_four_value(other, own | x, depth - 1) for x in stones), default=0)


def _drops(taken: int) -> dict[int, int]:
    """By column, the cell that a stone would fall into, unless it is full."""
    counts = [(taken >> column * HEIGHT & (1 << ROWS) - 1).bit_count() for column in range(COLUMNS)]
    return {column: 1 << column * HEIGHT + n for column, n in enumerate(counts) if n < ROWS}
