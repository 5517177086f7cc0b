"""Choose and start the training and evaluation environments that the settings describe."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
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
from trainer.run.env_hosting import hosted
from trainer.run.offline import info_keys_of
from trainer.run.settings import Settings, without_arguments
from trainer.storage.archives import DamagedError
from trainer.storage.checkpoints import Checkpoint, Checkpoints

_BACKENDS = ("SubprocVecEnv", "ThreadedVecEnv", "DummyVecEnv", "NativeVecEnv", "RayVecEnv")


def no_environment() -> NoReturn:
    raise ConfigError(
        "This run has only a dataset. Name an environment to act in, as with "
        "--config=\"train_rl.env_name = 'Pendulum-v1'\"."
    )


def _needs_none(settings: Settings) -> bool:
    """Whether the run does without an environment.

    An offline algorithm does so without a dataset too, so that it is told to bring one.
    """
    if settings.has_environment:
        return False
    return settings.dataset is not None or getattr(settings.algorithm, "offline", False)


def training_factory(settings: Settings) -> EnvFactory:
    if _needs_none(settings):
        return EnvFactory(no_environment)
    factory = _factory(settings, settings.env_kwargs, settings.wrappers, first_index=0)
    sees_state = getattr(without_arguments(settings.algorithm), "sees_state", False)
    return dataclasses.replace(factory, with_state=sees_state)


def evaluation_factory(settings: Settings, first_index: int) -> EnvFactory:
    if _needs_none(settings):
        return EnvFactory(no_environment)
    kwargs = (settings.env_kwargs or {}) | (settings.eval_env_kwargs or {})
    wrappers = settings.wrappers if settings.eval_wrappers is None else settings.eval_wrappers
    return _factory(settings, kwargs, wrappers, first_index)


def _factory(
    settings: Settings, kwargs: dict | None, wrappers: Sequence[Any], first_index: int
) -> EnvFactory:
    factory = EnvFactory.resolve(
        settings.env_name,
        settings.env_class,
        kwargs,
        wrappers,
        settings.env_index_kwarg,
        first_index,
    )
    if settings.autoreset_mode and not factory.is_vector:
        raise ConfigError(
            f"train_rl.autoreset_mode is for vector environments, and {factory.name} is not one.",
            "train_rl.autoreset_mode",
        )
    one_per_process = settings.one_env_per_process
    if one_per_process is None and factory.is_standard:
        one_per_process = False
    return dataclasses.replace(
        factory,
        autoreset_mode=settings.autoreset_mode,
        one_per_process=one_per_process,
        info_keys=info_keys_of(settings),
    )


def overridden_bindings(settings: Settings) -> list[str]:
    """The bindings that lose to `env_class`, or to arguments given in `env_kwargs`."""
    factory = training_factory(settings)
    lost = []
    if settings.env_name and settings.env_class:
        lost.append("train_rl.env_name")
    if found := factory.configurable():
        given = getattr(factory.source, "kwargs", {}) | factory.arguments(0)
        bound = registry.bindings().get(("", found.selector), {})
        lost += [f"{registry.short_name(found)}.{name}" for name in bound if name in given]
    return lost


def configurables_in_use(settings: Settings) -> list[registry.Key]:
    """The scope and selector of the environment and of each wrapper, wherever they are built."""
    factories = [training_factory(settings)]
    if settings.eval_every:
        factories.append(evaluation_factory(settings, 0))
    scoped = registry.scoped_references()
    keys = []
    for factory in factories:
        if environment := factory.configurable():
            keys.append(("", environment.selector))
        for part in [factory.source, *(wrapper for wrapper, _ in factory.wrappers)]:
            if reference := scoped.get(id(part)):
                keys += [reference.config_key, ("", reference.configurable.selector)]
            elif found := registry.configurable_of(without_arguments(part)):  # type: ignore[arg-type]
                keys.append(("", found.selector))
    return keys


def subject_of(settings: Settings) -> str:
    """The name of the environment, or else of the dataset."""
    if settings.has_only_data:
        return Path(settings.dataset or "").name
    return training_factory(settings).name


def start(
    settings: Settings, factory: EnvFactory, count: int, for_evaluation: bool = False
) -> VecEnv:
    """Start `count` environments on the run's backend."""
    backend = settings.vec_env_class
    name = getattr(without_arguments(backend), "__name__", repr(backend))
    if name not in _BACKENDS and not (isinstance(backend, type) and issubclass(backend, VecEnv)):
        message = f"{name} is not a vector backend.{suggestion(name, _BACKENDS)}"
        raise ConfigError(message, "train_rl.vec_env_class")
    if factory.is_vector:
        backend = VectorAdapter
    elif name == NativeVecEnv.__name__ and for_evaluation:  # Scores come from the real thing.
        backend = SubprocVecEnv
    are_several = count > 1 or (settings.evaluates and not for_evaluation)
    with contextlib.ExitStack() as on_failure:
        envs = on_failure.enter_context(hosted(backend, factory, count, settings, are_several))
        envs.track_info(info_keys_of(settings))
        on_failure.pop_all()
    return envs


def mention_native_version(settings: Settings) -> None:
    factory = training_factory(settings)
    could_switch = settings.vec_env_class is not NativeVecEnv and not info_keys_of(settings)
    if could_switch and has_native_version(factory):
        logging.info(
            "%s has a faster, compiled version: --vec_env_class=NativeVecEnv", factory.name
        )


def stored_spec(output_dir: Path) -> EnvSpec | None:
    """The spec that the run in a folder was trained with, if there is one and it has no teams."""
    checkpoints = Checkpoints(output_dir)
    for name in checkpoints.names():
        with contextlib.suppress(DamagedError):  # which resuming reports
            saved = Checkpoint(checkpoints.path / name).read("policy")
            return EnvSpec(saved["description"]["spec"]) if "description" in saved else None
    return None


def spec_for_acting(found: EnvSpec, trained: EnvSpec) -> EnvSpec:
    """The spec with which a saved policy acts in the environment of `found`, if it can."""
    from_data = trained.description.get(FROM_DATA)
    compare = data_differences if from_data else spec_differences
    if differences := compare(found, trained):
        raise ConfigError(f"The environment does not fit the policy: {' and '.join(differences)}.")
    return found if from_data else trained
