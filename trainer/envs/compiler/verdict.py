"""Whether an environment would compile, found out without making machine code."""

from collections.abc import Sequence
from typing import Any

from trainer.envs.compiler import passes
from trainer.envs.compiler.episodes import Episodes, Plan
from trainer.envs.layers import Layers
from trainer.envs.spec import EnvSpec


def verdict(layers: Layers, description: dict[str, Any], info_keys: Sequence[str]) -> list[str]:
    """Lines for the user, about an environment that has been reset. It runs in its process."""
    env = Episodes(layers, None, Plan.of(EnvSpec(description), info_keys), 0)
    try:
        module = passes.translate([env])
    except passes.Blocked as blocked:
        return ["would not compile for NativeVecEnv:", *map(str, blocked.obstacles)]
    return [f"{module.subject} would compile: --vec_env_class=NativeVecEnv", *module.notes]
