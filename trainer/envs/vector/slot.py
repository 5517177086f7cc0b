"""One environment at its row of the buffers: seeding, autoreset, episode totals and restoring."""

import contextlib
import inspect
import math
from typing import Any, NamedTuple

import numpy as np

from trainer.envs import suites
from trainer.envs.casts import CastWatch
from trainer.envs.completion import completed
from trainer.envs.factory import OLD_GYM_ADVICE, EnvFactory
from trainer.envs.games.joint import JointEnv
from trainer.envs.info_keys import read_number
from trainer.envs.journal import MAX_REPLAY_STEPS, Journal
from trainer.envs.layers import Layers
from trainer.envs.outputs import ValueCheck, numbers_in
from trainer.envs.spec import (
    MASK,
    BadOutputError,
    EnvSpec,
    Obs,
    allows_an_action,
    as_mask,
    pick_leaf,
)
from trainer.envs.statistics import Normalizers, Statistics
from trainer.envs.taps import as_reward
from trainer.envs.vector.base import Episode
from trainer.envs.vector.buffers import Buffers
from trainer.envs.wrappers import is_frame_stack
from trainer.errors import ConfigError
from trainer.system.seeds import derive_seed


class Progress(NamedTuple):
    """Which episode an environment is in, and that episode's totals so far."""

    seed: int
    episode: int
    length: int
    reward: float
    info_totals: dict[str, float]


