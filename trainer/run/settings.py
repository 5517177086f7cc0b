"""The parameters of `train_rl`. docs/configuration.md explains each."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.clock import Clock
from trainer.algorithms.ppo import PPO
from trainer.config.setting_types import FIXED, Count, CountOrZero, Range, Reference
from trainer.curiosity.base import Curiosity
from trainer.envs.vector.subproc import SubprocVecEnv
from trainer.errors import ConfigError

DEFAULT_TOTAL_STEPS = 500_000
HELD_OUT_LOSS = "loss/held_out"
EnvCount = Annotated[int, Range(1, 65_536)]
ThreadCount = Annotated[int, Range(1, 1024)]
InitPart = Literal["encoder", "body", "head", "critic", "curiosity"]

# A class or function. Callers may also give its name, which is looked up before it gets here.
if TYPE_CHECKING:
    Named = Any
else:
    Named = Reference


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every setting of a run, checked and frozen. An algorithm's own are its attributes."""

    output_dir: str | os.PathLike | None = None
    _: dataclasses.KW_ONLY
    env_name: Annotated[str | None, FIXED] = None
    env_class: Annotated[Named | None, FIXED] = None
    env_kwargs: Annotated[dict | None, FIXED] = None
    env_index_kwarg: Annotated[str | None, FIXED] = None
    unique_env_indices: bool = True
    wrappers: Annotated[Sequence[Any], FIXED] = ()
    info_keys: Annotated[Sequence[str], FIXED] = ()
    vec_env_class: Named = SubprocVecEnv
    one_env_per_process: bool | None = None
    autoreset_mode: Literal["next_step", "same_step", "disabled"] | None = None
    algorithm: Named = PPO
    n_envs: Annotated[EnvCount, FIXED] = 8
    seed: Annotated[CountOrZero, FIXED] = 0

    teams: Annotated[dict | None, FIXED] = None
    fixed_agents: Annotated[dict | None, FIXED] = None
    self_play: Annotated[Any, FIXED] = None

    dataset: str | os.PathLike | None = None  # it may move; a checksum holds its content fixed
    held_out: Annotated[Annotated[float, Range(0, 0.5)] | None, FIXED] = None
    trajectory_dump_dir: str | os.PathLike | None = None

    steps_per_epoch: Count = 16_000
    total_steps: Count | None = None
    n_epochs: Count | None = None
    normalize_observations: Annotated[bool | None, FIXED] = None
    normalize_rewards: Annotated[bool, FIXED] = False
    curiosity: Annotated[Named | None, FIXED] = None

    eval_every: CountOrZero = 5
    eval_episodes: Count = 10
    n_eval_envs: EnvCount | None = None
    eval_env_kwargs: dict | None = None
    eval_wrappers: Sequence[Any] | None = None
    eval_fixed_agents: dict | None = None
    eval_deterministic: bool = True
    eval_max_steps: Count = 100_000
    eval_video: bool = False
    best_metric: str = "eval/episode_return"
    best_mode: Literal["max", "min"] = "max"

    checkpoint_every: Count | None = None
    keep_checkpoints: Count = 2
    restore_envs: bool = True
    init_from: str | os.PathLike | None = None
    init_parts: Sequence[InitPart] | None = None
    callbacks: Sequence[Any] = ()

    accelerate: bool = True
    async_mode: bool = False
    device: str = "auto"
    num_threads: ThreadCount | None = None
    import_paths: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "info_keys", tuple(dict.fromkeys(self.info_keys)))
        if self.has_only_data and self.best_metric == Settings.best_metric:
            object.__setattr__(self, "best_metric", HELD_OUT_LOSS)
            object.__setattr__(self, "best_mode", "min")

    @property
    def has_environment(self) -> bool:
        return bool(self.env_name) or self.env_class is not None

    @property
    def has_only_data(self) -> bool:
        return self.dataset is not None and not self.has_environment

    @property
    def evaluates(self) -> bool:
        """Whether the run plays evaluation episodes."""
        return bool(self.eval_every) and not self.has_only_data

    @property
    def eval_env_count(self) -> int:
        return min(self.n_eval_envs or self.n_envs, self.eval_episodes)

    @property
    def camera_index(self) -> int:
        """The number of the environment that is filmed, after those that train and evaluate."""
        return self.n_envs + self.eval_env_count

    @property
    def algorithm_class(self) -> type[Algorithm]:
        """The class behind `algorithm`. Anything but an algorithm is refused."""
        found = without_arguments(self.algorithm)
        if inspect.isclass(found) and issubclass(found, Algorithm):
            return found
        name = getattr(found, "__name__", found)
        message = f"train_rl.algorithm must be an algorithm such as @PPO or @SAC, not {name}."
        if inspect.isclass(found) and issubclass(found, Curiosity):
            message = f"{name} is a bonus, not an algorithm. Write train_rl.curiosity = @{name}."
        raise ConfigError(message, "train_rl.algorithm")

    def last_step(self, clock: Clock) -> int:
        """The step at which the run will end, going on from where `clock` stands."""
        limits = []
        if self.total_steps:
            limits.append(self.total_steps)
        if self.n_epochs:
            epochs_left = max(self.n_epochs - clock.epoch, 0)
            limits.append(clock.epoch_start + epochs_left * clock.epoch_size)
        return min(limits, default=DEFAULT_TOTAL_STEPS)


def without_arguments(reference: Reference) -> Reference:
    """The class or function itself, where `functools.partial` has given it arguments."""
    return reference.func if isinstance(reference, functools.partial) else reference
