"""A policy from raw observations to the environment's actions, and how an export of it is tried."""

import json
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.accelerate.capture import Accelerator
from trainer.envs.spaces import Leaf
from trainer.envs.spec import AGENT, MASK
from trainer.envs.statistics import last_normalizer
from trainer.errors import RunError
from trainer.networks.memory import MEMORY
from trainer.networks.policy import Policy
from trainer.run.actor import Actor

_TIE_SHARE = 0.04  # of discrete actions that rounding may flip, where options are about as good
STATE_IN, STATE_OUT = "state_in", "state_out"


class Exported(NamedTuple):
    """A policy as the contents of a file."""

    data: bytes
    is_checked: bool  # whether it was run, and compared with the policy
    how_to_call: str


class Deployed(nn.Module):
    """A policy whose inputs and outputs are plain tensors, as an exported model's are."""

    def __init__(self, policy: Policy, input_names: list[str]) -> None:
        super().__init__()
        self.policy = policy
        self._input_names = input_names
        self._normalizing = _normalizing(policy)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec = self.policy.spec
        obs = dict(zip(self._input_names, inputs, strict=True))
        if self._normalizing:
            mean, deviation = map(torch.tensor, self._normalizing)
            obs["observation"] = (obs["observation"] - mean) / deviation
        if spec.mask_in_observation:
            obs[MASK] = torch.cat([part != 0 for part in spec.mask_parts(obs)], 1)
        if spec.team_size > 1:
            obs[AGENT] = inputs[0].new_full(
                inputs[0].shape[:1], self.policy.agent_number, dtype=torch.int64
            )
        state = {MEMORY: obs[STATE_IN]} if self.policy.memory else {}
        action, state = self.policy.act(obs, state, deterministic=True)
        packed = self.policy.head.packed(action).reshape(-1, spec.action_size)
        parts = packed.split([leaf.size for leaf in spec.actions], 1)
        outputs = list(map(_into_space, parts, spec.actions))
        if self.policy.memory:
            outputs.append(state[MEMORY])
        return tuple(outputs)


def _normalizing(policy: Policy) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean and deviation of the `NormalizeObservation` that the model takes in, if any."""
    if (entry := last_normalizer(policy.wrapper_statistics)) is None:
        return None
    deviation = np.sqrt(entry["var"] + entry["epsilon"])
    return np.asarray(entry["mean"], np.float32), np.asarray(deviation, np.float32)


def statistics_not_included(policy: Policy) -> str:
    """As JSON, what the wrappers that the model leaves out had measured."""
    statistics = policy.wrapper_statistics
    left_out = {name: entry for name, entry in statistics.items() if not entry.get("is_last")}
    return json.dumps(left_out, default=lambda value: np.asarray(value).tolist())


def _into_space(part: Tensor, leaf: Leaf) -> Tensor:
    """One leaf of the action, inside its space: `EnvSpec.unpack_leaves` for tensors."""
    dtype = torch.from_numpy(np.zeros(0, leaf.dtype)).dtype
    if leaf.kind == "discrete":
        part = part.long() + torch.tensor(leaf.low.astype(np.int64).ravel())
    elif dtype != part.dtype:
        low, high = (torch.tensor(x.astype(np.float64).ravel()) for x in (leaf.low, leaf.high))
        part = (part if dtype.is_floating_point else part.round()).double().clamp(low, high)
    return part.to(dtype).reshape(-1, *leaf.shape)


def expected_outputs(policy: Policy, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What the model should give, by name, computed by the code that evaluation uses."""
    actor = Actor(policy, len(next(iter(inputs.values()))), Accelerator(False), deterministic=True)
    if policy.memory:
        actor.load_state({MEMORY: torch.from_numpy(inputs[STATE_IN])})
    if normalizing := _normalizing(policy):
        mean, deviation = normalizing
        inputs = inputs | {"observation": (inputs["observation"] - mean) / deviation}
    if policy.spec.mask_in_observation:
        inputs = inputs | {MASK: policy.spec.masks_in(inputs)}
    actions = policy.spec.unpack_leaves(actor(inputs | {AGENT: policy.agent_number}))
    outputs = {leaf.name: x for leaf, x in zip(policy.spec.actions, actions, strict=True)}
    if policy.memory:
        outputs[STATE_OUT] = actor.state[MEMORY].numpy()
    return outputs


def require_same(got: np.ndarray, expected: np.ndarray, name: str, kind: str) -> None:
    """Refuse an exported model of this `kind`, if its output `name` is not the policy's."""
    wrong_share = np.mean(~np.isclose(got, expected, rtol=1e-3, atol=1e-4))
    allowed_share = 0.0 if got.dtype.kind == "f" else _TIE_SHARE
    if got.dtype != expected.dtype or wrong_share > allowed_share:
        raise RunError(f"The {kind}'s '{name}' differs from the policy's. Nothing was written.")


def random_inputs(policy: Policy, rows: int) -> dict[str, np.ndarray]:
    """A batch of plausible inputs, by name."""
    spec = policy.spec
    rng = np.random.default_rng(rows)
    inputs = {}
    for leaf in spec.observations:
        if leaf.name in policy.features.reader.names:
            low = leaf.low.astype(np.float64).clip(-1e18, 1e18)
            high = leaf.high.astype(np.float64).clip(-1e18, 1e18)
            values = rng.normal(size=(rows, *leaf.shape))
            if leaf in policy.normalizer.leaves:
                mean, scale = policy.normalizer.statistics(leaf.name)
                values = mean.numpy() + values / scale.numpy()
            elif leaf.dtype.kind != "f":
                values = np.floor(rng.uniform(low, np.minimum(high, low + 1e6) + 1, values.shape))
            inputs[leaf.name] = values.clip(low, high).astype(leaf.dtype)
    if normalizing := _normalizing(policy):
        centre, deviation = normalizing
        inputs["observation"] = centre + inputs["observation"] * deviation
    if spec.masked:
        inputs[MASK] = rng.random((rows, sum(spec.choices))) < 0.7
        inputs[MASK][:, np.cumsum(spec.choices) - 1] = True
    if spec.mask_in_observation:
        flags = inputs.pop(MASK)
        for leaf in spec.mask_leaves:
            shape = leaf.shape[spec.stacked :]
            part, flags = np.split(flags, [math.prod(shape)], 1)
            part = part.reshape(rows, *[1] * spec.stacked, *shape)
            inputs[leaf.name] = np.broadcast_to(part, (rows, *leaf.shape)).astype(leaf.dtype, "C")
    if policy.memory:
        inputs[STATE_IN] = rng.uniform(-1, 1, (rows, policy.memory.state_size)).astype(np.float32)
    return inputs
