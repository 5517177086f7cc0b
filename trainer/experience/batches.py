"""What is read from the ring, and what is written into it from a dataset."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np

from trainer.envs.spec import Obs
from trainer.envs.vector.base import Step
from trainer.experience.returns import lambda_returns

Array = TypeVar("Array")  # np.ndarray where a batch is drawn, and Tensor inside `update`


@dataclasses.dataclass(frozen=True, eq=False)
class NothingStored(Mapping[str, Any]):
    """An empty `info` or `extras`, which says how to fill it when it is asked for a key."""

    advice: str
    __hash__ = object.__hash__

    def __getitem__(self, key: str) -> NoReturn:
        raise KeyError(f"'{key}' is not stored. {self.advice}")

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


NO_INFO = NothingStored("List it in train_rl.info_keys. A dataset has no info.")
NO_EXTRAS = NothingStored("List it in the `extras` of the policy's head. A dataset has no extras.")


class Batch(NamedTuple, Generic[Array]):
    """Transitions from replay, each [batch, ...]: arrays when sampled, tensors inside `update`.

    Attributes:
        obs: The observation, as a dict of leaves. A mask is `obs['action_mask']`.
        action: The action, in the form of the policy's head.
        reward: The discounted sum of the rewards of up to `return_steps` steps.
        discount: γⁿ for those n steps, and 0 after termination.
        next_obs: The observation after them.
        weight: The sampler's importance weight.
        indices: The place in the run, `time * n_envs + env`.
        info: For each of `train_rl.info_keys`, its values, summed as `reward` is.
        extras: What the policy's head stored when it chose `action`, by name.
    """

    obs: Obs
    action: Array
    reward: Array
    discount: Array
    next_obs: Obs
    weight: Array
    indices: Array
    info: Mapping[str, Array] = NO_INFO
    extras: Mapping[str, Array] = NO_EXTRAS


class Steps(NamedTuple):
    """Consecutive vector steps, each array as [time, env, ...]. See `Step` for their meaning."""

    action: np.ndarray
    obs: Obs  # after the step
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    skipped: np.ndarray
    ends: np.ndarray  # `time * n_envs + env`, in order, where an episode ended
    final_obs: Obs  # a row for each of those
    info: dict[str, np.ndarray]

    def at(self, time: int) -> Step:
        """One of the steps."""
        times, envs = np.divmod(self.ends, self.reward.shape[1])
        is_now = times == time
        obs = {name: x[time] for name, x in self.obs.items()}
        final_obs = {name: np.empty_like(x) for name, x in obs.items()} if is_now.any() else obs
        for name, rows in self.final_obs.items():
            final_obs[name][envs[is_now]] = rows[is_now]
        return Step(
            obs,
            self.reward[time],
            self.terminated[time],
            self.truncated[time],
            final_obs,
            ended=envs[is_now].tolist(),
            skipped=self.skipped[time].nonzero()[0].tolist(),
            info={key: x[time] for key, x in self.info.items()},
        )


class Transitions(NamedTuple):
    """Consecutive rows of a dataset, each [row, ...]."""

    obs: Obs
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    skipped: np.ndarray  # no transition; such a row is terminated, and the one before has ended
    next_obs: Obs  # the next row's `obs`, unless the episode ends


class Rollout(NamedTuple):
    """The latest steps. `obs`, `action`, `info` and `extras` are flattened to [time * env, ...]."""

    obs: Obs
    action: np.ndarray
    reward: np.ndarray  # [time, env], as are the flags
    terminated: np.ndarray
    truncated: np.ndarray
    skipped: np.ndarray  # not transitions: the environment was resetting
    edges: np.ndarray  # the flat rows whose next observation is not in `obs`
    edge_obs: Obs  # and those observations
    info: Mapping[str, np.ndarray] = NO_INFO
    extras: Mapping[str, np.ndarray] = NO_EXTRAS

    def returns(
        self, value: np.ndarray, value_of: Callable[[Obs], np.ndarray], gamma: float, lam: float
    ) -> np.ndarray:
        """Flat λ-returns, given the values of `obs` and a way to get those of `edge_obs`."""
        n_envs = self.reward.shape[1]
        next_value = np.zeros(self.reward.size, np.float32)
        next_value[:-n_envs] = value[n_envs:]
        next_value[self.edges] = value_of(self.edge_obs)
        by_time = next_value.reshape(-1, n_envs)
        returns = lambda_returns(self.reward, by_time, self.terminated, self.truncated, gamma, lam)
        return returns.ravel()
