"""Stable-Baselines3's components. Its losses exist only inside whole updates."""

import functools
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers, logger, torch_layers, utils, vec_env

from benchmarks.components import cases, envs
from benchmarks.components.cases import CAPACITY, FILL, GAMMA, ITEM, N_ENVS, Ways

PACKAGES = ("torch", "stable_baselines3")
_ACTION = spaces.Box(-1, 1, (1,))


def _vector(stack: ExitStack, parallel: bool, *arguments: bool) -> Any:
    makers: Any = [functools.partial(envs.make, *arguments)] * N_ENVS
    method = "fork" if sys.platform == "linux" else None  # or each worker imports torch
    vector = vec_env.SubprocVecEnv(makers, method) if parallel else vec_env.DummyVecEnv(makers)
    stack.callback(vector.close)
    return vector


def stepping(stack: ExitStack, parallel: bool, pixels: bool, wrapped: bool) -> Ways:
    first = _vector(stack, parallel, pixels, wrapped, wrapped)
    vectors = {type(first).__name__: first}
    if wrapped:
        clipped = _vector(stack, parallel, pixels, True)
        vectors["VecFrameStack"] = vec_env.VecFrameStack(clipped, cases.FRAMES, "first")
    for vector in vectors.values():
        vector.reset()
    return {k: functools.partial(v.step, np.zeros(N_ENVS, np.int64)) for k, v in vectors.items()}


def collection(stack: ExitStack, parallel: bool, pixels: bool) -> Ways:
    policy, vector = "CnnPolicy" if pixels else "MlpPolicy", _vector(stack, parallel, pixels)
    model = stable_baselines3.PPO(policy, vector, n_steps=cases.ROLLOUT, device="cpu")
    model.set_logger(logger.Logger(None, []))
    _, callback = model._setup_learn(1)
    arguments = vector, callback, model.rollout_buffer, cases.ROLLOUT
    return {"collect_rollouts": lambda: model.collect_rollouts(*arguments)}


def returns(stack: ExitStack, estimator: str, envs: int, steps: int) -> Ways:
    reward, value, next_value, terminated = cases.trajectories(steps, envs)
    lam, last = cases.lambda_of(estimator), torch.from_numpy(next_value[-1])
    buffer = buffers.RolloutBuffer(steps, _ACTION, _ACTION, "cpu", lam, GAMMA, envs)
    buffer.rewards, buffer.values, buffer.episode_starts[1:] = reward, value, terminated[:-1]
    return {"RolloutBuffer": lambda: buffer.compute_returns_and_advantage(last, terminated[-1])}


def _replay(layout: dict[str, Any], capacity: int, n_envs: int, kind: Any = None) -> Any:
    """A buffer, and a call that adds a step of every environment."""
    boxes: Any = {k: spaces.Box(0, 255, shape, dtype) for k, (shape, dtype) in layout.items()}
    obs: Any = cases.observations(layout, n_envs)
    if len(layout) == 1:
        kind, space, obs = kind or buffers.ReplayBuffer, boxes["vector"], obs["vector"]
    else:
        kind, space = buffers.DictReplayBuffer, spaces.Dict(boxes)
    # Telling time limits from terminations would cost it a Python loop over the infos.
    buffer = kind(capacity, space, _ACTION, "cpu", n_envs, handle_timeout_termination=False)
    action, done = cases.floats(n_envs, 1), np.zeros(n_envs, bool)
    return buffer, functools.partial(buffer.add, obs, obs, action, action[:, 0], done, [])


def _sampling(layout: dict[str, Any], kind: Any = None) -> Ways:
    buffer, add = _replay(layout, CAPACITY, 1, kind)
    for _ in range(CAPACITY):
        add()
    return {type(buffer).__name__: lambda: buffer.sample(cases.BATCH)}


def n_step(stack: ExitStack) -> Ways:
    kind = functools.partial(buffers.NStepReplayBuffer, n_steps=cases.N_STEPS)
    return _sampling(cases.VECTOR, kind)


def sample(stack: ExitStack, storage: str, sampler: str) -> Ways:
    return _sampling(ITEM) if (storage, sampler) == ("memory", "uniform") else {}


def fill(stack: ExitStack, storage: str, sampler: str) -> Ways:
    obs, action = cases.observations(ITEM, FILL), cases.floats(FILL, 1)
    space, done = _replay(ITEM, 1, 1)[0].observation_space, np.zeros(FILL, bool)

    def call() -> None:
        buffer = buffers.DictReplayBuffer(CAPACITY, space, _ACTION, "cpu", FILL, False, False)
        buffer.add(obs, obs, action, action[:, 0], done, [])
        buffer.sample(1)

    return {"DictReplayBuffer": call} if (storage, sampler) == ("memory", "uniform") else {}


def add_singly(stack: ExitStack, storage: str) -> Ways:
    return {"DictReplayBuffer": _replay(ITEM, FILL, 1)[1]} if storage == "memory" else {}


def extend(stack: ExitStack, capacity: int) -> Ways:
    buffer, add = _replay(cases.SCALAR, capacity, CAPACITY)
    return {"ReplayBuffer": lambda: (add(), buffer.sample(3))}


def polyak(stack: ExitStack, width: int) -> Ways:
    shape = cases.OBSERVATIONS, cases.ACTIONS, [width] * 3
    pair = [list(torch.nn.Sequential(*torch_layers.create_mlp(*shape)).parameters()) for _ in "ab"]
    return {"polyak_update": lambda: utils.polyak_update(pair[0], pair[1], cases.TAU)}
