"""Checkpoints of the first release, whose classic-control tasks were written by hand."""

from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from trainer.envs.compiler.vec_env import CompiledVecEnv
from trainer.envs.spec import Obs
from trainer.envs.vector.group import Group

TASKS = (
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
)


class ClassicControl(CompiledVecEnv):
    """The compiled backend for the `TASKS`, which also goes on from such a checkpoint."""

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        if not (replay and "native" in state):
            return super().restore(state, replay)
        self._on_groups(_take_over, state["envs"], *state["native"])
        return self._buffers.obs, {}


def _take_over(group: Group, envs: list[Any], states: np.ndarray, totals: np.ndarray) -> None:
    """`states` is [env, ...], in Gymnasium's order, and `totals` has each reward and length."""
    for slot, saved, state, (reward, length) in zip(group.slots, envs, states, totals, strict=True):
        task = slot.layers[-1]
        task.state = state.copy()
        for layer in slot.layers:
            if isinstance(layer, TimeLimit):
                vars(layer)["_elapsed_steps"] = int(length)
        observe = getattr(task, "_get_ob", None) or getattr(task, "_get_obs", state.copy)
        slot.take_over(
            slot.state_dict()
            | saved
            | {"totals": (float(reward), int(length)), "obs": {"observation": observe()}}
        )
