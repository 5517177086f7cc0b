"""Whether saved weights fit the networks that are to take them, and if not, why."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from trainer.envs.differences import FROM_DATA, data_differences, spec_differences
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError
from trainer.networks.policy import Policy

Weights = Mapping[str, Tensor]

# The arguments that give a policy's weights their meaning, each as an error calls it.
_POLICY_ARGUMENTS = {
    "head": "the policy's head",
    "hidden_sizes": "the policy's hidden_sizes",
    "activation": "the policy's activation",
    "normalize": "train_rl.normalize_observations",
    "keys": "the policy's keys",
    "memory": "the policy's memory",
    "layer_norm": "the policy's layer_norm",
}


def require_fit(differences: Sequence[str], heading: str, setting: str | None = None) -> None:
    """Refuse to go on if there are any differences."""
    if differences:
        raise ConfigError(f"{heading}: here, {'; '.join(differences)}.", setting)


def policy_differences(policy: Policy, saved: dict[str, Any]) -> list[str]:
    """How a policy differs from a checkpoint's policy archive."""
    differences = space_differences(policy, saved) + argument_differences(policy, saved)
    return differences or shape_differences(policy.state_dict(), saved["weights"], "the policy's")


def space_differences(policy: Policy, saved: dict[str, Any]) -> list[str]:
    description = saved["description"]
    saved_spec = EnvSpec(description["spec"])
    # Limits that were read from data matter only to a head that scales its actions by them.
    if saved_spec.description.get(FROM_DATA) and description["arguments"]["head"] == "stochastic":
        return data_differences(policy.spec, saved_spec)
    return spec_differences(policy.spec, saved_spec)


def observation_differences(spec: EnvSpec, saved_spec: EnvSpec) -> list[str]:
    """As `spec_differences`, for a network that has no use for actions."""
    differences = spec_differences(spec, saved_spec)
    return [text for text in differences if text.startswith("observations")]


def argument_differences(
    policy: Policy, saved: dict[str, Any], names: Sequence[str] = tuple(_POLICY_ARGUMENTS)
) -> list[str]:
    own, theirs = policy.describe()["arguments"], saved["description"]["arguments"]
    return value_differences(own, theirs, {name: _POLICY_ARGUMENTS[name] for name in names})


def value_differences(
    own: Mapping[str, Any], saved: Mapping[str, Any], labels: Mapping[str, str]
) -> list[str]:
    """The values that are on both sides and differ, among those that have a label."""
    return [
        f"{label} is {own[name]}, not {saved[name]}"
        for name, label in labels.items()
        if name in saved and own[name] != saved[name]
    ]


def shape_differences(own: Weights, saved: Weights, owner: str) -> list[str]:
    """The first weight that differs, if any does. `owner` is such as "the policy's"."""
    for name in sorted({*own, *saved}):
        if name not in own or name not in saved or own[name].shape != saved[name].shape:
            return [f"{owner} {name} has another shape, or is missing on one side"]
    return []
