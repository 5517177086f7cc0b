"""Environments whose simulator has one world for each process. No torch here."""

import threading
import types

import gymnasium as gym
import numpy as np


class Belt(gym.Env):
    """A parcel moves one place a step, and an episode ends at place 20."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)
    world = types.SimpleNamespace()

    def reset(self, *, seed=None, options=None):
        self.world.place = 0
        return self.look(), {}

    def step(self, action):
        self.world.place += 1
        return self.look(), 1.0, self.world.place >= 20, False, {}

    def look(self):
        return np.float32([self.world.place])


class NoisyBelt(Belt):
    """No two of its episodes are alike, and none ends within a trial."""

    def step(self, action):
        return super().step(action)[0], np.random.default_rng().normal(), False, False, {}

    def look(self):
        return super().look() + np.random.default_rng().normal(0, 0.5)


class ThreadBelt(Belt):
    world = threading.local()


class OnlyOne(Belt):
    """Refuses to start while another is open."""

    def __init__(self):
        assert not getattr(self.world, "is_open", False), "The connection is already active."
        self.world.is_open = True

    def close(self):
        self.world.is_open = False


class FallingBall(gym.Env):
    """A ball's height, in PyBullet's default client."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        import pybullet

        self.bullet = pybullet
        pybullet.connect(pybullet.DIRECT)

    def reset(self, *, seed=None, options=None):
        self.bullet.resetSimulation()
        self.bullet.setGravity(0, 0, -10)
        shape = self.bullet.createCollisionShape(self.bullet.GEOM_SPHERE, radius=0.1)
        self.ball = self.bullet.createMultiBody(1, shape, basePosition=[0, 0, 1])
        return self.look(), {}

    def step(self, action):
        self.bullet.stepSimulation()
        return self.look(), 0.0, False, False, {}

    def look(self):
        return np.float32(self.bullet.getBasePositionAndOrientation(self.ball)[0][2:])
