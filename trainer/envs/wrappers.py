"""Small wrappers for tasks that need memory."""

from collections.abc import Sequence
from typing import Annotated, Any

import gin
import gymnasium as gym
import numpy as np

from trainer.config.setting_types import CountOrZero, Range, checked
from trainer.errors import ConfigError

FrameCount = Annotated[int, Range(1, 10_000)]
ScreenSize = Annotated[int, Range(1, 4096)]


@gin.configurable(module="trainer", denylist=["env"])
@checked
def FrameStack(env: Any, n_frames: FrameCount = 4) -> gym.Env:
    """The wrapper that stacks recent observations along a new first axis, oldest first.

    Add it with `train_rl.wrappers = [@FrameStack]`. Replay stores each frame of stacked images
    once.

    Args:
        n_frames: The number of observations in a stack.
    """
    is_box = isinstance(env.observation_space, gym.spaces.Box)
    return (_BoxStack if is_box else gym.wrappers.FrameStackObservation)(env, n_frames)


class _BoxStack(gym.wrappers.FrameStackObservation):
    """Gymnasium's frame stack, with one copy in place of its concatenation and deep copy."""

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        self.obs_queue.append(observation)
        return np.array(self.obs_queue, self.observation_space.dtype), *rest


def is_frame_stack(layer: Any) -> bool:
    """Whether a wrapper is our frame stack or Gymnasium's."""
    return type(layer) in (gym.wrappers.FrameStackObservation, _BoxStack)


@gin.configurable(module="trainer", denylist=["env"])
class HideEntries(gym.ObservationWrapper):
    """The wrapper that removes entries from a vector observation.

    Hiding velocities, for example, makes a task that needs memory.

    Args:
        indices: The positions of the entries to remove, from 0.
    """

    @checked
    def __init__(self, env: Any, indices: Sequence[CountOrZero] = ()) -> None:
        super().__init__(env)
        space = env.observation_space
        if len(space.shape or ()) != 1 or max(indices, default=0) >= space.shape[0]:
            raise ConfigError(f"HideEntries.indices = {list(indices)} do not fit {space}.")
        self._kept = np.delete(np.arange(space.shape[0]), list(indices))
        low, high = space.low[self._kept], space.high[self._kept]
        self.observation_space = gym.spaces.Box(low, high, dtype=space.dtype)

    def observation(self, observation: Any) -> Any:
        return np.asarray(observation)[self._kept]
