"""The three environments that do not compile, with the edits that their messages ask for."""

import numpy as np

from support.user_envs import games, operations


class HigherOrLower(games.HigherOrLower):
    """It counts steps instead of time."""

    def reset(self, seed=None, options=None):
        super(games.HigherOrLower, self).reset(seed=seed)
        self.deck = list(range(13)) * 4
        self.np_random.shuffle(self.deck)
        self.card = self.deck.pop()
        self.lives = 3
        self.steps = 0
        return self.card, {}

    def step(self, action):
        previous, self.card = self.card, self.deck.pop()
        right = self.card == previous or (self.card > previous) == bool(action)
        self.lives -= not right
        self.steps += 1
        done = self.lives == 0 or not self.deck
        return self.card, int(right), done, False, {"steps": self.steps}


class Minesweeper(games.Minesweeper):
    """Its recursion is a while loop over a list of what is still to do."""

    def reveal(self, r, c):
        waiting = [(r, c)]
        while waiting:
            r, c = waiting.pop()
            if not (0 <= r < self.size and 0 <= c < self.size) or self.view[r, c] != -1:
                continue
            self.view[r, c] = self.mines[max(r - 1, 0) : r + 2, max(c - 1, 0) : c + 2].sum()
            if self.view[r, c] == 0:
                for dr in (-1, 0, 1):
                    for dc in (-1, 0, 1):
                        waiting.append((r + dr, c + dc))


class Pricing(operations.Pricing):
    """It draws from self.np_random."""

    def reset(self, seed=None, options=None):
        super(operations.Pricing, self).reset(seed=seed)
        self.seats = self.np_random.integers(40, 61)
        self.days = 20
        return np.array([self.seats, self.days], dtype=np.float32), {}

    def step(self, action):
        price = self.price_points[action]
        demand = self.np_random.poisson(60 / price)
        sold = min(self.seats, demand)
        self.seats -= sold
        self.days -= 1
        done = self.seats == 0 or self.days == 0
        obs = np.array([self.seats, self.days], dtype=np.float32)
        return obs, round(sold * price, 2), done, False, {}
