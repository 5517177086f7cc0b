"""Tiny environments with known answers, and environments that misbehave. No torch here."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gin
import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,), np.float32)


class Puzzle(gym.Env):
    """Takes a Discrete or a Box action, and reads either as a number in [-1, 1]."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, discrete=True):
        self.action_space = spaces.Discrete(2) if discrete else UNIT
        self.obs = np.zeros(2, np.float32)  # reused, as real environments do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.start()
        return self.obs, {}

    def step(self, action):
        choice = 2.0 * action - 1 if self.action_space.shape == () else float(action[0])
        self.obs[:], reward, terminated, truncated = self.respond(choice)
        return self.obs, reward, terminated, truncated, {}

    def start(self):
        return 1, 0


class ConstantValue(Puzzle):
    def respond(self, choice):
        return (1, 0), 1.0, True, False


class DiscountedValue(Puzzle):
    """Nothing, then 1: the first state is worth gamma."""

    def respond(self, choice):
        second = self.obs[1] == 1
        return (0, 1), float(second), bool(second), False


class Matching(Puzzle):
    def start(self):
        return self.np_random.choice([-1, 1]), 0

    def respond(self, choice):
        return (0, 0), choice * float(self.obs[0]), True, False


class Recall(Puzzle):
    """Shows a sign, then nothing for two steps, then pays for naming the sign."""

    def start(self):
        self.sign, self.t = self.np_random.choice([-1, 1]), 0
        return self.sign, 0

    def respond(self, choice):
        self.t += 1
        return (0, 0), np.sign(choice) * self.sign * (self.t == 3), self.t == 3, False


class Bootstrap(Puzzle):
    """From the hall, a positive action costs a little, and is cut short on entering the vault.

    Half of all episodes start in the vault, which pays 4. So that action is best only if the
    truncation bootstraps from the vault: not from nothing, and not from the next episode's start.
    """

    HALL, VAULT, STREET = (1, 0), (0, 1), (-1, -1)

    def start(self):
        return [self.HALL, self.HALL, self.VAULT, self.STREET][self.np_random.integers(4)]

    def respond(self, choice):
        if tuple(self.obs) == self.HALL:
            return self.VAULT if choice > 0 else self.STREET, -0.25 * choice, False, True
        return (0, 0), 4.0 * (tuple(self.obs) == self.VAULT), True, False


class Walk(gym.Env):
    """Random dynamics that depend on every action, with episodes that end in both ways."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, discrete=True, rank=0, limit=13):
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-2, 3, (2,), np.float32)
        self.rank, self.limit = rank, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.normal(size=3), 0
        return self.x.astype(np.float32), {}

    def step(self, action):
        self.x = 0.9 * self.x + 0.3 * np.sum(action) + 0.3 * self.np_random.normal(size=3)
        self.t += 1
        terminated = self.np_random.random() < 0.05
        info = {"is_success": self.x[0] > 0}
        return self.x.astype(np.float32), -abs(self.x[0]), terminated, self.t >= self.limit, info

    def pid(self):
        return os.getpid()

    def loaded(self, module):
        return module in sys.modules


@gin.configurable
class Tunable(Walk):
    def __init__(self, size=1, shape=None):
        super().__init__()
        self.size, self.shape, self.inner = size, shape, inner_setting()


@gin.configurable
def inner_setting(value="default"):
    return value


class Levels(Walk):
    """Has state that outlives episodes."""

    level = episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        obs, info = super().reset(**kwargs)
        return obs + self.episodes / 100, info

    def step(self, action):
        self.x += self.level / 10
        return super().step(action)

    def set_level(self, level):
        self.level = level

    def state_dict(self):
        return {"level": self.level, "episodes": self.episodes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Unrepeatable(Walk):
    def step(self, action):
        self.x += np.random.default_rng().random()
        return super().step(action)


class Sleepy(Walk):
    def __init__(self, build=0.0, step=0.0, compute=0.0):
        super().__init__()
        time.sleep(build)
        self.pause, self.compute = step, compute

    def step(self, action):
        time.sleep(self.pause) if self.pause else None
        end = time.process_time() + self.compute
        while time.process_time() < end:
            pass
        return super().step(action)


class Rendezvous(Walk):
    """Its constructor returns only when `count` of them are being built at the same time."""

    def __init__(self, folder, count, rank):
        super().__init__()
        Path(folder, str(rank)).touch()
        deadline = time.monotonic() + 60
        while len(os.listdir(folder)) < count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


class Faulty(Walk):
    """Environment 1 goes wrong at its step `at`; with a `marker` file, only the first time."""

    def __init__(self, fault, at=30, rank=0, marker=None, child=False):
        super().__init__(rank=rank)
        self.fault, self.at, self.marker, self.steps = fault, at, marker, 0
        if child:
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])

    def step(self, action):
        self.steps += 1
        obs, reward, *rest = super().step(action)
        if self.rank != 1 or self.steps != self.at or (self.marker and Path(self.marker).exists()):
            return obs, reward, *rest
        if self.marker:
            Path(self.marker).touch()
        if self.fault == "raise":
            raise KeyError("the gripper fell off")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":
            time.sleep(600)
        obs = {"nan": obs * np.nan, "shape": obs[:1], "scalar": 0.0}.get(self.fault, obs)
        return obs, {"inf_reward": np.inf, "huge_reward": 1e30}.get(self.fault, reward), *rest


class Costly(gym.Env):
    """Step t costs t / 2, and an episode has 3 + rank steps. Environment 1's second may be bad."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def __init__(self, rank=0, bad=None):
        self.rank, self.bad = rank, bad

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, "f"), {"cost": 100.0}

    def step(self, action):
        self.t += 1
        info = {"cost": self.t / 2, "parts": {"late": np.bool_(self.t > 2)}}
        if self.rank == 1 and self.t == 2:
            if self.bad == "absent":
                del info["cost"]
            elif self.bad == "nan":
                info["cost"] = np.nan
        return np.zeros(1, "f"), 1.0, self.t == 3 + self.rank, False, info


