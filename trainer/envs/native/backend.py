"""`NativeVecEnv`: the compiled implementation of an environment, where there is one."""

import gin

from trainer.envs.factory import EnvFactory
from trainer.envs.native import classic
from trainer.envs.native.libraries import AleVector, EnvPool
from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
def NativeVecEnv(factory: EnvFactory, n_envs: int) -> VecEnv:
    """The vector backend that steps a compiled version of the environment.

    That is our own for classic control, ale-py's for Atari, and envpool's for whatever else it has.
    It draws other episodes than the other backends, and takes no wrappers or arguments of the
    user's. Choose it with `train_rl.vec_env_class = @NativeVecEnv`.
    """
    if classic.serves(factory):
        return classic.ClassicControl(factory, n_envs)
    for backend in (AleVector, EnvPool):
        if backend.serves(factory):
            return backend(factory, n_envs)
    raise ConfigError(
        f"NativeVecEnv has no version of {factory.name} with these arguments and wrappers. Without "
        f"any, it serves {', '.join(classic.TASKS)}, and envpool's tasks after pip install "
        "'rl-trainer[envpool]'; with wrappers = [@Atari], Atari games. Use SubprocVecEnv.",
        "train_rl.vec_env_class",
    )


def has_native_version(factory: EnvFactory) -> bool:
    """Whether we or ale-py have a compiled version. Importing envpool to ask takes seconds."""
    return classic.serves(factory) or AleVector.serves(factory)
