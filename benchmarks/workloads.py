"""The speed workloads. Settings have Stable-Baselines3's names, so both sides get the same ones."""

from typing import Any, NamedTuple


class Workload(NamedTuple):
    env: str
    n_envs: int
    algorithm: str
    settings: dict[str, Any]
    hidden_sizes: tuple[int, ...]
    chunk: int  # environment steps between readings of the clock; whole rollouts
    backends: tuple[str, ...] = ("SubprocVecEnv",)

    @property
    def is_atari(self) -> bool:
        return "NoFrameskip" in self.env


def _ppo(
    env: str, n_envs: int, n_steps: int, batch: int, passes: int, native: bool = False
) -> Workload:
    settings = {"n_steps": n_steps, "batch_size": batch, "n_epochs": passes}
    backends = ("SubprocVecEnv", "NativeVecEnv")[: 1 + native]
    return Workload(env, n_envs, "PPO", settings, (64, 64), n_envs * n_steps, backends)


def _continuous(algorithm: str, env: str, width: int, batch: int) -> Workload:
    return Workload(
        env, 1, algorithm, {"batch_size": batch, "learning_starts": 100}, (width, width), 200
    )


_DQN = {"batch_size": 64, "train_freq": 256, "gradient_steps": 128, "learning_starts": 100}

WORKLOADS = {
    "trax_epoch": _ppo("Acrobot-v1", 32, 500, 16_000, 32, native=True),
    "ppo_acrobot": _ppo("Acrobot-v1", 32, 128, 256, 4, native=True),
    "ppo_cartpole": _ppo("CartPole-v1", 8, 256, 64, 10),
    "ppo_pendulum": _ppo("Pendulum-v1", 4, 1024, 256, 2, native=True),
    "ppo_hopper": _ppo("Hopper-v5", 16, 128, 64, 10),
    "ppo_pong": _ppo("PongNoFrameskip-v4", 8, 128, 256, 4, native=True)._replace(hidden_sizes=()),
    "dqn_cartpole": Workload("CartPole-v1", 1, "DQN", _DQN, (256, 256), 1024),
    "sac_pendulum": _continuous("SAC", "Pendulum-v1", 64, 100),
    "sac_hopper": _continuous("SAC", "Hopper-v5", 256, 256),
    "td3_hopper": _continuous("TD3", "Hopper-v5", 256, 256),
}
