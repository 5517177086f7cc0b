"""An algorithm's value functions: finding them, describing them, and building them again."""

import ast
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.algorithms.core.algorithm import Algorithm
from trainer.errors import ConfigError
from trainer.networks.critics import QFunctions, RecurrentFeatures, ValueFunction
from trainer.networks.encoders import BUILT_IN, Features, FeaturesWithState
from trainer.networks.observations import Reader
from trainer.networks.policy import Policy
from trainer.run.normalization import reward_scale

# Where an algorithm keeps them. These are also the prefixes of their weights in a checkpoint.
_VALUE_PATHS = ("network.critic", "value")
_Q_PATHS = ("critic",)


@dataclasses.dataclass
class Critics:
    """What an algorithm has learned about returns, beside its policy."""

    algorithm: str  # its name
    value: ValueFunction | None = None
    q: QFunctions | None = None
    reward_scale: float = 1.0  # what rewards were multiplied by
    has_own_critic: bool = False  # one of a class that only the algorithm can call


def critics_of(algorithm: Algorithm, reward_scale: float) -> Critics:
    modules = dict(algorithm.named_modules(remove_duplicate=False))
    critics = Critics(type(algorithm).__name__, reward_scale=reward_scale)
    critics.has_own_critic = _has_own_critic(modules)
    for path in _paths_of_critics(modules):
        critic = modules[path]
        if isinstance(critic, ValueFunction):
            critics.value = critic
        elif isinstance(critic, QFunctions):
            critics.q = critic
    return critics


def describe_critics(algorithm: Algorithm, reward_scale: float) -> dict[str, Any]:
    """Plain data from which `build_critics` makes the same networks."""
    modules: dict[str, Any] = dict(algorithm.named_modules(remove_duplicate=False))
    networks = {}
    for path in _paths_of_critics(modules):
        critic = modules[path]
        keys = [name.partition(".")[2] for name in critic.features.reader.names]
        networks[path] = {"keys": keys if any(keys) else None, "arguments": critic.arguments}
        networks[path]["with_memory"] = isinstance(critic.features, RecurrentFeatures)
    return {
        "algorithm": type(algorithm).__name__,
        "reward_scale": reward_scale,
        "networks": networks,
        "has_own_critic": _has_own_critic(modules),
    }


def describe_undescribed_critics(
    settings: Mapping[str, str], policy_archive: dict[str, Any], training: dict[str, Any]
) -> dict[str, Any]:
    """As `describe_critics`, from the settings of a checkpoint that has no such description."""
    owner = settings["train_rl.algorithm"].lstrip("@")

    def setting(name: str, default: Any = None) -> Any:
        text = settings.get(f"{owner}.{name}", "None")
        value = ast.literal_eval(text)
        return default if value is None else value

    policy = policy_archive["description"]["arguments"]
    common = {
        "hidden_sizes": setting("critic_hidden_sizes", policy["hidden_sizes"]),
        "activation": policy["activation"],
    }
    of_value = common | {"extra": policy["memory"][1] if policy["memory"] else 0}
    of_q = common | {
        "n": setting("n_critics", 2),
        "outputs": setting("n_quantiles", 1),
        "layer_norm": setting("layer_norm", False),
    }
    weights = training["algorithm"]["modules"]
    arguments = {path: of_value for path in _VALUE_PATHS if f"{path}.output.weight" in weights}
    arguments |= {path: of_q for path in _Q_PATHS if f"{path}.ensemble.weights.0" in weights}
    is_scaled = settings["train_rl.normalize_rewards"] == "True"
    return {
        "algorithm": owner,
        "reward_scale": reward_scale(training["normalization"]["returns"]) if is_scaled else 1.0,
        "networks": {
            path: {"keys": setting("critic_keys"), "arguments": given}
            for path, given in arguments.items()
        },
    }


def build_critics(
    description: dict[str, Any], weights: Mapping[str, Tensor], policy: Policy, encoder: Any
) -> Critics:
    """Critics for a policy that was read from the same checkpoint, with the user's `encoder`."""
    of_policy = policy.describe()

    def make_encoder(space: Any) -> nn.Module:
        if of_policy["encoder_arguments"] is None:
            return encoder(space)
        return BUILT_IN[of_policy["encoder"]](space, **of_policy["encoder_arguments"])

    critics = Critics(description["algorithm"], reward_scale=description["reward_scale"])
    critics.has_own_critic = description.get("has_own_critic", False)
    for path, network in description["networks"].items():
        critic: nn.Module
        with torch.random.fork_rng(devices=[]):  # building draws weights, which we then replace
            planes = policy.features.reader.convolves_planes
            reader = Reader(policy.spec, policy.normalizer, network["keys"], planes)
            if policy.spec.states:
                features: Features = FeaturesWithState(reader, make_encoder, policy.spec)
            else:
                features = Features(reader, make_encoder)
            if path in _VALUE_PATHS:
                critic = critics.value = ValueFunction(features, **network["arguments"])
            else:
                with_memory = network.get("with_memory")
                inputs = RecurrentFeatures(features, policy) if with_memory else features
                critic = critics.q = QFunctions(inputs, policy.head.packed, **network["arguments"])
        prefix = f"{path}."
        own = {
            name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)
        }
        try:
            critic.load_state_dict(own)
        except RuntimeError:
            raise ConfigError(
                f"{critics.algorithm}'s {path} cannot be built from the checkpoint alone. Open "
                "the run with trainer.Run, and ask run.policy."
            ) from None
        critic.eval().requires_grad_(False)
    return critics


def _has_own_critic(modules: Mapping[str, nn.Module]) -> bool:
    return any(path in modules for path in _Q_PATHS if path not in _paths_of_critics(modules))


def _paths_of_critics(modules: Mapping[str, nn.Module]) -> list[str]:
    """Where there are critics of our own classes. A subclass may compute anything else."""
    paths = [path for path in _VALUE_PATHS if type(modules.get(path)) is ValueFunction]
    return paths + [path for path in _Q_PATHS if type(modules.get(path)) is QFunctions]
