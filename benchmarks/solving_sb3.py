"""Stable-Baselines3's PPO or SAC on the Zoo's settings, until an evaluation reaches the target."""

import json
import sys
import time
from typing import Any

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.solving import EPISODES, TASKS, Task

# From the RL Baselines3 Zoo's `hyperparams/`: algorithm, environments, steps, normalised, the rest.
_ZOO: dict[str, tuple[Any, int, int, bool, dict[str, Any]]] = {
    "CartPole-v1": (
        PPO,
        8,
        100_000,
        False,
        {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
        | {"learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": LinearSchedule(0.2, 0, 1)},
    ),
    "Acrobot-v1": (PPO, 16, 1_000_000, True, {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}),
    "Pendulum-v1": (
        PPO,
        4,
        100_000,
        False,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
        | {"use_sde": True, "sde_sample_freq": 4},
    ),
    "LunarLander-v3": (
        PPO,
        16,
        1_000_000,
        False,
        {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
    "HalfCheetah-v5": (SAC, 1, 1_000_000, False, {"learning_starts": 10_000}),
}


def _envs(task: Task, count: int, seed: int) -> VecEnv:
    """By default SB3 asks for pictures, and LunarLander then simulates its exhaust too."""
    return make_vec_env(task.env, count, seed, env_kwargs={"render_mode": None})


class _Judge(BaseCallback):
    """Evaluates between an update and the next rollout, and keeps count of the time it takes."""

    def __init__(self, task: Task, seed: int) -> None:
        super().__init__()
        self.task, self.seed, self.due = task, seed, task.every
        self.result = {"steps": 0.0, "reached": False, "eval_seconds": 0.0}

    def _on_rollout_start(self) -> None:
        if (steps := self.model.num_timesteps) < self.due or self.result["reached"]:
            return
        started = time.perf_counter()
        envs = _envs(self.task, EPISODES, 10_000 + 100 * self.seed)
        if trained := self.model.get_vec_normalize_env():
            envs = VecNormalize(envs, training=False, norm_reward=False)
            envs.obs_rms = trained.obs_rms
        score: Any = evaluate_policy(self.model, envs, EPISODES)[0]
        self.due = steps + self.task.every
        self.result |= {"steps": steps, "reached": bool(score >= self.task.target)}
        self.result["eval_seconds"] += time.perf_counter() - started
        print(f"{steps:,} steps, {time.process_time():.0f} s of CPU: {score:.0f}", file=sys.stderr)

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return not self.result["reached"]


def main(name: str, seed: int, folder: str) -> None:
    task = TASKS[name]
    algorithm, n_envs, steps, is_normalized, settings = _ZOO[task.env]
    torch.set_num_threads(1)
    envs = _envs(task, n_envs, seed)
    if is_normalized:
        envs = VecNormalize(envs)
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **settings)
    model.learn(steps, judge := _Judge(task, seed)).save(f"{folder}/model")
    print(json.dumps(judge.result))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
