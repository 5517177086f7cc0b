"""Continuous control and physics."""

import math
from collections import deque
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Thermostat(gym.Env):
    COMFORT = (20.0, 23.0)

    def __init__(self, days=2):
        hours = np.arange(24 * days + 1)
        self.outside = 8 + 6 * np.sin(2 * np.pi * (hours - 9) / 24)
        self.horizon = 24 * days
        self.action_space = spaces.Box(0.0, 1.0, shape=(1,), dtype=np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, shape=(4,), dtype=np.float32)
        self.temp = None
        self.energy = 0

    @property
    def hour(self):
        return self.t % 24

    def _obs(self):
        angle = 2 * math.pi * self.hour / 24
        return np.array(
            [self.temp / 20, self.outside[self.t] / 20, math.sin(angle), math.cos(angle)],
            dtype=np.float32,
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.energy = 0
        self.temp = self.np_random.uniform(15, 25)
        return self._obs(), {}

    def step(self, action):
        power = float(np.clip(action[0], 0, 1)) * 5
        loss = 0.15 * (self.temp - self.outside[self.t])
        self.temp += 0.8 * power - loss + self.np_random.normal(0, 0.1)
        self.energy += power
        low, high = self.COMFORT
        discomfort = max(0, low - self.temp) + max(0, self.temp - high)
        self.t += 1
        info = {"energy": self.energy, "discomfort": discomfort}
        return self._obs(), -discomfort - 0.05 * power, False, self.t >= self.horizon, info


@dataclass
class DroneConfig:
    mass: float = 0.8
    inertia: float = 0.02
    arm: float = 0.2
    dt: float = 0.02
    substeps: int = 4
    max_thrust: float = 8.0
    wind: bool = True


class PlanarDrone(gym.Env):
    def __init__(self, config=None):
        self.cfg = config or DroneConfig()
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float64)
        self.state = np.zeros(6)
        self.target = np.zeros(2)

    def dynamics(self, state, thrust):
        _, _, phi, vx, vy, omega = state
        total = thrust.sum()
        ax = -total * np.sin(phi) / self.cfg.mass
        ay = total * np.cos(phi) / self.cfg.mass - 9.81
        alpha = self.cfg.arm * (thrust[1] - thrust[0]) / self.cfg.inertia
        return np.array([vx, vy, omega, ax, ay, alpha])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(6)
        self.state[:2] = self.np_random.uniform(-1, 1, size=2)
        self.target = self.np_random.uniform([-2, -1], [2, 1])
        self.steps = 0
        return np.concatenate([self.state, self.target - self.state[:2]]), {}

    def step(self, action):
        thrust = (np.asarray(action) + 1) / 2 * self.cfg.max_thrust
        for _ in range(self.cfg.substeps):
            self.state += self.dynamics(self.state, thrust) * self.cfg.dt / self.cfg.substeps
        if self.cfg.wind:
            self.state[3:5] += 0.01 * self.np_random.standard_normal(2)
        self.steps += 1
        distance = np.linalg.norm(self.target - self.state[:2])
        crashed = abs(self.state[2]) > np.pi / 2 or np.any(np.abs(self.state[:2]) > 5)
        reward = np.exp(-distance) - 0.01 * np.sum(np.square(action))
        if crashed:
            reward -= 10
        obs = np.concatenate([self.state, self.target - self.state[:2]])
        return obs, float(reward), bool(crashed), self.steps >= 300, {"distance": distance}


def wrap_angle(a):
    return math.atan2(math.sin(a), math.cos(a))


