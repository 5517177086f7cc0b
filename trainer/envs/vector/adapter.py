"""An environment that is already vectorised, in any of Gymnasium's autoreset modes."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from absl import logging

from trainer.envs.casts import CastWatch
from trainer.envs.completion import agreed, completed
from trainer.envs.factory import EnvFactory
from trainer.envs.info_keys import read_numbers, row_of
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
    take,
)
from trainer.envs.statistics import Normalizers, Statistics, pooled
from trainer.envs.taps import RawRewards
from trainer.envs.vector import autoreset
from trainer.envs.vector.autoreset import Mode
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.envs.vector.buffers import Buffers, LastInfos
from trainer.envs.vector.group import EnvError
from trainer.envs.vector.tensors import TensorExchange, as_arrays
from trainer.errors import ConfigError
from trainer.system.seeds import derive_seed

_ADAPTERS: "weakref.WeakSet[VectorAdapter]" = weakref.WeakSet()  # of users' environments


class VectorAdapter(VecEnv):
    """A Gymnasium vector environment, as a vector backend.

    In next-step mode, the step that an environment spends on resetting is marked as skipped.
    """

    _stacked = False

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        self._factory = factory
        self.n_envs = n_envs
        self._env: Any = None
        self._mode: Mode | None = None  # until an episode's end shows it, if it is not declared
        self._mode_is_in_doubt = False
        self._settled: EnvSpec | None = None  # the first reset's spec, which later ones keep
        self._casts = CastWatch()
        self._resetting: list[int] = []  # those that the next step resets
        # After an evaluation's reset and until a step, its seed and the state from before it.
        self._unplayed: tuple[int, list[Any]] | None = None

    def reset(self, seed: int) -> Obs:
        self._undo_unplayed_reset()
        self._seed = seed
        self._steps = 0
        return self._reset(derive_seed(seed) >> 1)  # the environment adds each one's index

    def reset_for_quotas(self, seed: int, quotas: Sequence[int]) -> Obs:
        if self._unplayed is None or self._unplayed[0] != seed:
            before = self.own_states()
            self.reset(seed)
            self._unplayed = seed, before
        return self._buffers.obs

    def step(self, action: np.ndarray) -> Step:
        self._unplayed = None
        buffers = self._buffers
        actions = nest_like(self.spec.action_space, iter(self.spec.unpack_leaves(action)))
        self._steps += 1
        try:
            obs, reward, terminated, truncated, info = self._exchange.step(actions)
            skipped = self._resetting
            self._resetting = []
            buffers.reward[...] = np.ravel(reward)
            buffers.terminated[...] = np.ravel(terminated)
            buffers.truncated[...] = np.ravel(truncated).astype(bool) & ~buffers.terminated
            finite = np.isfinite(buffers.reward)
            if not finite.all():
                row = finite.argmin()
                raise BadOutputError(f"environment {row}'s reward is {buffers.reward[row]}")
            raw_reward = self._raw.take(buffers.reward)
            self._totals[:, 0] += raw_reward
            self._totals[:, 1] += 1
            self._totals[skipped] = 0
            ended = buffers.terminated | buffers.truncated
            any_ended = ended.any()
            if skipped and self._mode_is_in_doubt:
                name = self._factory.name
                autoreset.require_reset_step(raw_reward[skipped], ended[skipped], name)
            if any_ended:
                info = self._prepare_ends(info)
            if self.info_keys:
                self._track(info, ended, skipped)
            self._write(obs, info, may_be_last=ended)
            last_infos = self._end_episodes(ended, info) if any_ended else {}
        except BadOutputError as error:
            raise EnvError(
                f"{self._factory.name} returned a bad value at step {self._steps}: {error}."
            ) from None
        if last_infos or skipped:
            return buffers.step_with_ends(last_infos, skipped)
        return buffers.plain_step

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        found = self._layers.find(name)
        if found is None or callable(found):
            self._undo_unplayed_reset()
        if found is None:
            return list(self._env.unwrapped.call(name, *args, **kwargs))
        return [found(*args, **kwargs) if callable(found) else found] * self.n_envs

    def with_first(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(self._layers, *args)

    def running_episodes(self) -> list[Episode]:
        episodes = []
        for env, (reward, length) in enumerate(self._totals.tolist()):
            info_totals = {key: totals.item(env) for key, totals in self._info_totals.items()}
            episodes.append(Episode(env, reward, int(length), {}, info_totals))
        return episodes

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "envs": [{"seed": self._seed, "episode": self._steps}] * self.n_envs
        }
        state["layers"] = self.own_states()
        state["statistics"] = Normalizers(self._layers).state_dict()
        if self._env.unwrapped in self._layers.stateful:
            state["vector"] = self._buffers.obs, self._totals, self._resetting
            state["info_totals"] = {key: sums.copy() for key, sums in self._info_totals.items()}
        return state

    def own_states(self) -> list[Any]:
        if self._unplayed:
            return self._unplayed[1]
        layers = self._layers
        with self._raw.lifted():
            return layers.states()

    def load_own_states(self, states: list[Any]) -> None:
        self._unplayed = None
        layers = self._layers
        with self._raw.lifted():
            layers.load_states(states)

    def statistics(self) -> Statistics:
        return pooled([Normalizers(self._layers).state_dict()])

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        if statistics:
            self._undo_unplayed_reset()
            Normalizers(self._layers).load_state_dict(statistics, frozen)

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        self._seed = state["envs"][0]["seed"]
        self._steps = state["envs"][0]["episode"]
        self.load_own_states(state.get("layers", []))
        self.load_statistics(state.get("statistics", {}), frozen=False)
        if "vector" in state and replay:
            self._exchange.go_back = lambda: self.load_own_states(state["layers"])
            obs, self._totals, self._resetting = state["vector"]
            for name, array in obs.items():
                self._buffers.obs[name][...] = array
            for key, totals in self._info_totals.items():
                totals[...] = state.get("info_totals", {}).get(key, 0.0)
            return self._buffers.obs, {}
        cause = "a vector environment without state_dict cannot be replayed"
        causes = dict.fromkeys(range(self.n_envs), cause if replay else "restore_envs is off")
        return self._reset(derive_seed(self._seed, self._steps) >> 1), causes

    def close(self) -> None:
        if self._env is not None:
            self._raw.remove()
            self._env.close()
            self._env = None

    @property
    def _layers(self) -> Layers:
        return Layers(self._made())

    def _made(self) -> Any:
        """The environment, which is made when it is first needed."""
        if self._env is None:
            self._env = self._make()
            self._exchange = TensorExchange(self._env, self._factory.name)
        return self._env

    def _undo_unplayed_reset(self) -> None:
        if self._unplayed:
            self.load_own_states(self._unplayed[1])

    def _make(self) -> Any:
        kwargs = self._factory.arguments(0)
        source: Any = self._factory.source
        parameters = inspect.signature(source).parameters
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        if "n_envs" in parameters or "num_envs" in parameters or takes_any:
            kwargs.setdefault("n_envs" if "n_envs" in parameters else "num_envs", self.n_envs)
        env = self._wrap(self._claimed(source(**kwargs)))
        for wrapper, arguments in self._factory.wrappers:
            if gym.Wrapper in getattr(wrapper, "__mro__", ()):
                raise ConfigError(
                    f"{wrapper.__name__} wraps one environment. {self._factory.name} is a vector "
                    "environment, and takes wrappers such as those of gymnasium.wrappers.vector.",
                    "train_rl.wrappers",
                )
            env = wrapper(env, **arguments)
        return env

    def _claimed(self, env: Any) -> Any:
        """The environment, unless another adapter is using that very object."""
        core = Layers(env)[-1]
        if any(other._env is not None and other._layers[-1] is core for other in _ADAPTERS):
            raise ConfigError(
                f"{self._factory.name} returns the same vector environment every time, so "
                "evaluation would reset training's episodes. Have it make a new one, or set "
                "train_rl.eval_every = 0.",
                "train_rl.env_class",
            )
        _ADAPTERS.add(self)
        return env

    def _wrap(self, env: Any) -> Any:
        self._raw = RawRewards(env)
        return env

    def _reset(self, seed: int) -> Obs:
        env = self._made()
        obs, info = self._exchange.reset(seed)
        self.n_envs = env.num_envs
        self._mode = self._mode or autoreset.declared_mode(env, self._factory.autoreset_mode)
        self._masks = self._layers.find("action_masks")
        spec = self.spec = self._settled = self._settled or self._first_spec(obs, info)
        self._buffers = Buffers(self.spec, self.n_envs, self.info_keys)
        self._obs_check = ValueCheck(spec.observations, self._buffers.obs)
        self._final_check = ValueCheck(spec.observations, self._buffers.final_obs)
        for leaf in spec.observations:  # rows that never end must pass the check too
            self._buffers.final_obs[leaf.name][...] = leaf.low if leaf.kind == "discrete" else 0
        self._totals = np.zeros((self.n_envs, 2))  # each episode's reward and length so far
        self._info_totals = {key: np.zeros(self.n_envs) for key in self.info_keys}
        self._resetting = []
        try:
            self._write(obs, info, may_be_last=np.zeros(self.n_envs, bool))
        except BadOutputError as error:
            raise EnvError(
                f"{self._factory.name} returned a bad value in reset: {error}."
            ) from None
        return self._buffers.obs

    def _first_spec(self, obs: Any, info: dict[str, Any]) -> EnvSpec:
        env = self._env
        declared = EnvSpec.of(env.single_observation_space, env.single_action_space, self._stacked)
        gives_masks = MASK in info or bool(self._masks)
        spec = completed(declared, lambda leaf: np.asarray(leaf.pick(obs)), gives_masks)
        return agreed([spec.description], self.trained_spec)

    def _prepare_ends(self, info: dict[str, Any]) -> dict[str, Any]:
        """Settle the mode in a step that ends episodes, and return its info in today's form."""
        if self._mode is None:
            self._mode = autoreset.mode_shown_by(info, self._factory.name)
            self._mode_is_in_doubt = True
        has_finals = autoreset.final_observations(info) is not None
        if self._mode == Mode.SAME_STEP and not has_finals:
            self._stand_in_for_finals()
        self._mode_is_in_doubt |= has_finals  # which a next-step environment has no need of
        return autoreset.with_batched_final_info(info)

    def _stand_in_for_finals(self) -> None:
        """End episodes on the observation before their last, where the last is not to be had."""
        buffers = self._buffers
        for name, array in buffers.obs.items():
            buffers.final_obs[name][...] = array
        if buffers.truncated.any():
            logging.log_first_n(
                logging.WARNING,
                "%s resets in the step that ends an episode, and gives no info['final_obs']. A "
                "truncated episode is bootstrapped from the observation before its last.",
                1,
                self._factory.name,
            )

    def _track(self, info: dict[str, Any], ended: np.ndarray, skipped: list[int]) -> None:
        """Publish the tracked numbers of this step's info, and add them to the episodes'."""
        stepped = np.ones(self.n_envs, bool)
        stepped[skipped] = False
        sources = [(info, stepped)]
        if self._mode == Mode.SAME_STEP and "final_info" in info:
            # Where an episode ended, `info` itself is the next episode's reset's.
            sources = [(info, ~ended), (info["final_info"], ended)]
        for key, published in self._buffers.info.items():
            values = np.zeros(self.n_envs)
            for source, rows in sources:
                values[rows] = read_numbers(source, key, rows, self._factory.name)
            published[...] = values
            self._info_totals[key] += values

    def _write(self, obs: Any, info: dict[str, Any], may_be_last: np.ndarray) -> None:
        for leaf in self.spec.observations:
            target = self._buffers.obs[leaf.name]
            given = np.asarray(leaf.pick(obs))
            if given.shape != target.shape:
                raise BadOutputError(f"{leaf.name} has shape {given.shape}, not {target.shape}")
            target[...] = self._casts.checked(given, leaf)
        self._check(self._obs_check)
        if self.spec.masked:
            masks = self._buffers.obs[MASK]
            if self.spec.mask_in_observation:
                given = np.concatenate(self.spec.mask_parts(self._buffers.obs), 1)
            else:
                given = as_arrays(self._masks()) if self._masks else info[MASK]
            masks[...] = self._mask_rows(given)
            stuck = ~allows_an_action(masks, self.spec.choices)
            if (bad := stuck & ~may_be_last).any():
                raise BadOutputError(f"environment {bad.argmax()}'s action mask allows no action")
            masks[stuck] = True

    def _mask_rows(self, masks: Any) -> list[np.ndarray]:
        none = np.zeros(sum(self.spec.choices), bool)
        return [none if mask is None else as_mask(mask, self.spec.choices) for mask in masks]

    def _end_episodes(self, ended: np.ndarray, info: dict[str, Any]) -> LastInfos:
        """Publish the ends of episodes, and start the next ones as the autoreset mode requires."""
        buffers = self._buffers
        rows = ended.nonzero()[0].tolist()
        buffers.episode_reward[...], buffers.episode_length[...] = self._totals.T
        self._totals[ended] = 0
        for key, totals in self._info_totals.items():
            buffers.episode_info[key][...] = totals
            totals[ended] = 0
        last_info = info.get("final_info", {}) if self._mode == Mode.SAME_STEP else info
        last_infos = {row: numbers_in(row_of(last_info, row)) for row in rows}
        if self._mode == Mode.SAME_STEP:
            if (finals := autoreset.final_observations(info)) is not None:
                self._write_finals(rows, finals, last_info)
            return last_infos

        for name, array in buffers.obs.items():
            buffers.final_obs[name][ended] = array[ended]
        if self._mode == Mode.NEXT_STEP:
            self._resetting = rows
        else:
            obs, fresh_info = self._exchange.reset_some(ended)
            kept = buffers.obs[MASK].copy() if self.spec.masked else None
            self._write(obs, fresh_info, may_be_last=~ended)
            if kept is not None:  # the reset's info speaks only of those that were reset
                buffers.obs[MASK][~ended] = kept[~ended]
        return last_infos

    def _write_finals(self, rows: list[int], finals: Any, info: dict[str, Any]) -> None:
        """Publish final observations, given one for each environment or batched like `obs`."""
        target = self._buffers.final_obs
        batched = isinstance(finals, dict | tuple)
        for row in rows:
            for leaf in self.spec.observations:
                value = leaf.pick(finals)[row] if batched else pick_leaf(finals[row], leaf)
                target[leaf.name][row] = self._casts.checked(np.asarray(value), leaf)
            if self.spec.mask_in_observation:
                target[MASK][row] = self.spec.masks_in(take(target, np.array([row])))[0]
            elif self.spec.masked:
                (mask,) = self._mask_rows([info[MASK][row] if MASK in info else None])
                target[MASK][row] = mask if allows_an_action(mask, self.spec.choices) else True
        self._check(self._final_check)

    def _check(self, check: ValueCheck) -> None:
        if fault := check.fault():
            raise BadOutputError(f"in environment {fault[0]}, {fault[1]}")
