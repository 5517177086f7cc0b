"""Read a run's policy back, from JSON and safetensors alone."""

import functools
import os
from collections.abc import Callable

from absl import logging

from trainer.envs.statistics import of_observations
from trainer.errors import ConfigError
from trainer.networks.policy import Policy
from trainer.run.critics import Critics, build_critics, describe_undescribed_critics
from trainer.run.stored_policy import HeadMaker, Maker, read_policy
from trainer.run.trained_policy import TrainedPolicy
from trainer.storage.archives import DamagedError
from trainer.storage.checkpoints import Checkpoint, find_checkpoint
from trainer.storage.team_archives import of_agent


def load_policy(
    output_dir: str | os.PathLike,
    checkpoint: str | int = "last",
    encoder: Maker | None = None,
    head: HeadMaker | None = None,
    *,
    agent: str | None = None,
) -> TrainedPolicy:
    """Load a run's policy, to act with it or to ask it for values and probabilities.

    Nothing that the folder holds is run, so it is safe on someone else's run.

    Args:
        output_dir: The run's folder.
        checkpoint: 'last', 'best' or the number of an epoch.
        encoder: What made the policy's encoder, if that is one of your own.
        head: What made the policy's head, if that is one of your own.
        agent: Whose policy it is, in a run with several agents.
    """
    found = of_agent(find_checkpoint(output_dir, checkpoint, ("policy",)), agent)
    policy = read_policy(found, encoder, head)
    if of_observations(policy.wrapper_statistics):
        logging.warning(
            "This policy was trained behind normalising wrappers. Call its freeze_wrappers(env) "
            "to give your environment's wrappers the same statistics."
        )
    return TrainedPolicy(policy, _critics_on_demand(found, policy, encoder))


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
