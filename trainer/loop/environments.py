"""Choose and start the training and evaluation environments that the settings describe."""

from typing import Any, NoReturn

import numpy as np
from absl import logging

from trainer.envs.factory import EnvFactory
from trainer.envs.native.backend import NativeVecEnv, has_native_version
from trainer.envs.spaces import Leaf
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.adapter import VectorAdapter
from trainer.envs.vector.base import VecEnv
from trainer.envs.vector.subproc import SubprocVecEnv
from trainer.loop.settings import Settings
from trainer.run.config import registry
from trainer.run.errors import ConfigError, suggestion

_BACKENDS = ("SubprocVecEnv", "ThreadedVecEnv", "DummyVecEnv", "NativeVecEnv", "RayVecEnv")

FROM_DATA = "from_data"  # marks the description of a spec that no environment gave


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


def spec_differences(found: EnvSpec, expected: EnvSpec) -> list[str]:
    """Shapes and kinds must agree. The bounds of observations need not."""
    differences = []
    sizes = [
        [
            (leaf.name, leaf.shape, leaf.counts if leaf.kind == "discrete" else 0)
            for leaf in spec.observations
        ]
        for spec in (found, expected)
    ]
    if sizes[0] != sizes[1]:
        differences.append(
            f"observations are {found.observation_space}, not {expected.observation_space}"
        )
    if found.description["action"] != expected.description["action"]:
        differences.append(f"actions are {found.action_space}, not {expected.action_space}")
    if found.masked != expected.masked:
        differences.append(f"there are {'' if found.masked else 'no '}action masks")
    return differences


def spec_for_acting(found: EnvSpec, trained: EnvSpec) -> EnvSpec:
    """The spec with which a saved policy acts in the environment of `found`, if it can."""
    from_data = trained.description.get(FROM_DATA)
    if differences := (data_differences if from_data else spec_differences)(found, trained):
        raise ConfigError(f"The environment does not fit the policy: {' and '.join(differences)}.")
    return found if from_data else trained


def data_differences(found: EnvSpec, from_data: EnvSpec) -> list[str]:
    """Data shows neither the limits of a space, nor whether a single number has an axis."""
    differences = []
    sizes = [
        {leaf.name: leaf.shape if leaf.size > 1 else () for leaf in spec.observations}
        for spec in (found, from_data)
    ]
    spaces = {leaf.name: leaf for leaf in found.observations}
    if sizes[0] != sizes[1] or not all(
        (seen.high <= spaces[seen.name].high).all()
        for seen in from_data.observations
        if seen.kind == spaces[seen.name].kind == "discrete"
    ):
        differences.append(
            f"observations are {found.observation_space}, not {from_data.observation_space}"
        )
    if found.action_layout() != from_data.action_layout() or not all(
        map(_lies_within, from_data.actions, found.actions)
    ):
        differences.append(f"actions are {found.action_space}, not {from_data.action_space}")
    elif found.masked and found.choices != from_data.choices:
        differences.append(f"masks are for {found.action_space}, not {from_data.action_space}")
    if from_data.masked and not found.masked:
        differences.append("there are no action masks")
    return differences


def _lies_within(inner: Leaf, outer: Leaf) -> bool:
    if (inner.name, inner.kind, inner.size) != (outer.name, outer.kind, outer.size):
        return False
    bounds = inner.low, inner.high, outer.low, outer.high
    low, high, least, most = (bound.ravel().astype(np.float32) for bound in bounds)
    # A packed discrete action counts from its space's start.
    starts_inside = low == least if inner.kind == "discrete" else low >= least
    return bool((starts_inside & (high <= most)).all())
