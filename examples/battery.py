"""A home battery that buys and sells electricity, on a table of hourly prices."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import spaces


@dataclass
class BatteryConfig:
    capacity: float = 10.0  # kWh
    max_power: float = 3.0  # kW
    efficiency: float = 0.95  # each way
    wear: float = 0.01  # the cost of moving one kWh
    hours: int = 7 * 24


def made_up_prices(days=365):
    """A year with a peak each morning and evening."""
    hour = np.arange(24 * days) % 24
    peaks = 0.1 * np.exp(-((hour - 8) ** 2) / 4) + 0.2 * np.exp(-((hour - 19) ** 2) / 6)
    return 0.15 + peaks + np.random.default_rng(0).normal(0, 0.02, len(hour))


class Battery(gym.Env):
    """The action is the power: positive to charge. `prices_file` is a CSV of one column."""

    def __init__(self, prices_file=None, **config):
        self.config = BatteryConfig(**config)
        self.prices = np.loadtxt(prices_file) if prices_file else made_up_prices()
        self.action_space = spaces.Box(-1.0, 1.0, (1,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (7,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = int(self.np_random.integers(len(self.prices) - self.config.hours - 4))
        self.last_hour = self.hour + self.config.hours
        self.charge = 0
        self.profit = 0
        return self.observe(), {}

    def step(self, action):
        config = self.config
        wanted = float(action[0]) * config.max_power
        stored = np.clip(wanted, -self.charge, config.capacity - self.charge)
        bought = stored / config.efficiency if stored > 0 else stored * config.efficiency
        price = self.prices[self.hour] + self.np_random.normal(0, 0.005)
        reward = -price * bought - config.wear * abs(stored)
        self.charge += stored
        self.profit += reward
        self.hour += 1
        return self.observe(), reward, False, self.hour == self.last_hour, {"profit": self.profit}

    def observe(self):
        angle = 2 * np.pi * (self.hour % 24) / 24
        now = [self.charge / self.config.capacity, np.sin(angle), np.cos(angle)]
        forecast = self.prices[self.hour : self.hour + 4]
        return np.concatenate([now, 10 * forecast - 2]).astype(np.float32)