class OldGym(Walk):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, info


class Spaces(gym.Env):
    """Random observations from any space. Refuses an action that is outside its space or masked."""

    def __init__(self, observation_space, action_space, masks=None):
        self.observation_space, self.action_space, self.masks = (
            observation_space,
            action_space,
            masks,
        )
        if masks == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), self.new_mask()

    def step(self, action):
        assert_in_space(action, self.action_space)
        if self.masks:
            assert self.mask[gym.spaces.flatten(self.action_space, action) > 0].all()
        self.t += 1
        ended = self.np_random.random(2) < 0.1
        reward = float(np.tanh(gym.spaces.flatten(self.action_space, action)[0]))
        return self.observation_space.sample(), reward, *ended, self.new_mask(ended.any())

    def new_mask(self, over=False):
        if not self.masks:
            return {}
        legal = [gym.spaces.flatten(self.action_space, self.legal_action()) for _ in range(2)]
        self.mask = (sum(legal) > 0) & (not over)
        return {"action_mask": self.mask.astype(np.int8)} if self.masks == "info" else {}

    def legal_action(self):
        self.action_space.seed(int(self.np_random.integers(1 << 30)))
        return self.action_space.sample()


def assert_in_space(action, space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert isinstance(action, dict if isinstance(space, spaces.Dict) else tuple)
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            assert_in_space(action[key], space[key])
    else:
        assert space.contains(action) and action.dtype == space.dtype, (action, space)


class Masked(gym.Env):
    """Whole numbers, a mask and numbers in `info`. It compiles, and may fail at step `fails_at`."""

    observation_space, action_space = spaces.Box(0, 99, (2,), np.float32), spaces.Discrete(3)

    def __init__(self, fails_at=-1):
        self.fails_at, self.steps, self.reads_files = fails_at, 0, False

    def read_files(self):
        self.reads_files = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.reads_files:
            os.listdir(".")
        self.x, self.t = int(self.np_random.integers(9)), 0
        return np.array([self.x, self.t], np.float32), {}

    def action_masks(self):
        return np.arange(3) != self.x % 3

    def step(self, action):
        assert action != self.x % 3
        self.steps += 1
        if self.steps == self.fails_at:
            raise KeyError("the gripper fell off")
        self.x = (self.x + int(action) + int(self.np_random.integers(3))) % 17
        self.t += 1
        info = {"cost": float(action)}
        if self.x > 8:
            info["high"] = self.x
        obs = np.array([self.x, self.t], np.float32)
        return obs, float(self.x % 4), self.x == 16, self.t >= 11, info


class Partner(Walk):
    """One of two, whose step waits for the other's, as the players of a networked game do."""

    def __init__(self, folder, rank):
        super().__init__(rank=rank)
        self.paths, self.steps = [Path(folder, str(n)) for n in (rank, 1 - rank)], 0

    def step(self, action):
        self.steps += 1
        with self.paths[0].open("a") as file:
            file.write(".")
        while not (self.paths[1].exists() and self.paths[1].stat().st_size >= self.steps):
            time.sleep(1e-4)
        time.sleep(0.002 * self.rank)
        return super().step(action)


def in_tensors(num_envs, device="cpu", takes_arrays=False):
    """CartPoles that give tensors on a device, and take only tensors there, or only arrays."""
    import torch

    class Converting(gym.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            obs, info = self.env.reset(seed=seed)
            return torch.tensor(obs, device=device), info

        def step(self, actions):
            actions = torch.from_numpy(actions) if takes_arrays else actions
            assert actions.device.type == device
            *arrays, info = self.env.step(actions.cpu().numpy())
            return *(torch.tensor(x.astype("f"), device=device) for x in arrays), info

    return Converting(gym.make_vec("CartPole-v1", num_envs, "sync"))
