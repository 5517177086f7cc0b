"""The speed workloads. Settings have Stable-Baselines3's names, so all sides get the same ones."""

import math
from typing import Any, NamedTuple

DEFAULT, NATIVE = "SubprocVecEnv", "NativeVecEnv"
NATIVE_SUFFIX = "/native"  # of a row's name
LIKE_FOR_LIKE_PEERS = ("sb3", "sbx", "rltools")  # They step the same environments as we do.


class Workload(NamedTuple):
    env: str  # an id in Gymnasium's registry, or "module:Class"
    n_envs: int
    algorithm: str
    settings: dict[str, Any]
    hidden_sizes: tuple[int, ...]
    chunk: int  # a peer's environment steps between readings of the clock; whole rollouts
    epoch: int  # and ours, which writes its logs each time
    backends: tuple[str, ...] = (DEFAULT,)
    native_peers: tuple[str, ...] = ("rejax",)  # what our native row is set against
    native_epoch: int | None = None  # if that row's differs

    @property
    def is_registered(self) -> bool:
        return ":" not in self.env

    @property
    def is_atari(self) -> bool:
        return "NoFrameskip" in self.env

    @property
    def updates_per_step(self) -> float:
        s = self.settings
        if self.algorithm == "PPO":
            rollout = self.n_envs * s["n_steps"]
            return s["n_epochs"] * math.ceil(rollout / s["batch_size"]) / rollout
        return s["gradient_steps"] / (s["train_freq"] * self.n_envs)

    def rows(self, name: str) -> dict[str, str]:
        """The name of a row for each of our backends."""
        return {name + NATIVE_SUFFIX * (backend == NATIVE): backend for backend in self.backends}

    def peers(self, backend: str) -> tuple[str, ...]:
        """The peers in the row of one of our backends."""
        return self.native_peers if backend == NATIVE else LIKE_FOR_LIKE_PEERS

    def steps_per_epoch(self, backend: str) -> int:
        """The length of our epoch on a backend."""
        if backend == NATIVE and self.native_epoch:
            return self.native_epoch
        return self.epoch


def ppo(
    env: str, n_envs: int, n_steps: int, batch: int, passes: int, native: bool = False
) -> Workload:
    settings = {"n_steps": n_steps, "batch_size": batch, "n_epochs": passes}
    rollout, backends = n_envs * n_steps, (DEFAULT, NATIVE)[: 1 + native]
    return Workload(env, n_envs, "PPO", settings, (64, 64), rollout, max(rollout, 8192), backends)


def _replay(batch: int, train_freq: int = 1, updates: int = 1) -> dict[str, Any]:
    sizes = {"batch_size": batch, "train_freq": train_freq, "gradient_steps": updates}
    return sizes | {"learning_starts": 100, "buffer_size": 1_000_000}


# At its final rate throughout: a peer skips the network when it explores.
_DQN = _replay(64, 256, 128) | {"exploration_initial_eps": 0.05, "target_update_interval": 10_000}

WORKLOADS = {
    "trax_epoch": ppo("Acrobot-v1", 32, 500, 16_000, 32, native=True)._replace(
        native_peers=("rejax", "sb3")
    ),
    "ppo_acrobot": ppo("Acrobot-v1", 32, 128, 256, 4, native=True),
    "ppo_cartpole": ppo("CartPole-v1", 8, 256, 64, 10, native=True)._replace(native_epoch=32_768),
    "ppo_pendulum": ppo("Pendulum-v1", 4, 1024, 256, 2, native=True),
    "ppo_hopper": ppo("Hopper-v5", 16, 128, 64, 10)._replace(epoch=4096),
    "ppo_pong": ppo("PongNoFrameskip-v4", 8, 128, 256, 4, native=True)._replace(
        hidden_sizes=(), epoch=1024, native_peers=("sb3",)
    ),
    "ppo_wide": ppo("CartPole-v1", 1024, 32, 2048, 1)._replace(backends=(NATIVE,), epoch=262_144),
    "ppo_own": ppo("examples.inventory:Inventory", 256, 64, 1024, 2)._replace(
        backends=(NATIVE,), epoch=131_072, native_peers=("sb3",)
    ),
    "dqn_cartpole": Workload("CartPole-v1", 1, "DQN", _DQN, (256, 256), 256, 1024),
    "sac_pendulum": Workload("Pendulum-v1", 1, "SAC", _replay(100), (64, 64), 50, 1000),
    "sac_hopper": Workload("Hopper-v5", 1, "SAC", _replay(256), (256, 256), 20, 150),
    "td3_hopper": Workload("Hopper-v5", 1, "TD3", _replay(256), (256, 256), 20, 150),
}

GPU_WORKLOADS = {
    "ppo_pong": WORKLOADS["ppo_pong"],
    "wide_sac": Workload("Hopper-v5", 1, "SAC", _replay(512), (1024, 1024), 10, 10),
    "large_ppo": ppo("Pendulum-v1", 64, 64, 1024, 4)._replace(hidden_sizes=(512,) * 3, epoch=4096),
}
