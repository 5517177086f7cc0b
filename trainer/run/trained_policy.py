"""The policy as users hold it, on a live run's weights or on a checkpoint's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate.devices import to_device
from trainer.envs.casts import CastWatch
from trainer.envs.layers import Layers
from trainer.envs.spaces import nest_like
from trainer.envs.spec import AGENT, MASK, Obs
from trainer.envs.statistics import Normalizers, of_observations
from trainer.errors import ConfigError
from trainer.networks.actions import Enumerated
from trainer.networks.critics import ActorCritic, QFunctions, ValueFunction
from trainer.networks.distributions import Categorical, Product
from trainer.networks.heads import QHead, State
from trainer.networks.memory import MEMORY
from trainer.networks.policy import Policy
from trainer.run.critics import Critics
from trainer.run.policy_inputs import batch_of, masks_of, packed_action
from trainer.run.process_modes import network_modes


class TrainedPolicy:
    """A trained policy, with its normalisation and action scaling.

    It takes observations as the wrapped environment gives them. A recurrent policy's memory moves
    on with `act` and `act_batch`. The other methods read it and leave it as it is, so ask them
    about an observation before acting on it.

    Values are discounted returns in the wrapped environment's reward: `normalize_rewards` is
    undone.
    """

    def __init__(
        self, policy: Policy, critics: Callable[[], Critics], agent_number: int | None = None
    ) -> None:
        self._policy = policy
        self._agent_number = policy.agent_number if agent_number is None else agent_number
        self._critics = critics
        self._spec = policy.spec
        self.observation_space = self._spec.observation_space
        self.action_space = self._spec.action_space
        self._state: State = {}  # made by the first call of an episode, which gives its size
        self._steps = 0
        self._casts = CastWatch()

    @network_modes()
    def reset(self, envs: Sequence[int] | np.ndarray | None = None) -> None:
        """Begin a new episode, which clears a recurrent policy's memory.

        With `act_batch`, give the rows whose episodes have ended, as numbers or as booleans.
        """
        if envs is None:
            self._state = {}
            self._steps = 0
            return
        for name, held in self._state.items():
            rows = torch.from_numpy(np.arange(len(held))[list(envs)])
            held[rows] = self._initial_state(len(rows))[name]

    def freeze_wrappers(self, env: Any) -> None:
        """Give `env`'s normalising wrappers the statistics of training, and stop their updates."""
        normalizers = Normalizers(Layers(env))
        statistics = self._policy.wrapper_statistics
        if missing := sorted(of_observations(statistics) - normalizers.state_dict().keys()):
            raise ConfigError(f"No wrapper of {env} has the {missing[0]} that training's had.")
        normalizers.load_state_dict(statistics, frozen=True)

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool = True) -> Any:
        """An action for `env.step`. Without a mask here or in the observation, all are legal."""
        masks = None if action_mask is None else [action_mask]
        return self._spec.unpack(self._act([observation], masks, deterministic))[0]

    def act_batch(
        self, observations: Any, action_masks: Any = None, deterministic: bool = True
    ) -> Any:
        """An action for each of several environments, in the form that a vector environment takes.

        `observations` is a list, or what a vector environment gives: an array whose first axis is
        the batch, or a dict or tuple of such arrays.
        """
        leaves = self._spec.unpack_leaves(self._act(observations, action_masks, deterministic))
        return nest_like(self.action_space, iter(leaves))

    @network_modes()
    @torch.no_grad()
    def value(self, observation: Any) -> float:
        """V(s), of an on-policy algorithm or of IQL."""
        critics = self._critics()
        if critics.value is None:
            hint = " Ask for q_values instead." if critics.q or self._has_q_head else ""
            raise ConfigError(f"{critics.algorithm} learns no V(s), so it has no value.{hint}")
        obs = self._query(observation, None, critics.value)
        _, value = ActorCritic(self._policy, critics.value)(obs)
        return value.item() / critics.reward_scale

    @network_modes()
    @torch.no_grad()
    def q_values(self, observation: Any, action: Any = None, action_mask: Any = None) -> Any:
        """Q(s, a): a float for one `action`, or an array with one for each discrete action.

        It is the mean over the critics and their quantiles. The array has an axis for each entry
        of an action, and holds −inf for what `action_mask` forbids.
        """
        critics = self._critics()
        if critics.has_own_critic and not self._has_q_head:
            raise ConfigError(
                f"{critics.algorithm}'s critic is of its own class, so there are no q_values here. "
                "Open the run with trainer.Run, and call run.algorithm.critic."
            )
        if critics.q is None and not self._has_q_head:
            hint = " Ask for its value instead." if critics.value else ""
            raise ConfigError(
                f"{critics.algorithm} learns no Q(s, a), so it has no q_values.{hint}"
            )
        obs = self._query(observation, action_mask, critics.q)
        form = self._policy.head.packed
        own_action = None if action is None else form.inverse(packed_action(action, self._spec))
        if isinstance(form, Enumerated):
            values = self._discrete_q_values(obs, critics.q) / critics.reward_scale
            if own_action is None:
                return values.reshape(self._spec.choices)
            return float(values[own_action[0]])
        if own_action is None:
            raise ConfigError(
                f"Actions in {self.action_space} cannot be listed. Ask about one: "
                "q_values(observation, action)."
            )
        assert critics.q is not None
        return critics.q(obs, self._tensor(own_action)).mean().item() / critics.reward_scale

    @network_modes()
    @torch.no_grad()
    def probabilities(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """The probability of each discrete action.

        Where an action has several entries, the array is laid out as a mask is: the options of
        the first entry, then those of the second, and so on.
        """
        spec = self._spec
        if len(spec.choices) < spec.action_size:
            raise ConfigError(
                f"There are no probabilities for actions in {self.action_space}, which are not "
                "all discrete. To draw one, use act with deterministic=False."
            )
        if self._has_q_head:
            raise ConfigError(
                "This policy takes the action of the highest Q, so it has no probabilities. Ask "
                "for q_values instead."
            )
        distribution = self._policy(self._query(observation, action_mask))
        if isinstance(distribution, Product):  # whose entries are independent
            parts = [part for part in distribution.parts if isinstance(part, Categorical)]
            return np.concatenate([_array(part.log_probs.exp()).ravel() for part in parts])
        actions = self._tensor(np.arange(np.prod(spec.choices)))
        log_probs = torch.cat([distribution.log_prob(action[None]) for action in actions])
        joint = _array(log_probs.exp()).reshape(spec.choices)
        by_entry = (np.moveaxis(joint, axis, 0) for axis in range(joint.ndim))
        return np.concatenate([table.reshape(len(table), -1).sum(1) for table in by_entry])

    @property
    def _has_q_head(self) -> bool:
        return isinstance(self._policy.head, QHead)

    @network_modes()
    @torch.no_grad()
    def _act(self, observations: Any, masks: Any, deterministic: bool) -> np.ndarray:
        """Packed actions."""
        policy = self._policy
        obs = self._inputs(observations, masks, policy.features.reader.names)
        self._state = self._state_for(len(next(iter(obs.values()))))
        if not deterministic:
            policy.head.refresh(self._state, self._steps)
        action, changed = policy.act(obs, self._state, bool(deterministic))
        self._state |= changed
        self._steps += 1
        return _array(policy.head.packed(action))

    def _discrete_q_values(self, obs: Obs, critic: QFunctions | None) -> np.ndarray:
        policy = self._policy
        if critic is None:
            latent = policy.body(policy.recall(policy.features(obs), obs))
            values = policy.head(latent, None, draws=0).mean(2)  # Noisy layers give their mean.
        else:
            values = critic(obs, None).mean(0)
        if (legal := policy.head.packed.legal(obs.get(MASK))) is not None:
            values = torch.where(legal, values, -torch.inf)
        return _array(values[0])

    def _query(
        self, observation: Any, mask: Any, critic: ValueFunction | QFunctions | None = None
    ) -> Obs:
        """A batch of one for the policy and a critic, with the memory as it stands."""
        names = set(self._policy.features.reader.names)
        if critic is not None:
            if self._spec.states:
                raise ConfigError("This critic needs the game's state, not just an observation.")
            names.update(critic.features.reader.names)
        obs = self._inputs([observation], None if mask is None else [mask], names)
        if self._policy.memory is not None:
            obs[MEMORY] = self._state_for(1)[MEMORY]
        return obs

    def _inputs(self, observations: Any, masks: Any, names: Any) -> Obs:
        spec = self._spec
        reads_mask = masks is None and spec.mask_in_observation
        if reads_mask:
            names = {*names, *(leaf.name for leaf in spec.mask_leaves)}
        arrays = batch_of(observations, spec, names, self._casts)
        count = len(next(iter(arrays.values())))
        if reads_mask:
            arrays[MASK] = spec.masks_in(arrays)
        elif masks is not None:
            arrays[MASK] = masks_of(masks, spec, count)
        if spec.team_size > 1:
            arrays[AGENT] = np.full(count, self._agent_number)
        return {name: self._tensor(array) for name, array in arrays.items()}

    def _state_for(self, count: int) -> State:
        """The state of the episodes under way, or of `count` new ones."""
        held = len(next(iter(self._state.values()), ()))
        if held == count:
            return self._state
        if MEMORY in self._state:
            raise ValueError(
                f"This policy holds the memory of {held} episodes, and was given {count} "
                "observations. Call reset() before changing their number."
            )
        return self._initial_state(count)

    def _initial_state(self, count: int) -> State:
        with torch.random.fork_rng(devices=[]):  # so that a deterministic action draws nothing
            return self._policy.initial_state(count)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, next(self._policy.parameters()).device)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
