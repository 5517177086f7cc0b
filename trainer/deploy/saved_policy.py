"""Read a run's policy back, from JSON and safetensors alone."""

import os
from typing import Any

import numpy as np
import torch

from trainer.accelerate.capture import Accelerator
from trainer.envs.spec import MASK, allows_an_action, as_mask, pick_leaf
from trainer.errors import ConfigError
from trainer.networks.policy import Policy
from trainer.run.actor import Actor
from trainer.storage.checkpoints import Checkpoint, find_checkpoint


def read_policy(checkpoint: Checkpoint, encoder: Any = None) -> Policy:
    saved = checkpoint.read("policy")
    with torch.random.fork_rng(devices=[]):  # building draws weights, which we then replace
        policy = Policy.from_description(saved["description"], encoder)
    try:
        policy.load_state_dict(saved["weights"])
    except RuntimeError as error:
        raise ConfigError(f"The encoder does not fit the saved weights. {error}") from None
    return policy.eval().requires_grad_(False)


class TrainedPolicy:
    """A trained policy for one environment, with its normalisation and action scaling."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._spec = policy, policy.spec
        self.observation_space, self.action_space = (
            self._spec.observation_space,
            self._spec.action_space,
        )
        with torch.random.fork_rng(devices=[]):
            self._actors = {
                mode: Actor(policy, 1, Accelerator(False), mode) for mode in (True, False)
            }
        self._actors[False].state = self._actors[True].state
        self._steps = 0

    def reset(self) -> None:
        """Call it at an episode's start, to clear a recurrent policy's memory."""
        self._actors[True].restart([0])
        self._steps = 0

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool = True) -> Any:
        """For one observation as the wrapped environment gives it, an action for `env.step`."""
        spec, actor, read = (
            self._spec,
            self._actors[bool(deterministic)],
            self._policy.features.reader.names,
        )
        obs = {
            leaf.name: pick_leaf(observation, leaf)[None]
            for leaf in spec.observations
            if leaf.name in read
        }
        if not all(np.isfinite(leaf).all() for leaf in obs.values()):
            raise ValueError("The observation holds NaN or an infinity.")
        obs[MASK] = (
            np.ones(sum(spec.choices), bool) if action_mask is None else self._mask(action_mask)
        )
        if not deterministic:
            actor.refresh(self._steps)
        self._steps += 1
        return spec.unpack(actor(obs))[0]

    def _mask(self, given: Any) -> np.ndarray:
        mask = as_mask(given, self._spec.choices)
        if not allows_an_action(mask, self._spec.choices):
            raise ValueError("The action mask allows no action.")
        return mask


def load_policy(
    output_dir: str | os.PathLike, checkpoint: str | int = "last", encoder: Any = None
) -> TrainedPolicy:
    """The policy of a run's 'last' or 'best' checkpoint, or of an epoch's.

    Nothing that the folder holds is run. A policy trained with an encoder of the user's needs the
    same `encoder` here.
    """
    policy = read_policy(find_checkpoint(output_dir, checkpoint, ("policy",)), encoder)
    policy.spec = policy.spec.with_masks(bool(policy.spec.choices))  # a mask may always be given
    return TrainedPolicy(policy)
