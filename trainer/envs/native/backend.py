"""`NativeVecEnv`: an environment in machine code, compiled by us or by its suite."""

import gin

from trainer.envs.factory import EnvFactory
from trainer.envs.native.libraries import AleVector, EnvPool
from trainer.envs.vector.base import VecEnv

_CLASSIC_CONTROL = "gymnasium.envs.classic_control"
_IN_PYTHON = (_CLASSIC_CONTROL, "gymnasium.envs.toy_text", "trainer.")
# Besides the standard suites, the packages whose simulators envpool has its own versions of.
_ALSO_IN_ENVPOOL = ("gymnasium_robotics.", "highway_env.", "metaworld", "myosuite.")
# Envpool's has other observations, so its stored runs need it.
_OTHER_IN_ENVPOOL = "gymnasium.envs.toy_text.blackjack"


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
def NativeVecEnv(factory: EnvFactory, n_envs: int) -> VecEnv:
    """The vector backend that compiles the environment's own Python to machine code.

    It takes the class as it is, with its arguments and wrappers, and plays the same episodes as
    the other backends. What it cannot compile, it lists with file and line. Atari games use
    ale-py's vector environment, and other simulators of the standard suites envpool's. Choose it
    with `train_rl.vec_env_class = @NativeVecEnv`.
    """
    if AleVector.serves(factory):
        return AleVector(factory, n_envs)
    if is_simulator(factory) and EnvPool.serves(factory):
        return EnvPool(factory, n_envs)
    # The compiler is imported late, so that other backends do not wait for it.
    from trainer.envs.compiler.vec_env import CompiledVecEnv
    from trainer.envs.native.classic import TASKS, ClassicControl

    is_classic = factory.is_registered and factory.name in TASKS
    return (ClassicControl if is_classic else CompiledVecEnv)(factory, n_envs)


def _entry_point(factory: EnvFactory) -> str:
    """The module of a registered environment, and perhaps its name there."""
    found = getattr(factory.source, "entry_point", "")
    return found if isinstance(found, str) else getattr(found, "__module__", "")


def is_simulator(factory: EnvFactory) -> bool:
    """Whether it is a task of a known suite that is more than plain Python."""
    entry_point = _entry_point(factory)
    if entry_point.startswith(_OTHER_IN_ENVPOOL):
        return True
    is_known = factory.is_standard or entry_point.startswith(_ALSO_IN_ENVPOOL)
    return factory.is_registered and is_known and not entry_point.startswith(_IN_PYTHON)


def has_native_version(factory: EnvFactory) -> bool:
    """Whether it is known, without trying, that `NativeVecEnv` serves the environment."""
    is_classic = _entry_point(factory).startswith(_CLASSIC_CONTROL)
    return (is_classic and not (factory.wrappers or factory.kwargs)) or AleVector.serves(factory)
