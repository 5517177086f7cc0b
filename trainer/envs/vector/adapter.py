"""An environment that is already vectorised, in any of Gymnasium's autoreset modes."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from trainer.envs.factory import EnvFactory
from trainer.envs.layers import Layers
from trainer.envs.outputs import ValueCheck, numbers_in
from trainer.envs.spaces import nest_like
from trainer.envs.spec import (
    MASK,
    BadOutputError,
    EnvSpec,
    Obs,
    allows_an_action,
    as_mask,
    pick_leaf,
)
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.envs.vector.buffers import Buffers
from trainer.envs.vector.group import EnvError
from trainer.errors import ConfigError
from trainer.system.seeds import derive_seed

Mode = gym.vector.AutoresetMode


class _RawRewards(gym.vector.VectorWrapper):
    """Sits under the user's wrappers."""

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.last = np.array(result[1], np.float64).ravel()
        return result


class VectorAdapter(VecEnv):
    """In next-step mode, the step that an environment spends on resetting is marked as skipped."""

    _stacked = False

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        self._factory, self.n_envs = factory, n_envs
        self._env: Any = None
        self._resetting: list[int] = []  # those that the next step resets

    def reset(self, seed: int) -> Obs:
        self._seed, self._steps = seed, 0
        return self._reset(derive_seed(seed) >> 1)  # the environment adds each one's index

    def step(self, action: np.ndarray) -> Step:
        b, leaves = self._buffers, self.spec.unpack_leaves(action)
        self._steps += 1
        try:
            obs, reward, terminated, truncated, info = self._env.step(
                nest_like(self.spec.action_space, iter(leaves))
            )
            skipped, self._resetting = self._resetting, []
            b.reward[...], b.terminated[...] = np.ravel(reward), np.ravel(terminated)
            b.truncated[...] = np.ravel(truncated).astype(bool) & ~b.terminated
            if not (finite := np.isfinite(b.reward)).all():
                raise BadOutputError(
                    f"environment {finite.argmin()}'s reward is {b.reward[~finite][0]}"
                )
            self._totals += np.stack([self._raw.last, np.ones(self.n_envs)], 1)
            self._totals[skipped] = 0
            ended = b.terminated | b.truncated
            self._write(obs, info, may_be_last=ended)
            infos = self._end_episodes(ended, info) if ended.any() else {}
        except BadOutputError as error:
            raise EnvError(
                f"{self._factory.name} returned a bad value at step {self._steps}: {error}."
            ) from None
        return b.step_with_ends(infos, skipped) if infos or skipped else b.plain

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        found = self._layers.find(name)
        if found is None:
            return list(self._env.unwrapped.call(name, *args, **kwargs))
        return [found(*args, **kwargs) if callable(found) else found] * self.n_envs

    def with_first(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(self._layers.find, *args)

    def running_episodes(self) -> list[Episode]:
        return [Episode(env, r, int(n), {}) for env, (r, n) in enumerate(self._totals.tolist())]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "envs": [{"seed": self._seed, "episode": self._steps}] * self.n_envs
        }
        state["layers"] = self.own_states()
        if self._env.unwrapped in self._layers.stateful:
            state["vector"] = self._buffers.obs, self._totals, self._resetting
        return state

    def own_states(self) -> list[Any]:
        return self._layers.states()

    def load_own_states(self, states: list[Any]) -> None:
        self._layers.load_states(states)

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        self._seed, self._steps = state["envs"][0]["seed"], state["envs"][0]["episode"]
        self.load_own_states(state.get("layers", []))
        if "vector" in state and replay:
            obs, self._totals, self._resetting = state["vector"]
            for name, array in obs.items():
                self._buffers.obs[name][...] = array
            return self._buffers.obs, {}
        cause = "a vector environment without state_dict cannot be replayed"
        causes = dict.fromkeys(range(self.n_envs), cause if replay else "restore_envs is off")
        return self._reset(derive_seed(self._seed, self._steps) >> 1), causes

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None

    @property
    def _layers(self) -> Layers:
        return Layers(self._env)

    def _make(self) -> Any:
        kwargs = self._factory.arguments(0)
        source: Any = self._factory.source
        parameters = inspect.signature(source).parameters
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        if "n_envs" in parameters or "num_envs" in parameters or takes_any:
            kwargs.setdefault("n_envs" if "n_envs" in parameters else "num_envs", self.n_envs)
        env = self._wrap(source(**kwargs))
        for wrapper, arguments in self._factory.wrappers:
            if gym.Wrapper in getattr(wrapper, "__mro__", ()):
                raise ConfigError(
                    f"{wrapper.__name__} wraps one environment. {self._factory.name} is a vector "
                    "environment, and takes wrappers such as those of gymnasium.wrappers.vector.",
                    "train_rl.wrappers",
                )
            env = wrapper(env, **arguments)
        return env

    def _wrap(self, env: Any) -> Any:
        self._raw = _RawRewards(env)
        return self._raw

    def _reset(self, seed: int) -> Obs:
        env = self._env = self._env or self._make()
        obs, info = env.reset(seed=seed)
        self.n_envs, self._mode = (
            env.num_envs,
            Mode(env.metadata.get("autoreset_mode", Mode.NEXT_STEP)),
        )
        spec = EnvSpec.of(env.single_observation_space, env.single_action_space, self._stacked)
        self._masks = self._layers.find("action_masks")
        self.spec = spec.with_masks(bool(spec.choices) and (MASK in info or bool(self._masks)))
        self._buffers = Buffers(self.spec, self.n_envs)
        self._checks = [
            ValueCheck(spec.observations, o) for o in (self._buffers.obs, self._buffers.final_obs)
        ]
        for leaf in spec.observations:  # rows that never end must pass the check too
            self._buffers.final_obs[leaf.name][...] = leaf.low if leaf.kind == "discrete" else 0
        self._totals = np.zeros((self.n_envs, 2))
        self._resetting = []
        try:
            self._write(obs, info, may_be_last=np.zeros(self.n_envs, bool))
        except BadOutputError as error:
            raise EnvError(
                f"{self._factory.name} returned a bad value in reset: {error}."
            ) from None
        return self._buffers.obs

    def _write(self, obs: Any, info: dict[str, Any], may_be_last: np.ndarray) -> None:
        for leaf in self.spec.observations:
            target, given = self._buffers.obs[leaf.name], np.asarray(leaf.pick(obs))
            if given.shape != target.shape:
                raise BadOutputError(f"{leaf.name} has shape {given.shape}, not {target.shape}")
            target[...] = given
        self._check(self._checks[0])
        if self.spec.masked:
            masks = self._buffers.obs[MASK]
            masks[...] = self._mask_rows(self._masks() if self._masks else info[MASK])
            stuck = ~allows_an_action(masks, self.spec.choices)
            if (bad := stuck & ~may_be_last).any():
                raise BadOutputError(f"environment {bad.argmax()}'s action mask allows no action")
            masks[stuck] = True

    def _mask_rows(self, masks: Any) -> list[np.ndarray]:
        none = np.zeros(sum(self.spec.choices), bool)
        return [none if mask is None else as_mask(mask, self.spec.choices) for mask in masks]

    def _end_episodes(self, ended: np.ndarray, info: dict[str, Any]) -> dict[int, dict[str, float]]:
        b, rows = self._buffers, ended.nonzero()[0].tolist()
        b.episode_reward[...], b.episode_length[...] = self._totals.T
        self._totals[ended] = 0
        last_info = info.get("final_info", {}) if self._mode == Mode.SAME_STEP else info
        infos = {row: numbers_in(_row_of(last_info, row)) for row in rows}
        for name, array in b.obs.items():
            b.final_obs[name][ended] = array[ended]
        if self._mode == Mode.SAME_STEP:
            self._write_finals(rows, info["final_obs"], last_info)
        elif self._mode == Mode.NEXT_STEP:
            self._resetting = rows
        else:
            obs, fresh_info = self._env.reset(options={"reset_mask": ended})
            kept = b.obs[MASK].copy() if self.spec.masked else None
            self._write(obs, fresh_info, may_be_last=~ended)
            if kept is not None:  # the reset's info speaks only of those that were reset
                b.obs[MASK][~ended] = kept[~ended]
        return infos

    def _write_finals(self, rows: list[int], finals: Any, info: dict[str, Any]) -> None:
        """`finals` holds one observation for each environment, or is batched like `obs`."""
        target, batched = self._buffers.final_obs, isinstance(finals, dict | tuple)
        for row in rows:
            for leaf in self.spec.observations:
                value = leaf.pick(finals)[row] if batched else pick_leaf(finals[row], leaf)
                target[leaf.name][row] = value
            if self.spec.masked:
                (mask,) = self._mask_rows([info[MASK][row] if MASK in info else None])
                target[MASK][row] = mask if allows_an_action(mask, self.spec.choices) else True
        self._check(self._checks[1])

    def _check(self, check: ValueCheck) -> None:
        if fault := check.fault():
            raise BadOutputError(f"in environment {fault[0]}, {fault[1]}")


def _row_of(info: dict[str, Any], row: int) -> dict[str, Any]:
    """A vector info holds an array for each key, and under '_key' the rows in which it is set."""
    return {
        key: _row_of(value, row) if isinstance(value, dict) else value[row]
        for key, value in info.items()
        if not str(key).startswith("_")
        and (
            isinstance(value, dict) or (isinstance(value, np.ndarray) and value.shape[:1] > (row,))
        )
        and (f"_{key}" not in info or info[f"_{key}"][row])
    }
