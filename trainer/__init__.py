"""rl-trainer. The names in `__all__` are the public interface; every submodule is internal.

__init__.pyi lists them. They load on first use, because worker processes import this package and
must not import torch.
"""

import importlib.util  # noqa: F401  # Gin's reader of includes uses it without importing it.

import gin
import gymnasium
import lazy_loader

from trainer.config import registry
from trainer.config.statements import shipped_configs
from trainer.system.garbage import collection_paused

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with collection_paused():
        return _load(name)


# So that gin.parse_config works straight after `import trainer`, shipped configs included.
registry.load_on_demand(lambda name: name in __all__ and __getattr__(name))
for _folder in (shipped_configs(), shipped_configs() / "tasks"):
    gin.add_config_file_search_path(str(_folder))

gymnasium.register("trainer/Maze-v0", "trainer.envs.maze:Maze", max_episode_steps=150)
gymnasium.register(
    "trainer/NoisyTVMaze-v0",
    "trainer.envs.maze:Maze",
    max_episode_steps=150,
    kwargs={"noisy_tv": True},
)
