"""Evaluate or export a stored run whose settings are known. Commands and Python share this."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import gin
from absl import logging

from trainer.config import registry
from trainer.config.setting_types import Reference, convert
from trainer.deploy.onnx_export import to_onnx
from trainer.deploy.saved_policy import HeadMaker, Maker, read_policy
from trainer.deploy.scoring import Score, score_policy
from trainer.envs.statistics import last_normalizer, of_observations
from trainer.networks.policy import Policy
from trainer.run import hardware
from trainer.run.settings import Settings
from trainer.storage.checkpoints import find_checkpoint
from trainer.storage.outputs import write_output

if TYPE_CHECKING:
    from onnx import ModelProto

_NORMALIZER = re.compile(r"(gymnasium[\w.]*[.:])?NormalizeObservation")


def policy_of_run(
    settings: Settings,
    checkpoint: str | int,
    encoder: Maker | None = None,
    head: HeadMaker | None = None,
) -> Policy:
    """The run's policy, with `encoder` and `head`, or else with any that its config names."""
    algorithm = settings.algorithm_class
    bound = gin.get_bindings(algorithm) if registry.configurable_of(algorithm) else {}
    named = encoder or bound.get("encoder") or algorithm.encoder
    encoder = convert(named, Reference | None, f"{algorithm.__name__}.encoder")
    named = head or bound.get("head_class") or algorithm.head_class
    head = convert(named, Reference | None, f"{algorithm.__name__}.head_class")
    found = find_checkpoint(settings.output_dir or "", checkpoint, ("policy",))
    return read_policy(found, encoder, head)


def evaluate_policy(policy: Policy, settings: Settings, video: Path | None) -> Score:
    """Move a policy that was just read to the device that the settings give, and score it."""
    hardware.check_device(settings.device)
    accelerator = hardware.choose_accelerator(settings, policy.spec)
    policy.to(accelerator.device)
    hardware.set_eager_threads(settings, policy)
    return score_policy(policy, settings, accelerator, settings.n_envs, video)


def export_policy(
    policy: Policy, settings: Settings, unwritten: Mapping[str, str], path: Path
) -> "ModelProto":
    """Write the policy as ONNX, and return the model. `unwritten` is what config.gin left out."""
    wrappers = []
    for item in settings.wrappers:
        wrapper = item[0] if isinstance(item, tuple | list) else item
        wrappers.append(getattr(wrapper, "__name__", str(wrapper)))
    if "train_rl.wrappers" in unwritten:
        wrappers.append(unwritten["train_rl.wrappers"])
    statistics = policy.wrapper_statistics
    if included := last_normalizer(statistics):
        logging.warning("The file includes NormalizeObservation, frozen. Leave that wrapper out.")
        places = [i for i, name in enumerate(wrappers) if _NORMALIZER.fullmatch(name)]
        if places:  # or else the environment's own maker applies it
            del wrappers[places[-1]]
    if others := [
        name for name in sorted(of_observations(statistics)) if statistics[name] is not included
    ]:
        logging.warning(
            "The wrappers' %s cannot be part of the model. Freeze them at the values in the "
            "file's wrapper_statistics metadata.",
            " and ".join(others),
        )
    model = to_onnx(policy, wrappers)
    write_output(path, model.SerializeToString())
    if wrappers:
        logging.warning(
            "The file does not include these wrappers; apply them yourself: %s.",
            ", ".join(wrappers),
        )
    return model
