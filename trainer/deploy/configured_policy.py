"""A stored policy together with its run's settings, which `load_policy` does without."""

from pathlib import Path

import gin

from trainer.config import registry
from trainer.config.setting_types import Reference, convert
from trainer.deploy.saved_policy import read_policy
from trainer.deploy.scoring import Score, score_policy
from trainer.networks.policy import Policy
from trainer.run import hardware
from trainer.run.settings import Settings
from trainer.storage.checkpoints import find_checkpoint


def policy_of_run(settings: Settings, checkpoint: str | int) -> Policy:
    """The run's policy, with any encoder that its config names."""
    algorithm = settings.algorithm_class
    bound = gin.get_bindings(algorithm) if registry.configurable_of(algorithm) else {}
    encoder = bound.get("encoder") or algorithm.encoder
    encoder = convert(encoder, Reference | None, f"{algorithm.__name__}.encoder")
    return read_policy(find_checkpoint(settings.output_dir or "", checkpoint, ("policy",)), encoder)


def score_stored_policy(policy: Policy, settings: Settings, video: Path | None) -> Score:
    """Move a policy that was just read to the device that the settings give, and score it."""
    hardware.check_device(settings.device)
    accelerator = hardware.choose_accelerator(settings, policy.spec)
    policy.to(accelerator.device)
    hardware.set_eager_threads(settings, accelerator, policy)
    return score_policy(policy, settings, accelerator, settings.n_envs, video)
