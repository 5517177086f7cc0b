"""Read a run's policy back, from JSON and safetensors alone."""

import functools
import os
from collections.abc import Callable

import torch
from absl import logging
from torch import nn

from trainer.envs.statistics import of_observations
from trainer.errors import ConfigError
from trainer.networks.heads import Head
from trainer.networks.policy import Policy
from trainer.run.critics import Critics, build_critics, describe_undescribed_critics
from trainer.run.process_modes import network_modes
from trainer.run.trained_policy import TrainedPolicy
from trainer.storage.archives import DamagedError
from trainer.storage.checkpoints import Checkpoint, find_checkpoint

Maker = Callable[..., nn.Module]  # a class or function of the user's that makes a module
HeadMaker = Callable[..., Head]


def load_policy(
    output_dir: str | os.PathLike,
    checkpoint: str | int = "last",
    encoder: Maker | None = None,
    head: HeadMaker | None = None,
) -> TrainedPolicy:
    """Load a run's policy, to act with it or to ask it for values and probabilities.

    Nothing that the folder holds is run, so it is safe on someone else's run.

    Args:
        output_dir: The run's folder.
        checkpoint: 'last', 'best' or the number of an epoch.
        encoder: What made the policy's encoder, if that is one of your own.
        head: What made the policy's head, if that is one of your own.
    """
    found = find_checkpoint(output_dir, checkpoint, ("policy",))
    policy = read_policy(found, encoder, head)
    if of_observations(policy.wrapper_statistics):
        logging.warning(
            "This policy was trained behind normalising wrappers. Call its freeze_wrappers(env) "
            "to give your environment's wrappers the same statistics."
        )
    return TrainedPolicy(policy, _critics_on_demand(found, policy, encoder))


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
    return policy.eval().requires_grad_(False)


def _critics_on_demand(
    checkpoint: Checkpoint, policy: Policy, encoder: Maker | None
) -> Callable[[], Critics]:
    """A function that builds the critics when they are first wanted. Acting needs none of them.

    Their weights are read now, because a run that is still training removes old checkpoints.
    """
    saved = checkpoint.read("policy")
    try:
        training = checkpoint.read("training")
    except DamagedError as error:
        problem = f"The critics in {checkpoint.path} cannot be read: {error}."

        def refuse() -> Critics:
            raise ConfigError(problem)

        return refuse

    @functools.cache
    def build() -> Critics:
        description = saved.get("critics")
        if description is None:
            description = describe_undescribed_critics(
                checkpoint.facts["settings"], saved, training
            )
        return build_critics(description, training["algorithm"]["modules"], policy, encoder)

    return build
