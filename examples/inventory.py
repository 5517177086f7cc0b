"""A shop that orders three products, which arrive some days later."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Inventory(gym.Env):
    """The action is how many of each product to order. Demand that is not met is lost."""

    def __init__(self, lead_time=3, capacity=40, days=120):
        self.lead_time, self.capacity, self.days = lead_time, capacity, days
        self.mean_demand = np.array([2.0, 4.0, 6.0])
        self.price = np.array([9, 6, 4])
        self.cost = np.array([5, 3, 2])
        self.action_space = spaces.MultiDiscrete([10, 10, 10])
        self.observation_space = spaces.Dict(
            {
                "stock": spaces.Box(0, capacity, (3,), np.int64),
                "on_order": spaces.Box(0, 9, (lead_time, 3), np.int64),
            }
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.np_random.integers(5, 15, size=3)
        self.on_order = deque(np.zeros(3, np.int64) for _ in range(self.lead_time))
        self.day = 0
        self.lost_sales = 0
        return self.observe(), {}

    def step(self, action):
        self.on_order.append(action)
        self.stock = np.minimum(self.stock + self.on_order.popleft(), self.capacity)
        demand = self.np_random.poisson(self.mean_demand)
        sold = np.minimum(demand, self.stock)
        self.stock -= sold
        self.lost_sales += (demand - sold).sum()
        self.day += 1
        profit = (self.price * sold - self.cost * action).sum() - self.stock.sum() // 4
        info = {"lost_sales": self.lost_sales}
        return self.observe(), float(profit), False, self.day == self.days, info

    def observe(self):
        return {"stock": self.stock.copy(), "on_order": np.array(self.on_order)}
