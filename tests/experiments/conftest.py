"""One server process serves most of these tests, so that torch is imported once."""

import pytest

from trainer.experiments import machines
from trainer.experiments.jobs import local_pool

CONFIG = """
import lab
train_rl.env_class = @Guess
train_rl.vec_env_class = @DummyVecEnv
train_rl.one_env_per_process = False  # or else a spare environment meets the gate first
train_rl.n_envs = 2
train_rl.steps_per_epoch = 32
train_rl.total_steps = 96
train_rl.eval_every = 1
train_rl.eval_episodes = 2
PPO.n_steps = 16
PPO.n_epochs = 1
PPO.batch_size = 32
PPO.hidden_sizes = [8]
"""
MODULE = '''
import os, pathlib, signal, time
import gin, gymnasium as gym, numpy as np


@gin.configurable
class Guess(gym.Env):
    """Its last `info` holds `score`. It waits at step `pause_at` while the file `gate` exists."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, score=0.0, fault=None, note="", gate="", pause_at=40):
        self.score, self.fault, self.steps = score, fault, 0
        self.gate, self.pause_at = gate, pause_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return self.draw(), {}

    def draw(self):
        self.obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.obs

    def step(self, action):
        self.steps, self.left = self.steps + 1, self.left - 1
        if self.fault == "raise":
            raise KeyError("the gripper fell off")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        while self.steps >= self.pause_at and self.gate and os.path.exists(self.gate):
            pathlib.Path(f"{self.gate}-{os.getpid()}").touch()
            time.sleep(0.02)
        reward = float(self.obs[action])
        return self.draw(), reward, not self.left, False, {"score": self.score}
'''


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The flag for a tiny config, whose environment is in a module beside it."""
    monkeypatch.setattr("gin.config._INTERACTIVE_MODE", True)  # tests import that module anew
    (tmp_path / "project").mkdir()
    (tmp_path / "project/lab.py").write_text(MODULE)
    (tmp_path / "project/run.gin").write_text(CONFIG)
    return f"--config_file={tmp_path / 'project/run.gin'}"


@pytest.fixture(scope="session")
def _server():
    pool = local_pool.LocalPool()
    pool.close, close = lambda: None, pool.close
    yield pool
    close()


@pytest.fixture
def command(cli, _server, monkeypatch, tmp_path):
    """As `cli`, with `tmp_path / 'out'` as the folder. The server has another working folder."""

    def pool(limit):
        _server.limit = limit
        return _server

    monkeypatch.setattr(machines, "LocalPool", pool)
    yield lambda name, *flags: cli(name, f"--output_dir={tmp_path / 'out'}", *flags)
    assert not _server._running
