"""Choose and start the training and evaluation environments that the settings describe."""

from typing import Any, NoReturn

from absl import logging

from trainer.config import registry
from trainer.envs.differences import FROM_DATA, data_differences, spec_differences
from trainer.envs.factory import EnvFactory
from trainer.envs.native.backend import NativeVecEnv, has_native_version
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.adapter import VectorAdapter
from trainer.envs.vector.base import VecEnv
from trainer.envs.vector.subproc import SubprocVecEnv
from trainer.errors import ConfigError, suggestion
from trainer.loop.settings import Settings

_BACKENDS = ("SubprocVecEnv", "ThreadedVecEnv", "DummyVecEnv", "NativeVecEnv", "RayVecEnv")


def no_environment() -> NoReturn:
    raise ConfigError(
        "This run has only a dataset. Name an environment to act in, as with "
        "--config=\"train_rl.env_name = 'Pendulum-v1'\"."
    )


def _needs_none(s: Settings) -> bool:
    """Also where an offline algorithm has neither, so that it is told to bring a dataset."""
    return s.has_only_data or (not s.has_environment and getattr(s.algorithm, "offline", False))


def training_factory(s: Settings) -> EnvFactory:
    if _needs_none(s):
        return EnvFactory(no_environment)
    return EnvFactory.resolve(s.env_name, s.env_class, s.env_kwargs, s.wrappers, s.env_index_kwarg)


def evaluation_factory(s: Settings, first_index: int) -> EnvFactory:
    if _needs_none(s):
        return EnvFactory(no_environment)
    kwargs = (s.env_kwargs or {}) | (s.eval_env_kwargs or {})
    wrappers = s.wrappers if s.eval_wrappers is None else s.eval_wrappers
    return EnvFactory.resolve(
        s.env_name, s.env_class, kwargs, wrappers, s.env_index_kwarg, first_index
    )


def overridden_bindings(s: Settings) -> list[str]:
    """Those that lose to `env_class`, or to arguments that the environment is given outright."""
    factory, lost = training_factory(s), ["train_rl.env_name"] * bool(s.env_name and s.env_class)
    if found := factory.configurable():
        given = getattr(factory.source, "kwargs", {}) | factory.arguments(0)
        bound = registry.bindings().get(("", found.selector), {})
        lost += [f"{registry.short_name(found)}.{name}" for name in bound if name in given]
    return lost


def evaluation_count(s: Settings) -> int:
    return min(s.n_eval_envs or s.n_envs, s.eval_episodes)


def start(s: Settings, factory: EnvFactory, count: int, for_evaluation: bool = False) -> VecEnv:
    backend: Any = s.vec_env_class
    name = getattr(getattr(backend, "func", backend), "__name__", repr(backend))
    if name not in _BACKENDS and not (isinstance(backend, type) and issubclass(backend, VecEnv)):
        message = f"{name} is not a vector backend.{suggestion(name, _BACKENDS)}"
        raise ConfigError(message, "train_rl.vec_env_class")
    if factory.is_vector:
        return VectorAdapter(factory, count)
    if name == NativeVecEnv.__name__ and for_evaluation:  # Scores come from the real thing.
        backend = SubprocVecEnv
    return backend(factory, count)


def mention_native_version(s: Settings, factory: EnvFactory) -> None:
    if s.vec_env_class is not NativeVecEnv and has_native_version(factory):
        logging.info(
            "%s has a faster, compiled version: --vec_env_class=NativeVecEnv", factory.name
        )


def spec_for_acting(found: EnvSpec, trained: EnvSpec) -> EnvSpec:
    """The spec with which a saved policy acts in the environment of `found`, if it can."""
    from_data = trained.description.get(FROM_DATA)
    if differences := (data_differences if from_data else spec_differences)(found, trained):
        raise ConfigError(f"The environment does not fit the policy: {' and '.join(differences)}.")
    return found if from_data else trained
