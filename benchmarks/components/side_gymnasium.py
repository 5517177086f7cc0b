"""Gymnasium's vector environments."""

import contextlib
import functools

import gymnasium as gym
import numpy as np

from benchmarks.components import envs
from benchmarks.components.cases import N_ENVS, Ways

PACKAGES = ()


def stepping(stack: contextlib.ExitStack, parallel: bool, pixels: bool, wrapped: bool) -> Ways:
    backend = gym.vector.AsyncVectorEnv if parallel else gym.vector.SyncVectorEnv
    makers = [functools.partial(envs.make, pixels, wrapped, wrapped)] * N_ENVS
    # Like the others, it resets in the step that ends an episode; like ours, it lends its arrays.
    vector = backend(makers, copy=False, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    stack.callback(vector.close)
    vector.reset(seed=0)
    return {backend.__name__: functools.partial(vector.step, np.zeros(N_ENVS, np.int64))}
