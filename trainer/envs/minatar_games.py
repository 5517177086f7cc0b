"""Register the games of the optional MinAtar package, which does not do so when it is imported."""

import dataclasses
from typing import Any

import gymnasium as gym
import minatar.gym
import numpy as np


class MinAtarGame(gym.Wrapper):
    """A MinAtar game whose episodes depend on their seeds alone, and whose frames are bytes.

    The package repeats the last action now and then, even one of the previous episode. That would
    keep a run from resuming exactly.
    """

    metadata = minatar.gym.BaseEnv.metadata  # which `gym.make` reads from the class

    def __init__(self, **kwargs: Any) -> None:
        self._game = minatar.gym.BaseEnv(**kwargs)
        super().__init__(self._game)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._game.game.last_action = 0
        return self.env.reset(seed=None if seed is None else seed % 2**32, options=options)

    def render(self) -> Any:
        frame = self.env.render()
        if self.render_mode != "rgb_array":
            return frame
        return (255 * np.asarray(frame)).astype(np.uint8).repeat(16, 0).repeat(16, 1)


if "MinAtar/Breakout-v1" not in gym.registry:
    minatar.gym.register_envs()
for _id, _spec in list(gym.registry.items()):
    if _spec.namespace == "MinAtar":
        gym.registry[_id] = dataclasses.replace(_spec, entry_point=f"{__name__}:MinAtarGame")
