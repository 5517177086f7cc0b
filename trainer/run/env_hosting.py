"""Start a vector backend so that it disturbs neither the trainer's process nor another run."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from absl import logging

from trainer.envs.factory import EnvFactory
from trainer.envs.native.backend import NativeVecEnv
from trainer.envs.vector import isolation, trial_worker
from trainer.envs.vector.base import VecEnv
from trainer.envs.vector.grouped import DummyVecEnv, ThreadedVecEnv
from trainer.errors import ConfigError
from trainer.run import generators
from trainer.run.process_modes import UsersSide, users_side
from trainer.run.settings import Settings, without_arguments
from trainer.system.numbering import claimed_numbers
from trainer.system.seeds import derive_seed

_IN_OTHER_PROCESSES = ("SubprocVecEnv", "RayVecEnv")


def hosted(
    backend: Callable[[EnvFactory, int], VecEnv],
    factory: EnvFactory,
    count: int,
    settings: Settings,
    are_several: bool = False,
) -> VecEnv:
    """`backend(factory, count)`, with its own numbers, and on the users' side if it runs here.

    If there `are_several` environments, counting evaluation's, they may not disturb each other.
    """
    with contextlib.ExitStack() as held:
        if factory.index_kwarg and settings.unique_env_indices:
            factory = _with_free_numbers(factory, count, held)
        if are_several:
            factory = _cleared_for(without_arguments(backend), factory)
        if _runs_users_code_here(backend, factory):
            envs = _on_users_side(backend, factory, count, settings)
        else:
            envs = backend(factory, count)
        held.callback(envs.close)
        envs.close = held.pop_all().close  # type: ignore[method-assign]
    return envs


def _with_free_numbers(factory: EnvFactory, count: int, held: contextlib.ExitStack) -> EnvFactory:
    """The factory, numbering past the simulator's other environments from this working folder."""
    purpose = f"{os.getcwd()} {_package_of(factory)}"
    try:
        first = held.enter_context(claimed_numbers(purpose, count, factory.first_index))
    except OSError as error:
        raise ConfigError(
            f"The numbers for {factory.index_kwarg} cannot be reserved ({error}). Set TMPDIR to a "
            "folder that can be written, or train_rl.unique_env_indices = False."
        ) from None
    if first != factory.first_index:
        logging.info(
            "Another run holds the usual numbers, so these environments get %s = %d to %d.",
            factory.index_kwarg,
            first,
            first + count - 1,
        )
    return dataclasses.replace(factory, first_index=first)


def _cleared_for(backend: Any, factory: EnvFactory) -> EnvFactory:
    """The factory, once it is known that a backend which puts all in this process may do so."""
    if not (isinstance(backend, type) and issubclass(backend, DummyVecEnv | ThreadedVecEnv)):
        return factory
    one_per_process = factory.one_per_process
    if one_per_process is None:
        with generators.seeded(0), users_side():
            threaded = issubclass(backend, ThreadedVecEnv)
            one_per_process = trial_worker.disturb_each_other(factory, threaded)
    if one_per_process:
        raise isolation.refusal(
            factory,
            f"{backend.__name__} keeps all environments in one process, evaluation's too",
            "Use SubprocVecEnv, or set train_rl.n_envs = 1 and train_rl.eval_every = 0.",
        )
    return dataclasses.replace(factory, one_per_process=False)


def _package_of(factory: EnvFactory) -> str:
    """The top-level package or module that defines the environment."""
    source: Any = factory.source
    creator = without_arguments(source.entry_point if factory.is_registered else source)
    module = creator if isinstance(creator, str) else getattr(creator, "__module__", "")
    return module.partition(":")[0].partition(".")[0]


def _runs_users_code_here(backend: Any, factory: EnvFactory) -> bool:
    """Whether code that may change the process runs in it. Gymnasium's own environments do not."""
    if getattr(without_arguments(backend), "__name__", "") in _IN_OTHER_PROCESSES:
        return False
    is_gymnasiums = factory.is_registered and _package_of(factory) == "gymnasium"
    return not is_gymnasiums or bool(factory.wrappers)


def _on_users_side(backend: Any, factory: EnvFactory, count: int, settings: Settings) -> VecEnv:
    """A backend that is made on the users' side, and all of whose methods are called there."""
    side = users_side()
    with side:
        envs = backend(factory, count)
    step, run_python = envs.step, envs.run_python
    for name, _ in inspect.getmembers(type(envs), inspect.isfunction):
        if not name.startswith("_"):
            setattr(envs, name, _within(side, getattr(envs, name)))
    if without_arguments(backend) is NativeVecEnv:
        envs.step = step  # It is compiled, and takes less time than changing sides.
        if settings.async_mode:
            envs.run_python = _beside_learning(side, run_python, factory.name)
    elif settings.async_mode:
        envs.step = _beside_learning(side, step, factory.name)
    return envs


def _within(side: UsersSide, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with side:
            return method(*args, **kwargs)

    return call


def _beside_learning(side: UsersSide, step: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`step`, while another thread learns. That keeps torch's default dtype and its generator."""
    reseeded = 0

    def call(action: Any) -> Any:
        nonlocal reseeded
        if side.modes["dtype"] != torch.float32:
            raise ConfigError(
                f"{name} needs {side.modes['dtype']} as torch's default dtype, which it cannot "
                "have while the trainer learns in the same process. Use SubprocVecEnv, or leave "
                "out --async_mode.",
                "train_rl.async_mode",
            )
        seed = torch.initial_seed()
        with UsersSide(side.modes) as without_generator:
            result = step(action)
        side.modes = without_generator.modes
        if torch.initial_seed() != seed:
            reseeded += 1
            torch.manual_seed(derive_seed(seed, reseeded))
        return result

    return call
