"""`init_from`: begin a new run with another's weights, or with some parts of them."""

from collections.abc import Callable, Sequence
from typing import Any

from absl import logging
from torch import nn

from trainer.envs.spec import EnvSpec
from trainer.envs.statistics import Statistics
from trainer.errors import ConfigError
from trainer.networks.base_optimizer import BaseOptimizer
from trainer.networks.encoders import Features
from trainer.networks.memory import Memory
from trainer.networks.policy import Policy
from trainer.networks.target import Target
from trainer.run import fit
from trainer.run.agent import Agent
from trainer.run.settings import Settings
from trainer.storage.checkpoints import find_checkpoint
from trainer.storage.team_archives import members_of, of_agent

_SETTING = "train_rl.init_parts"


def start_from(agent: Agent, settings: Settings, team: Sequence[str] = ()) -> None:
    """Take any weights and normalisers that the settings name. Optimisers start afresh.

    With several agents, `team` names those that it learns for.
    """
    other_run, parts = settings.init_from, settings.init_parts
    if parts is not None:
        _check_parts(settings)
    takes_bonus = parts is None or "curiosity" in parts
    agent.bonus.begin(other_run if takes_bonus else None, is_required=parts is not None)
    if not other_run:
        return
    checkpoint = find_checkpoint(other_run, "last", ("policy", "training"))
    if (teams := members_of(checkpoint)) and list(team) not in teams.values():
        lack = f"no team of {', '.join(team)}" if team else "several agents, and this run has one"
        raise ConfigError(f"--init_from={other_run} has {lack}. Its teams are {teams}.")
    checkpoint = of_agent(checkpoint, team[0] if teams else None)
    source = _Source(agent, other_run, checkpoint.read("policy"), checkpoint.read("training"))
    if parts is None:
        source.take_everything()
        logging.info("Starting from the weights of %s.", checkpoint.path)
    else:
        source.take(parts)
        logging.info("Starting from the %s of %s.", " and ".join(parts), checkpoint.path)


def wrapper_statistics_to_take(settings: Settings) -> Statistics:
    """What the other run's normalising wrappers had measured. It goes with its encoder."""
    parts = settings.init_parts
    if not settings.init_from or (parts is not None and "encoder" not in parts):
        return {}
    checkpoint = find_checkpoint(settings.init_from, "last", ("policy", "training"))
    any_agent = next((agents[0] for agents in members_of(checkpoint).values()), None)
    return of_agent(checkpoint, any_agent).read("policy").get("wrapper_statistics", {})


def _check_parts(settings: Settings) -> None:
    if not settings.init_from:
        raise ConfigError(f"{_SETTING} needs a run to take them from: --init_from=RUN.", _SETTING)
    if not settings.init_parts:
        raise ConfigError(f"{_SETTING} is empty. Name some, or leave it None for all.", _SETTING)
    if "curiosity" in settings.init_parts and settings.curiosity is None:
        raise ConfigError(f"{_SETTING} has 'curiosity', but this run has no bonus.", _SETTING)


