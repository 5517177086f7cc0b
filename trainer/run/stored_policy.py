"""Build the policy that a checkpoint describes, from JSON and safetensors alone."""

from collections.abc import Callable

import gin
import torch
from torch import nn

from trainer.config import registry
from trainer.config.setting_types import Reference, convert
from trainer.errors import ConfigError
from trainer.networks.heads import Head
from trainer.networks.policy import Policy
from trainer.run.process_modes import network_modes
from trainer.run.settings import Settings
from trainer.storage.checkpoints import Checkpoint

Maker = Callable[..., nn.Module]  # a class or function of the user's that makes a module
HeadMaker = Callable[..., Head]


@network_modes()
def read_policy(
    checkpoint: Checkpoint, encoder: Maker | None = None, head: HeadMaker | None = None
) -> Policy:
    saved = checkpoint.read("policy")
    with torch.random.fork_rng(devices=[]):  # building draws weights, which we then replace
        policy = Policy.from_description(saved["description"], encoder, head)
    try:
        policy.load_state_dict(saved["weights"])
    except RuntimeError as error:
        part = "encoder or the head" if saved["description"].get("has_own_head") else "encoder"
        raise ConfigError(f"The {part} does not fit the saved weights. {error}") from None
    policy.wrapper_statistics = saved.get("wrapper_statistics", {})
    policy.agent_number = saved.get("agent_number", 0)
    return policy.eval().requires_grad_(False)


def named_makers(
    settings: Settings, encoder: Maker | None = None, head: HeadMaker | None = None
) -> tuple[Maker | None, HeadMaker | None]:
    """`encoder` and `head`, or else any that the config names."""
    algorithm = settings.algorithm_class
    bound = gin.get_bindings(algorithm) if registry.configurable_of(algorithm) else {}
    bound |= getattr(settings.algorithm, "keywords", {})  # of a functools.partial
    named = encoder or bound.get("encoder") or algorithm.encoder
    encoder = convert(named, Reference | None, f"{algorithm.__name__}.encoder")
    named = head or bound.get("head_class") or algorithm.head_class
    head = convert(named, Reference | None, f"{algorithm.__name__}.head_class")
    return encoder, head
