"""A stored policy for a command, which unlike `load_policy` has the run's gin config to hand."""

import gin

from trainer.config import registry
from trainer.config.setting_types import Reference, convert
from trainer.loop.parts import algorithm_class
from trainer.loop.saved_policy import find_checkpoint, read_policy
from trainer.loop.settings import Settings
from trainer.networks.policy import Policy


def policy_of_run(s: Settings, which: str) -> Policy:
    algorithm = algorithm_class(s)
    bound = gin.get_bindings(algorithm) if registry.configurable_of(algorithm) else {}
    encoder = bound.get("encoder") or getattr(algorithm, "encoder", None)
    encoder = convert(encoder, Reference | None, f"{algorithm.__name__}.encoder")
    return read_policy(find_checkpoint(s.output_dir or "", which, ("policy",)), encoder)
