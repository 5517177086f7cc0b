"""Stable-Baselines3 on the Zoo's settings, for the scores that were published with no spread.

Like `benchmarks.scores`, it prints the return of each seed's last policy over 100 fresh episodes.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from minigrid.wrappers import FlatObsWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.published import PUBLISHED

_N_ENVS, _EPISODES = 8, 100


class Task(NamedTuple):
    env: str
    wrapper: Callable[[gymnasium.Env], gymnasium.Env]
    algorithm: Any
    settings: dict[str, Any]


def _hide_velocities(env: gymnasium.Env) -> gymnasium.Env:
    shown = np.array([1, 0, 1, 0], np.float32)
    return gymnasium.wrappers.TransformObservation(env, shown.__mul__, env.observation_space)


def _flatten(env: gymnasium.Env) -> gymnasium.Env:
    """As floats: SB3 stores normalised observations in the space's type, which here is bytes."""
    return gymnasium.wrappers.DtypeObservation(FlatObsWrapper(env), np.float32)


_LSTM = {"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": torch.nn.ReLU}
TASKS = {
    "ppo_cartpole_recurrent": Task(
        "CartPole-v1",
        _hide_velocities,
        RecurrentPPO,
        {"policy": "MlpLstmPolicy", "policy_kwargs": _LSTM | {"ortho_init": False}}
        | {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
        | {"learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": LinearSchedule(0.2, 0, 1)},
    ),
    "ppo_minigrid_doorkey": Task(
        "MiniGrid-DoorKey-5x5-v0",
        _flatten,
        PPO,
        {"policy": "MlpPolicy", "n_steps": 128, "learning_rate": 2.5e-4},
    ),
}


def score(name: str, seed: int) -> str:
    task, published = TASKS[name], PUBLISHED[name]
    assert published
    envs = VecNormalize(make_vec_env(task.env, _N_ENVS, seed, wrapper_class=task.wrapper))
    model = task.algorithm(env=envs, seed=seed, device="cpu", **task.settings)
    model.learn(published.steps)
    fresh = make_vec_env(task.env, 10, 10_000 + 100 * seed, wrapper_class=task.wrapper)
    judged = VecNormalize(fresh, training=False, norm_reward=False)
    judged.obs_rms = envs.obs_rms
    greedy, sampled = (evaluate_policy(model, judged, _EPISODES, x)[0] for x in (True, False))
    return f"{greedy:.4g}, or {sampled:.4g} with sampled actions"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores_sb3", description=__doc__)
    parser.add_argument("config", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for seed in options.seeds:
        print(f"{options.config}, seed {seed}: {score(options.config, seed)}", flush=True)


if __name__ == "__main__":
    main()
