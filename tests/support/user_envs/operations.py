"""Markets, queues, stock and schedules."""

import heapq
import random
from dataclasses import dataclass
from enum import Enum, IntEnum

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Position(Enum):
    FLAT = 0
    LONG = 1
    SHORT = -1


class Trading(gym.Env):
    def __init__(self, window=8, fee=0.001):
        rng = np.random.default_rng(7)
        self.prices = 100 * np.exp(np.cumsum(rng.normal(0, 0.01, 2000)))
        self.window, self.fee = window, fee
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Box(-np.inf, np.inf, (window + 1,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.tick = self.np_random.integers(self.window + 1, len(self.prices) - 101)
        self.end = self.tick + 100
        self.position = Position.FLAT
        self.balance = 1000
        self.returns = []
        return self._observation(), self._info()

    def _observation(self):
        recent = self.prices[self.tick - self.window : self.tick + 1]
        changes = np.diff(np.log(recent))
        scaled = (changes - changes.mean()) / (changes.std() + 1e-8)
        return np.append(scaled, self.position.value).astype(np.float32)

    def _info(self):
        return dict(balance=self.balance, position=self.position.name)  # noqa: C408

    def step(self, action):
        wanted = [Position.FLAT, Position.LONG, Position.SHORT][action]
        cost = self.fee if wanted != self.position else 0
        self.position = wanted
        self.tick += 1
        change = self.prices[self.tick] / self.prices[self.tick - 1] - 1
        gain = self.position.value * change - cost
        self.balance *= 1 + gain
        self.returns.append(gain)
        info = self._info()
        truncated = self.tick >= self.end
        if truncated:
            info["sharpe"] = np.mean(self.returns) / (np.std(self.returns) + 1e-9)
        return self._observation(), gain * 100, self.balance < 500, truncated, info


def softmax(x):
    e = np.exp(x - np.max(x))
    return e / e.sum()


class Portfolio(gym.Env):
    def __init__(self, n_assets=4):
        self.n = n_assets
        self.table = np.random.default_rng(1).normal(0.0005, 0.01, (500, n_assets))
        self.action_space = spaces.Box(-3, 3, (n_assets,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3, n_assets), np.float32)

    def _obs(self):
        past = self.table[self.day - 10 : self.day]
        return np.stack([past.mean(axis=0), past.std(axis=0), self.weights]).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = int(self.np_random.integers(10, 400))
        self.left = 50
        self.weights = np.ones(self.n) / self.n
        self.value = self.peak = 1.0
        return self._obs(), {}

    def step(self, action):
        weights = softmax(action)
        turnover = np.abs(weights - self.weights).sum()
        growth = np.dot(weights, self.table[self.day]) - 0.001 * turnover
        self.weights = weights
        self.value *= 1 + growth
        self.peak = max(self.peak, self.value)
        self.day += 1
        self.left -= 1
        info = {"risk": {"drawdown": 1 - self.value / self.peak}, "weights": weights}
        return self._obs(), np.log1p(growth), False, not self.left, info


class SupplyChain(gym.Env):
    def __init__(self, lead_times=(1, 2, 3), capacity=40):
        self.lead_times, self.capacity = lead_times, capacity
        self.holding = np.array([3, 2, 1])
        self.action_space = spaces.MultiDiscrete([8] * 3)
        self.observation_space = spaces.Box(0, 1000, (7,), np.int64)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = np.full(3, 10)
        self.transit = [[0] * lead for lead in self.lead_times]
        self.backlog = 0
        self.week = 0
        return self._state(), {}

    def _state(self):
        return np.array(list(self.stock) + [sum(p) for p in self.transit] + [self.backlog])

    def step(self, action):
        for i, order in enumerate(action):
            if i < 2:
                order = min(order, self.stock[i + 1])
                self.stock[i + 1] -= order
            self.transit[i].append(order)
            self.stock[i] += self.transit[i].pop(0)
        self.stock = np.minimum(self.stock, self.capacity)
        demand = self.np_random.poisson(4) + self.backlog
        sold = min(demand, self.stock[0])
        self.stock[0] -= sold
        self.backlog = demand - sold
        self.week += 1
        profit = 20 * sold - (self.holding * self.stock).sum() - 5 * self.backlog
        return self._state(), int(profit), False, self.week == 30, {"sold": sold}


@dataclass
class Job:
    size: int
    deadline: int
    waited: int = 0


class Server:
    def __init__(self, speed):
        self.speed = speed
        self.queue = []

    @property
    def load(self):
        return sum(job.size for job in self.queue)

    def work(self):
        for job in self.queue:
            job.waited += 1
        if not self.queue:
            return None
        self.queue[0].size -= self.speed
        return self.queue.pop(0) if self.queue[0].size <= 0 else None


class LoadBalancer(gym.Env):
    def __init__(self):
        self.servers = [Server(speed) for speed in (1, 2, 3)]
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Box(0, np.inf, (4,), np.float32)

    def _new_job(self):
        return Job(size=int(self.np_random.integers(1, 10)), deadline=12)

    def _obs(self):
        return np.array([s.load for s in self.servers] + [self.job.size], dtype=np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        for server in self.servers:
            server.queue.clear()
        self.job = self._new_job()
        self.clock = 0
        return self._obs(), {}

    def step(self, action):
        self.servers[action].queue.append(self.job)
        reward = 0
        for server in self.servers:
            finished = server.work()
            if finished is not None:
                reward += 1 if finished.waited <= finished.deadline else -1
        self.job = self._new_job()
        self.clock += 1
        overflow = any(len(s.queue) > 15 for s in self.servers)
        return self._obs(), reward, overflow, self.clock >= 100, {}


class Phase(IntEnum):
    NORTH_SOUTH = 0
    EAST_WEST = 1


class TrafficLight(gym.Env):
    RATES = {"north": 0.3, "south": 0.25, "east": 0.5, "west": 0.1}  # noqa: RUF012
    GREEN = {  # noqa: RUF012
        Phase.NORTH_SOUTH: ("north", "south"),
        Phase.EAST_WEST: ("east", "west"),
    }

    def __init__(self):
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Tuple((spaces.MultiDiscrete([21] * 4), spaces.Discrete(2)))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.queues = {lane: 0 for lane in self.RATES}  # noqa: C420
        self.phase = Phase.NORTH_SOUTH
        self.yellow = 0
        self.time = 0
        return (np.array(list(self.queues.values())), int(self.phase)), {}

    def step(self, action):
        if Phase(action) != self.phase:
            self.phase = Phase(action)
            self.yellow = 2
        for lane, rate in self.RATES.items():
            if self.np_random.random() < rate:
                self.queues[lane] = min(20, self.queues[lane] + 1)
        if self.yellow:
            self.yellow -= 1
        else:
            for lane in self.GREEN[self.phase]:
                self.queues[lane] = max(0, self.queues[lane] - 2)
        self.time += 1
        obs = np.array(list(self.queues.values())), int(self.phase)
        info = {f"queue_{lane}": cars for lane, cars in self.queues.items()}
        return obs, -sum(self.queues.values()), False, self.time >= 100, info


class Knapsack(gym.Env):
    def __init__(self, n_items=12, limit=40):
        self.n_items, self.limit = n_items, limit
        self.action_space = spaces.Discrete(n_items)
        self.observation_space = spaces.Box(0, 50, (3 * n_items + 1,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.weights = self.np_random.integers(1, 15, size=self.n_items)
        self.values = self.np_random.integers(1, 30, size=self.n_items)
        self.taken = np.zeros(self.n_items, dtype=bool)
        return self._obs(), {"action_mask": self._legal()}

    def _room(self):
        return self.limit - self.weights[self.taken].sum()

    def _legal(self):
        return ~self.taken & (self.weights <= self._room())

    def _obs(self):
        return np.hstack((self.weights, self.values, self.taken, [self._room()])).astype("float32")

    def step(self, action):
        if not self._legal()[action]:
            raise ValueError(f"item {action} does not fit")
        self.taken[action] = True
        legal = self._legal()
        return self._obs(), self.values[action], not legal.any(), False, {"action_mask": legal}


class Pricing(gym.Env):
    def __init__(self):
        self.price_points = [9.99, 14.99, 19.99, 29.99]
        self.action_space = spaces.Discrete(len(self.price_points))
        self.observation_space = spaces.Box(0, 100, (2,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.seats = random.randint(40, 60)
        self.days = 20
        return np.array([self.seats, self.days], dtype=np.float32), {}

    def step(self, action):
        price = self.price_points[action]
        demand = np.random.poisson(60 / price)
        sold = min(self.seats, demand)
        self.seats -= sold
        self.days -= 1
        done = self.seats == 0 or self.days == 0
        obs = np.array([self.seats, self.days], dtype=np.float32)
        return obs, round(sold * price, 2), done, False, {}


class Clinic(gym.Env):
    def __init__(self, doctors=3):
        self.doctors = doctors
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Box(0, np.inf, (2,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.now = 0.0
        self.busy_until = []
        self.urgency = self.np_random.choice(3, p=[0.6, 0.3, 0.1])
        return np.float32([0, self.urgency]), {}

    def step(self, admit):
        reward = 0.0
        if admit and len(self.busy_until) < self.doctors:
            heapq.heappush(self.busy_until, self.now + self.np_random.gamma(2.0, 2.0))
            reward = (1, 3, 10)[self.urgency]
        self.now += self.np_random.exponential(1.0)
        while self.busy_until and self.busy_until[0] <= self.now:
            heapq.heappop(self.busy_until)
        self.urgency = self.np_random.choice(3, p=[0.6, 0.3, 0.1])
        return np.float32([len(self.busy_until), self.urgency]), reward, False, self.now > 50, {}