class LidarRobot(gym.Env):
    def __init__(self, n_rays=5):
        self.obstacles = [(2.0, 2.0, 0.6), (-1.5, 1.0, 0.8), (0.5, -2.0, 0.5)]
        self.ray_angles = np.linspace(-1.2, 1.2, n_rays)
        self.action_space = spaces.MultiDiscrete([3, 3])
        self.observation_space = spaces.Dict(
            {
                "lidar": spaces.Box(0, 4, (n_rays,), np.float32),
                "goal": spaces.Box(-np.inf, np.inf, (2,), np.float32),
            }
        )

    def _collides(self, x, y):
        return any(math.hypot(x - ox, y - oy) < r for ox, oy, r in self.obstacles)

    def _ray(self, angle):
        d = 0.0
        while d < 4.0:
            if self._collides(self.x + d * math.cos(angle), self.y + d * math.sin(angle)):
                break
            d += 0.25
        return d

    def _get_obs(self):
        lidar = [self._ray(self.heading + a) for a in self.ray_angles]
        dx, dy = self.goal[0] - self.x, self.goal[1] - self.y
        bearing = wrap_angle(math.atan2(dy, dx) - self.heading)
        return {
            "lidar": np.array(lidar, dtype=np.float32),
            "goal": np.array([math.sqrt(dx**2 + dy**2), bearing], dtype=np.float32),
        }

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.y = self.heading = 0.0
        while True:
            self.goal = tuple(self.np_random.uniform(-3, 3, 2))
            if not self._collides(*self.goal):
                break
        self.n = 0
        return self._get_obs(), {}

    def step(self, action):
        speed, turn = action
        self.heading = wrap_angle(self.heading + (turn - 1) * 0.3)
        self.x += 0.15 * speed * math.cos(self.heading)
        self.y += 0.15 * speed * math.sin(self.heading)
        self.n += 1
        obs = self._get_obs()
        if self._collides(self.x, self.y):
            return obs, -5.0, True, False, {"outcome": "crash"}
        if obs["goal"][0] < 0.4:
            return obs, 10.0, True, False, {"outcome": "goal", "is_success": True}
        return obs, -0.01, False, self.n == 80, {}


class DelayedTank(gym.Env):
    def __init__(self, delay=3, history=4):
        self.delay, self.history = delay, history
        self.A = np.array([[0.95, 0.0], [0.05, 0.97]])
        self.B = np.array([0.1, 0.0])
        self.action_space = spaces.Box(-1.0, 1.0, (1,))
        self.observation_space = spaces.Box(-10, 10, (history + 1,))
        self.errors = deque(maxlen=history)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        options = options or {}
        self.setpoint = options.get("setpoint", self.np_random.choice([0.5, 1.0, 1.5]))
        self.x = np.zeros(2)
        self.pipe = deque([0.0] * self.delay)
        self.errors.extend([0.0] * self.history)
        self.last_action = None
        self.k = 0
        return self.observe(), {}

    def observe(self):
        return np.array([*self.errors, self.setpoint], dtype=np.float32)

    def step(self, action):
        u = action.item()
        self.pipe.append(u)
        self.x = self.A @ self.x + self.B * self.pipe.popleft()
        error = self.setpoint - self.x[1]
        self.errors.append(error)
        reward = -(error**2)
        if self.last_action is not None:
            reward -= 0.1 * abs(u - self.last_action)
        self.last_action = u
        self.k += 1
        return self.observe(), reward, False, self.k >= 60, {"mean_error": np.mean(self.errors)}


class Epidemic(gym.Env):
    metadata = {"render_modes": ["human"]}  # noqa: RUF012

    def __init__(self, population=10_000, render_mode=None):
        self.N = population
        self.params = {"beta": 0.35, "gamma": 0.1, "beds": 400}
        self.render_mode = render_mode
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Box(0, 1, (3,), dtype=np.float64)
        self.log = []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        infected = int(self.np_random.integers(5, 50))
        self.S, self.I, self.R = self.N - infected, infected, 0
        self.log = []
        return np.array([self.S, self.I, self.R]) / self.N, {}

    def step(self, action):
        assert self.action_space.contains(action), f"invalid action {action}"
        beta = self.params["beta"] * (1 - 0.25 * action)
        new = self.np_random.binomial(self.S, 1 - np.exp(-beta * self.I / self.N))
        recovered = self.np_random.binomial(self.I, self.params["gamma"])
        self.S -= new
        self.I += new - recovered
        self.R += recovered
        self.log.append({"day": len(self.log), "infected": self.I, "action": action})
        reward = -0.1 * action**2 - max(self.I - self.params["beds"], 0) / 100
        if self.render_mode == "human":
            self.render()
        done = self.I == 0
        info = {"peak": max(day["infected"] for day in self.log)} if done else {}
        return np.array([self.S, self.I, self.R]) / self.N, reward, done, len(self.log) >= 120, info

    def render(self):
        print(f"S={self.S} I={self.I} R={self.R}")
