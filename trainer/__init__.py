"""rl-trainer. The names in `__all__` are the public interface; every submodule is internal.

They load on first use, because worker processes import this package and must not import torch.
"""

import importlib.util  # which gin's reader of includes uses without importing it
from typing import Any

import gin
import gymnasium

from trainer.config import registry
from trainer.config.statements import shipped_configs

__version__ = "0.1.0"

# A name is public because users call it, name it in gin, or need it to extend the trainer.
_TO_CALL = {
    "training": ["train_rl"],
    "deploy.saved_policy": ["load_policy"],
    "errors": ["ConfigError", "RunError"],
}
_TO_CONFIGURE = {
    "algorithms.ppo": ["PPO"],
    "algorithms.a2c": ["A2C", "REINFORCE"],
    "algorithms.awr": ["AWR"],
    "algorithms.dqn": ["DQN"],
    "algorithms.td3": ["DDPG", "TD3"],
    "algorithms.sac": ["SAC", "REDQ", "DroQ"],
    "algorithms.tqc": ["TQC"],
    "algorithms.bc": ["BC"],
    "algorithms.cql": ["CQL"],
    "algorithms.iql": ["IQL"],
    "curiosity.episodic": ["EpisodicCuriosity"],
    "curiosity.icm": ["ICM"],
    "curiosity.rnd": ["RND"],
    "networks.encoders": ["NatureCNN", "ImpalaCNN"],
    "experience.samplers": ["Uniform", "WithoutReplacement", "Slices"],
    "experience.prioritized": ["Prioritized"],
    "experience.hindsight": ["Hindsight"],
    "envs.vector.subproc": ["SubprocVecEnv"],
    "envs.vector.grouped": ["ThreadedVecEnv", "DummyVecEnv"],
    "envs.vector.ray_backend": ["RayVecEnv"],
    "envs.native.backend": ["NativeVecEnv"],
    "envs.atari": ["Atari"],
    "envs.bit_flip": ["BitFlip"],
    "envs.doom": ["Doom"],
    "envs.maze": ["Maze"],
    "envs.wrappers": ["FrameStack", "HideEntries"],
    "run.early_stopping": ["EarlyStopping"],
    "config.schedules": ["linear", "exponential"],
}
_TO_EXTEND = {
    "algorithms.core.on_policy": ["OnPolicy"],
    "algorithms.core.off_policy": ["OffPolicy"],
    "curiosity.base": ["Curiosity"],
    "networks.optimizer": ["Optimizer"],
    "networks.target": ["Target"],
    "config.setting_types": ["Scheduled"],
}
_HOME_OF = {
    name: home
    for group in (_TO_CALL, _TO_CONFIGURE, _TO_EXTEND)
    for home, names in group.items()
    for name in names
}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'trainer' has no attribute '{name}'")
    return getattr(importlib.import_module(f"trainer.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# So that gin.parse_config works straight after `import trainer`, shipped configs included.
registry.load_on_demand(lambda name: name in _HOME_OF and __getattr__(name))
for _folder in (shipped_configs(), shipped_configs() / "tasks"):
    gin.add_config_file_search_path(str(_folder))

gymnasium.register("trainer/Maze-v0", "trainer.envs.maze:Maze", max_episode_steps=150)
gymnasium.register(
    "trainer/NoisyTVMaze-v0",
    "trainer.envs.maze:Maze",
    max_episode_steps=150,
    kwargs={"noisy_tv": True},
)