class _Source:
    """Another run's checkpoint, from which an agent takes what fits."""

    def __init__(
        self, agent: Agent, name: object, policy_archive: dict[str, Any], training: dict[str, Any]
    ) -> None:
        self._agent = agent
        self._algorithm = agent.algorithm
        self._policy = agent.algorithm.collecting_policy  # Another is a target of this one.
        self._name = name
        self._saved = policy_archive
        self._training = training

    def take_everything(self) -> None:
        """Take the policy, which must fit, and each other network that does."""
        differences = fit.policy_differences(self._policy, self._saved)
        fit.require_fit(differences, f"--init_from={self._name} does not fit")
        self._agent.algorithm_state.load_weights(self._training["algorithm"])
        self._policy.load_state_dict(self._saved["weights"])  # if another one collected there
        self._agent.normalization.load_observation_statistics(self._training["normalization"])
        self._agent.normalization.load_reward_statistics(self._training["normalization"])

    def take(self, parts: Any) -> None:
        """Take these parts, each of which must fit. Target networks then copy their sources."""
        takers: dict[str, Callable[[], None]] = {
            "encoder": self._take_encoder,
            "body": self._take_body,
            "head": self._take_head,
            "critic": self._take_critic,
        }
        if not self._algorithm.has_separable_parts and {"body", "head", "critic"} & set(parts):
            raise ConfigError(
                f"{type(self._algorithm).__name__}'s networks work only together, so {_SETTING} "
                "can take just their 'encoder'. Leave it None to take them all.",
                _SETTING,
            )
        for part, take in takers.items():
            if part in parts:
                take()
        if set(parts) == {"encoder"} and not self._policy.features.state_dict():
            raise ConfigError(
                f"{_SETTING} = ['encoder'] takes nothing, since for these observations the "
                "encoder has no weights. The hidden layers are 'body'.",
                _SETTING,
            )
        for module in self._algorithm.modules():
            if isinstance(module, Target):
                module.follow(1.0)

    def _take_encoder(self) -> None:
        """Take the policy's, with its statistics. A critic's takes the one there that fits it."""
        saved_spec = EnvSpec(self._saved["description"]["spec"])
        differences = fit.observation_differences(self._policy.spec, saved_spec)
        differences += fit.argument_differences(self._policy, self._saved, ["normalize", "keys"])
        self._require_fit("encoder", differences)
        self._take_of_policy("encoder", ["features."])
        self._agent.normalization.load_observation_statistics(self._training["normalization"])

        of_policy = _under("features.", self._saved["weights"])
        for path, module in self._algorithm.named_modules():
            if isinstance(module, Features) and module is not self._policy.features:
                of_critic = _under(f"{path}.", self._training["algorithm"]["modules"])
                for weights in (of_critic, of_policy):
                    if not fit.shape_differences(module.state_dict(), weights, ""):
                        module.load_state_dict(weights)
                        break

    def _take_body(self) -> None:
        names = ["hidden_sizes", "activation", "memory", "layer_norm"]
        self._require_fit("body", fit.argument_differences(self._policy, self._saved, names))
        self._take_of_policy("body", ["memory.", "body."])

    def _take_head(self) -> None:
        spaces = fit.space_differences(self._policy, self._saved)
        differences = [text for text in spaces if text.startswith("actions")]
        differences += fit.argument_differences(self._policy, self._saved, ["head"])
        self._require_fit("head", differences)
        self._take_of_policy("head", ["head."])

    def _take_critic(self) -> None:
        """Take all that the algorithm learns beside its policy and its encoders."""
        others = tuple(
            f"{path}."
            for path, module in self._algorithm.named_modules(remove_duplicate=False)
            if isinstance(module, Policy | Features | Memory | Target | BaseOptimizer)
        )
        names = [name for name in self._algorithm.state_dict() if not name.startswith(others)]
        if not names:
            algorithm = type(self._algorithm).__name__
            raise ConfigError(f"{_SETTING} has 'critic', but {algorithm} has none.", _SETTING)
        saved = self._training["algorithm"]["modules"]
        self._copy("critic", self._algorithm, names, {k: saved[k] for k in names if k in saved})
        self._agent.normalization.load_reward_statistics(self._training["normalization"])

    def _take_of_policy(self, part: str, prefixes: list[str]) -> None:
        names = [name for name in self._policy.state_dict() if name.startswith(tuple(prefixes))]
        saved = {k: x for k, x in self._saved["weights"].items() if k.startswith(tuple(prefixes))}
        self._copy(part, self._policy, names, saved)

    def _copy(self, part: str, module: nn.Module, names: list[str], saved: fit.Weights) -> None:
        own = module.state_dict()
        wanted = {name: own[name] for name in names}
        self._require_fit(part, fit.shape_differences(wanted, saved, "the weight"))
        module.load_state_dict(saved, strict=False)

    def _require_fit(self, part: str, differences: list[str]) -> None:
        heading = f"The {part} of --init_from={self._name} does not fit"
        fit.require_fit(differences, heading, _SETTING)


def _under(prefix: str, weights: fit.Weights) -> fit.Weights:
    """The weights of one submodule, by their names within it."""
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
