"""The parameters of `train_rl`. docs/configuration.md explains each."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from trainer.algorithms.ppo import PPO
from trainer.config.setting_types import FIXED, Count, CountOrZero, Range, Reference
from trainer.envs.vector.subproc import SubprocVecEnv

DEFAULT_TOTAL_STEPS = 500_000
HELD_OUT_LOSS = "loss/held_out"
EnvCount = Annotated[int, Range(1, 65_536)]


@dataclasses.dataclass
class Settings:
    output_dir: str | os.PathLike | None = None
    _: dataclasses.KW_ONLY
    env_name: Annotated[str | None, FIXED] = None
    env_class: Annotated[Reference | None, FIXED] = None
    env_kwargs: Annotated[dict | None, FIXED] = None
    env_index_kwarg: Annotated[str | None, FIXED] = None
    wrappers: Annotated[Sequence[Any], FIXED] = ()
    vec_env_class: Reference = SubprocVecEnv
    algorithm: Reference = PPO
    n_envs: Annotated[EnvCount, FIXED] = 8
    seed: Annotated[CountOrZero, FIXED] = 0

    dataset: str | os.PathLike | None = None  # it may move; a checksum holds its content fixed
    held_out: Annotated[Annotated[float, Range(0, 0.5)] | None, FIXED] = None
    trajectory_dump_dir: str | os.PathLike | None = None

    steps_per_epoch: Count = 16_000
    total_steps: Count | None = None
    n_epochs: Count | None = None
    normalize_observations: Annotated[bool | None, FIXED] = None
    normalize_rewards: Annotated[bool, FIXED] = False
    curiosity: Annotated[Reference | None, FIXED] = None

    eval_every: CountOrZero = 5
    eval_episodes: Count = 10
    n_eval_envs: EnvCount | None = None
    eval_env_kwargs: dict | None = None
    eval_wrappers: Sequence[Any] | None = None
    eval_deterministic: bool = True
    eval_max_steps: Count = 100_000
    eval_video: bool = False
    best_metric: str = "eval/episode_return"
    best_mode: Literal["max", "min"] = "max"

    checkpoint_every: Count | None = None
    keep_checkpoints: Count = 2
    restore_envs: bool = True
    init_from: str | os.PathLike | None = None
    callbacks: Sequence[Any] = ()

    accelerate: bool = True
    async_mode: bool = False
    device: str = "auto"
    num_threads: Count | None = None
    import_paths: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.has_only_data and self.best_metric == Settings.best_metric:
            self.best_metric, self.best_mode = HELD_OUT_LOSS, "min"

    @property
    def has_environment(self) -> bool:
        return bool(self.env_name) or self.env_class is not None

    @property
    def has_only_data(self) -> bool:
        return self.dataset is not None and not self.has_environment
