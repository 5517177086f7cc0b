"""Evaluate or export a stored run whose settings are known. Commands and Python share this."""

import re
from collections.abc import Mapping
from pathlib import Path

from absl import logging

from trainer.deploy.c_export import to_c
from trainer.deploy.deployed import Exported
from trainer.deploy.game_scoring import score_teams
from trainer.deploy.onnx_export import to_onnx
from trainer.deploy.scoring import Score, score_policy
from trainer.deploy.watching import watched
from trainer.envs.statistics import last_normalizer, of_observations
from trainer.errors import ConfigError
from trainer.networks.policy import Policy
from trainer.run import hardware
from trainer.run.games.matches import TeamPolicy
from trainer.run.settings import Settings
from trainer.run.stored_policy import HeadMaker, Maker, named_makers, read_policy
from trainer.storage.checkpoints import find_checkpoint
from trainer.storage.outputs import write_output
from trainer.storage.team_archives import members_of, of_agent

_NORMALIZER = re.compile(r"(gymnasium[\w.]*[.:])?NormalizeObservation")


def policy_of_run(
    settings: Settings,
    checkpoint: str | int,
    encoder: Maker | None = None,
    head: HeadMaker | None = None,
    agent: str | None = None,
) -> Policy:
    """The run's policy, with `encoder` and `head`, or else with any that its config names."""
    found = find_checkpoint(settings.output_dir or "", checkpoint, ("policy",))
    return read_policy(of_agent(found, agent), *named_makers(settings, encoder, head))


def evaluate_run(
    settings: Settings,
    checkpoint: str | int,
    video: Path | None,
    encoder: Maker | None = None,
    head: HeadMaker | None = None,
    watch: bool = False,
) -> Score:
    """Read the run's policies, move them to the device that the settings give, and score them."""
    if watch and video:
        raise ConfigError("An evaluation is either watched or filmed. Leave one of the two out.")
    settings = watched(settings) if watch else settings
    found = find_checkpoint(settings.output_dir or "", checkpoint, ("policy",))
    makers = named_makers(settings, encoder, head)
    teams = {
        name: TeamPolicy(agents, read_policy(of_agent(found, agents[0]), *makers))
        for name, agents in members_of(found).items()
    }
    policies = [team.policy for team in teams.values()] or [read_policy(found, *makers)]
    hardware.check_device(settings.device)
    accelerator = hardware.choose_accelerator(settings, policies[0].spec)
    for policy in policies:
        policy.to(accelerator.device)
    hardware.set_eager_threads(settings, policies[0])
    if teams:
        return score_teams(teams, settings, accelerator, settings.n_envs, video)
    return score_policy(policies[0], settings, accelerator, settings.n_envs, video)


def export_policy(
    policy: Policy, settings: Settings, unwritten: Mapping[str, str], path: Path
) -> Exported:
    """Write the policy as ONNX or C, by suffix. `unwritten` is what config.gin left out."""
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
            "file's wrapper_statistics metadata, or in a header's first comment.",
            " and ".join(others),
        )
    exported = (to_c if path.suffix.lower() == ".h" else to_onnx)(policy, wrappers)
    write_output(path, exported.data)
    if wrappers:
        logging.warning(
            "The file does not include these wrappers; apply them yourself: %s.",
            ", ".join(wrappers),
        )
    return exported