class Slot:
    """One environment, which writes its results into row `index` of the buffers."""

    def __init__(self, factory: EnvFactory, index: int, casts: CastWatch) -> None:
        self.index = index
        self._name = factory.name
        self._who = f"Environment {index} ({factory.name})"
        self.env, self.raw = factory.build(index)
        self.layers = Layers(self.env)
        self.normalizers = Normalizers(self.layers)
        self._mask_owner: Any = None
        self._untracked_call = ""  # a method that may have changed what no state_dict holds
        stacked = any(map(is_frame_stack, self.layers))
        self.spec = EnvSpec.of(
            suites.true_observation_space(self.env), self.env.action_space, stacked
        )
        self.journal = Journal(*self.spec.action_layout())
        self._obs: Obs = {}  # its rows, once it has buffers
        self.casts = casts
        self._seed = 0
        self.episode = 0
        self.length = 0
        self._reward = 0.0
        self._info_totals: dict[str, float] = {}  # like the journal, since the last true reset
        self._first: tuple[Any, Any] | None = None  # a reset's result that is not yet published

        # An evaluation plays a quota of episodes, and must cost no reset beyond theirs.
        self._quota: int | None = None
        self.is_resting = False  # It has played its quota, and takes no steps.
        self._before_reset: list[Any] | None = None  # its own state before the latest reset
        self._kept: Obs = {}  # an observation to publish again, in place of a reset's

    def begin(self, seed: int, episode: int = 0, quota: int | None = None) -> EnvSpec:
        """Reset, before there are buffers to write to. The first reset completes the spec.

        With a `quota` it rests after so many episodes, and a reset that it has already made with
        this seed serves as the first.
        """
        is_ready = self._is_unplayed and (seed, episode) == (self._seed, self.episode)
        self._quota = quota
        self.is_resting = quota == 0
        if self.is_resting or (quota and is_ready):
            self._kept = self._published_obs()
            return self.spec
        self._undo_unplayed_reset()
        self._seed = seed
        self.episode = episode
        self._first = self._reset()
        if not self._obs:  # or else the spec is settled
            obs, info = self._first
            if not isinstance(self.env, JointEnv):  # whose masks are always in its info
                self._mask_owner = self.layers.owner("action_masks")
            gives_masks = self._mask_owner is not None or MASK in info
            self.spec = completed(self.spec, lambda leaf: pick_leaf(obs, leaf), gives_masks)
        return self.spec

    def attach(self, buffers: Buffers) -> None:
        """Write into these buffers from now on, starting with what `begin` left unpublished."""
        self._buffers = buffers
        self.spec = buffers.spec
        self._info = buffers.info
        row = slice(self.index, self.index + 1)
        self._obs = {name: array[self.index, ...] for name, array in buffers.obs.items()}
        self._final = {name: array[self.index, ...] for name, array in buffers.final_obs.items()}
        finals = {name: array[row] for name, array in buffers.final_obs.items()}
        self._check_final = ValueCheck(self.spec.observations, finals)
        # The usual case, one array that needs no watched cast and no mask, is written directly.
        self._whole_obs = self._obs["observation"] if list(self._obs) == ["observation"] else None
        self._is_float = self._whole_obs is not None and self._whole_obs.dtype.kind == "f"
        if self._first is not None:
            self._start_episode(*self._first)
            self._first = None
        while self._kept:
            name, value = self._kept.popitem()
            self._obs[name][...] = value

    def step(self, action: Any) -> dict[str, float] | None:
        """Take one action. Returns None, or the numbers in `info` if the episode ended."""
        result = self.env.step(action)
        if len(result) != 5:
            raise ConfigError(f"{self._name}.step returns {len(result)} values. {OLD_GYM_ADVICE}")
        obs, reward, terminated, truncated, info = result
        self.length += 1
        if not isinstance(reward, float):
            reward = self._as_reward(reward)
        if not math.isfinite(reward):
            raise BadOutputError(f"the reward is {reward}")
        self._buffers.reward[self.index] = reward
        self._reward += reward
        if self._info:
            self._track(info)
        if terminated or truncated:
            return self._end_episode(obs, bool(terminated), info)
        row = self._whole_obs
        if (
            row is not None
            and type(obs) is np.ndarray
            and obs.shape == row.shape
            and (self._is_float or obs.dtype == row.dtype)
        ):
            row[...] = obs
            if info:
                self._refuse_late_mask(info)
        else:
            self._write(obs, info, self._obs)
        return None

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method of the environment or of a wrapper, or read an attribute."""
        if self.layers.owner(name) is None:
            raise AttributeError(f"{self._name} has no method or attribute '{name}'")
        found = self.find(name)
        if not callable(found):
            return found
        self._undo_unplayed_reset()
        result = found(*args, **kwargs)
        if self.layers.stateful:
            self.journal.add_event("state", self.own_state())
        elif args or kwargs:
            self._untracked_call = name
        return result

    def running_episode(self) -> Episode:
        """The episode's totals so far. Its reward and length are from under any wrappers."""
        info_totals = {key: self._info_totals.get(key, 0.0) for key in self._info}
        return Episode(self.index, *self._totals(), {}, info_totals)

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "episode": self.episode,
            "totals": (self._reward, self.length),
            "info_totals": dict(self._info_totals),
            "journal": self.journal.state_dict(),
            "untracked_call": self._untracked_call,
            "own": self.own_state(),
            "statistics": self.normalizers.state_dict(),
            "obs": self._published_obs(),
        }

    def restore(self, state: dict[str, Any], replay: bool) -> str | None:
        """Replay the episode of `state`. If that fails, start a new one and return the reason."""
        self._seed = state["seed"]
        self.episode = state["episode"]
        self._buffers.episode_number[self.index] = self.episode
        if not replay:
            cause = "restore_envs is off"
        elif "journal" not in state:
            cause = "the checkpoint is from another kind of backend"
        elif name := state["untracked_call"]:
            cause = f"without a state_dict, whatever calls of {name} had changed is lost"
        elif not state["journal"]["whole"]:
            cause = f"the episode is longer than {MAX_REPLAY_STEPS:,} steps"
        else:
            self.journal.load_state_dict(state["journal"])
            self._reward, self.length = state["totals"]
            self._info_totals = dict(state.get("info_totals", {}))
            same = self._replay() == self._reward and all(
                np.array_equal(row, state["obs"][name]) for name, row in self._obs.items()
            )
            cause = "" if same else "the same seed and actions led to another observation or reward"
        if "own" in state:
            self.load_own_state(state["own"])
        self.normalizers.load_state_dict(state.get("statistics", {}))
        if cause:
            self.start_next_episode()
        return cause or None

    def start_next_episode(self) -> None:
        self.episode += 1
        self._start_episode(*self._reset())

    def take_over(self, state: dict[str, Any]) -> None:
        """As `restore`, for a caller who will set the environment's attributes itself."""
        totals = dict(state.get("info_totals", {}))
        reward, length = state["totals"]
        self.progress = Progress(state["seed"], state["episode"], length, reward, totals)
        self._buffers.episode_number[self.index] = self.episode
        self._untracked_call = state["untracked_call"]
        self.load_own_state(state["own"])
        self.normalizers.load_state_dict(state["statistics"])
        for name, row in self._obs.items():
            row[...] = state["obs"][name]

    @property
    def progress(self) -> Progress:
        return Progress(self._seed, self.episode, self.length, self._reward, self._info_totals)

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self._seed, self.episode, self.length, self._reward, self._info_totals = progress

    def _replay(self) -> float | None:
        """Replay the journal. Returns the reward since the last reset, or None if it ends early."""
        ended = False
        total = 0.0
        for kind, data in self.journal.entries():
            if kind == "state":
                self.load_own_state(data)
            elif kind == "statistics":
                self.normalizers.load_state_dict(data)
            elif kind == "reset":
                obs, info = self.env.reset(seed=data)
                ended = False
                total = 0.0
                self._write(obs, info, self._obs)
            elif ended:  # earlier than it did the first time
                return None
            elif kind == "action":
                obs, reward, terminated, truncated, info = self.env.step(self.spec.unpack(data)[0])
                ended = bool(terminated or truncated)
                total += as_reward(reward)
                self._write(obs, info, self._obs, last=ended)
        return total

    def _track(self, info: Any) -> None:
        """Publish the tracked numbers of this step's info, and add them to the episode's."""
        for key, values in self._info.items():
            value = read_number(info, key, self._who)
            values[self.index] = value
            self._info_totals[key] = self._info_totals.get(key, 0.0) + value

    def _totals(self) -> tuple[float, int]:
        """The episode's reward and length so far, from under any wrappers if it can be."""
        if self.raw is None or not self.raw.is_counted:
            return self._reward, self.length
        return self.raw.reward, self.raw.length

    def _end_episode(self, obs: Any, terminated: bool, info: Any) -> dict[str, float]:
        """Publish the episode's end and start the next. Returns the numbers in its last info."""
        buffers = self._buffers
        row = self.index
        self._write(obs, info, self._final, last=True)
        if fault := self._check_final.fault():
            raise BadOutputError(fault[1])
        if terminated:
            buffers.terminated[row] = True
        else:
            buffers.truncated[row] = True
        buffers.episode_reward[row], buffers.episode_length[row] = self._totals()
        for key, totals in buffers.episode_info.items():
            totals[row] = self._info_totals[key]
        last_numbers = numbers_in(info)

        if self._quota is None:
            self.start_next_episode()
        else:
            self._go_on_in_quota(self._quota, terminated)
        if self._game_goes_on:
            buffers.episode_length[row] = 0
        return last_numbers

    def _go_on_in_quota(self, quota: int, terminated: bool) -> None:
        """Start the quota's next episode, or rest.

        Where a wrapper ended the last one, only a reset shows whether the game goes on. That reset
        has the first episode's seed, so the next evaluation can begin with it.
        """
        ended = self.episode
        self.episode = (ended + 1) % quota
        is_last = self.episode == 0
        timed_out = not terminated and suites.step_limit(self.find) is not None
        if is_last and (self.raw is None or self.raw.is_over or timed_out):
            self._game_goes_on = False
        else:
            self._start_episode(*self._reset())
        if self._game_goes_on:
            self.episode = ended
        else:
            self.is_resting = is_last

    @property
    def _is_unplayed(self) -> bool:
        """Whether an evaluation has reset the environment, and done nothing with it since."""
        return self._before_reset is not None and self.length == 0

    def _undo_unplayed_reset(self) -> None:
        """Take back what can be of a reset that will not be played, such as a scenario's turn."""
        if self._is_unplayed:
            self.load_own_state(self.own_state())

    def _published_obs(self) -> Obs:
        return {name: row.copy() for name, row in self._obs.items()}

    def _reset(self) -> tuple[Any, Any]:
        """Reset the environment with its episode's seed, and return the observation and info."""
        seed = derive_seed(self._seed, self.index, self.episode)
        own_state = self.own_state()
        statistics = self.normalizers.state_dict() if self.normalizers else None
        resets_before = self.raw.resets if self.raw else 0
        self._reward = 0.0
        self.length = 0
        try:
            result = self.env.reset(seed=seed)
        except TypeError:
            accepted = inspect.signature(self.layers[-1].reset).parameters.values()
            if any(p.name == "seed" or p.kind == p.VAR_KEYWORD for p in accepted):
                raise
            raise ConfigError(f"{self._name}.reset takes no seed. {OLD_GYM_ADVICE}") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ConfigError(f"{self._name}.reset returns no info dict. {OLD_GYM_ADVICE}")
        # A wrapper may end an episode, at a lost life say, and let the game underneath go on.
        self._game_goes_on = self.raw is not None and 0 < resets_before == self.raw.resets
        if not self._game_goes_on:
            self.journal.clear()
            self._info_totals = {}
        if self.layers.stateful:
            self.journal.add_event("state", own_state)
        if statistics:
            self.journal.add_event("statistics", statistics)
        self.journal.add_event("reset", seed)
        self._before_reset = own_state if self._quota and not self._game_goes_on else None
        return result

    def _start_episode(self, obs: Any, info: Any) -> None:
        self._buffers.episode_number[self.index] = self.episode
        self._write(obs, info, self._obs)

    def _write(self, obs: Any, info: Any, rows: Obs, last: bool = False) -> None:
        for leaf in self.spec.observations:
            rows[leaf.name][...] = self.casts.checked(pick_leaf(obs, leaf), leaf)
        if self.spec.masked:
            rows[MASK][...] = self._mask(rows, info, last)
        elif info:
            self._refuse_late_mask(info)

    def _refuse_late_mask(self, info: Any) -> None:
        if MASK in info and self.spec.choices:
            raise BadOutputError(f"step gives info['{MASK}'], so reset must give it too")

    def _mask(self, rows: Obs, info: Any, last: bool) -> np.ndarray | bool:
        given: Any
        if self.spec.mask_in_observation:
            batch = {leaf.name: rows[leaf.name][None] for leaf in self.spec.mask_leaves}
            given = self.spec.mask_parts(batch)
        elif self._mask_owner is None:
            given = (info or {}).get(MASK)
        else:
            given = self._mask_owner.action_masks
        if callable(given):
            given = given()
        mask = None if given is None else as_mask(given, self.spec.choices)
        if mask is not None and allows_an_action(mask, self.spec.choices):
            return mask
        if last:
            return True
        if mask is None:
            raise BadOutputError(f"info has no '{MASK}', although the first reset's had")
        raise BadOutputError(
            "the action mask allows no action, and the episode has not ended. End it there, or "
            "always allow one action, such as a pass"
        )

    def _as_reward(self, reward: Any) -> float:
        try:
            return as_reward(reward)
        except (TypeError, ValueError):
            raise BadOutputError(f"the reward is {reward!r}, not one number") from None

    def find(self, name: str) -> Any:
        return self.layers.find(name)

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        if self.normalizers:
            self._undo_unplayed_reset()  # whose observation was normalised with the old ones
            self.normalizers.load_state_dict(statistics, frozen)

    def own_state(self) -> list[Any]:
        """The state that outlives episodes. A reset that has not been played does not count."""
        if self._is_unplayed:
            return self._before_reset or []
        if not self.layers.stateful:
            return []
        with self.raw.lifted() if self.raw else contextlib.nullcontext():
            return self.layers.states()

    def load_own_state(self, states: list[Any]) -> None:
        self._before_reset = None
        with self.raw.lifted() if self.raw else contextlib.nullcontext():
            self.layers.load_states(states)

    def close(self) -> None:
        if self.raw:  # The object may be the user's own, and outlive the run.
            self.raw.remove()
        with contextlib.suppress(AttributeError):
            self.env.close()
