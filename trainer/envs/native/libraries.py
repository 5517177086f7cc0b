"""Vector environments written in C++ by others: ale-py's for Atari, and envpool's."""

import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from trainer.envs import info_keys
from trainer.envs.atari import Atari
from trainer.envs.factory import EnvFactory
from trainer.envs.spec import Obs
from trainer.envs.vector.adapter import Mode, VectorAdapter
from trainer.envs.vector.base import Step
from trainer.errors import ConfigError
from trainer.system.machine import usable_cores

_FIRE = 1  # its place among the actions of a game that waits for it


class AleVector(VectorAdapter):
    """ale-py's vector environment, with the settings of the `Atari` wrapper that it replaces.

    That wrapper presses FIRE inside `reset`. Here all games step together, so a game that waits
    for FIRE gets it in place of its next action, and that step is marked as skipped.
    """

    _stacked = True

    @staticmethod
    def serves(factory: EnvFactory) -> bool:
        is_game = "game" in getattr(factory.source, "kwargs", {})
        return is_game and not factory.kwargs and [w for w, _ in factory.wrappers] == [Atari]

    def track_info(self, keys: Sequence[str]) -> None:
        """Refuse any key: at a game's last step, ale-py gives the next game's info."""
        if keys:
            raise ConfigError(
                f"NativeVecEnv cannot track '{keys[0]}' in {self._factory.name}: ale-py's vector "
                "environment leaves out the info of a game's last step. Use SubprocVecEnv.",
                info_keys.SETTING,
            )

    def _make(self) -> Any:
        from ale_py import Action
        from ale_py.vector_env import AtariVectorEnv

        defaults = {k: p.default for k, p in inspect.signature(Atari.__init__).parameters.items()}
        _, arguments = self._factory.wrappers[0]
        settings = defaults | gin.get_bindings(Atari) | arguments
        self._settings = settings
        game = self._factory.source.kwargs  # type: ignore[union-attr]
        env = AtariVectorEnv(
            game["game"],
            self.n_envs,
            num_threads=min(usable_cores(), self.n_envs),
            max_num_frames_per_episode=game.get("max_num_frames_per_episode", 108_000),
            repeat_action_probability=game["repeat_action_probability"],
            autoreset_mode=Mode.SAME_STEP,
            img_height=settings["screen_size"],
            img_width=settings["screen_size"],
            stack_num=settings["frame_stack"],
            frameskip=settings["frame_skip"],
            noop_max=settings["noop_max"],
            reward_clipping=False,  # we report the game's score, and clip afterwards
            use_fire_reset=False,  # it presses for one frame, which a sticky action may swallow
        )
        self._needs_fire = env.ale.get_action_set()[_FIRE] == Action.FIRE
        self._lives = np.zeros(self.n_envs, int)
        return self._wrap(env)

    def _reset(self, seed: int) -> Obs:
        obs = super()._reset(seed)
        self._waiting = list(range(self.n_envs)) if self._needs_fire else []
        return self.step(np.zeros(self.n_envs, int)).obs if self._waiting else obs

    def _write(self, obs: Any, info: dict[str, Any], may_be_last: np.ndarray) -> None:
        super()._write(obs, info, may_be_last)
        self._lost = (info["lives"] > 0) & (info["lives"] < self._lives) & ~may_be_last
        self._lives = info["lives"].copy()

    def step(self, action: np.ndarray) -> Step:
        firing = self._waiting
        action = action.copy()
        action[firing] = _FIRE
        step = super().step(action)
        buffers = self._buffers
        buffers.reward[firing] = 0
        self._lost[firing] = False
        if self._settings["clip_reward"]:
            np.sign(buffers.reward, out=buffers.reward)
        if self._settings["terminal_on_life_loss"] and self._lost.any():
            buffers.terminated |= self._lost
            buffers.final_obs["observation"][self._lost] = buffers.obs["observation"][self._lost]
            step = step._replace(ended=sorted([*step.ended, *self._lost.nonzero()[0].tolist()]))
        frames = self._settings["frame_skip"]  # lengths are in frames, as on the other backends
        episodes = [episode._replace(length=episode.length * frames) for episode in step.episodes]
        self._waiting = list(step.ended) if self._needs_fire else []
        return step._replace(episodes=episodes, skipped=firing)


class EnvPool(VectorAdapter):
    """One of envpool's tasks, as a vector backend."""

    @staticmethod
    def serves(factory: EnvFactory) -> bool:
        if factory.wrappers or factory.kwargs or not importlib.util.find_spec("envpool"):
            return False
        import envpool

        return factory.is_registered and factory.name in envpool.list_all_envs()

    def _make(self) -> Any:
        self._pool = _Pool(self._factory.name, self.n_envs)
        return self._wrap(self._pool)

    def _track(self, info: dict[str, Any], ended: np.ndarray, skipped: list[int]) -> None:
        super()._track(self._pool.last_info, ended, skipped)


class _Pool(gym.vector.VectorEnv):
    """Envpool with resets left to the caller, which costs no step. It is seeded only when made."""

    def __init__(self, name: str, n_envs: int) -> None:
        self._name = name
        self.num_envs = n_envs
        self.last_info: dict[str, Any] = {}  # kept apart, or its counters would all be logged
        self.metadata = {"autoreset_mode": Mode.DISABLED}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        import envpool

        if options is None:
            threads = min(usable_cores(), self.num_envs)
            self._pool = envpool.make_gymnasium(
                self._name, num_envs=self.num_envs, seed=seed, num_threads=threads
            )
            self.single_observation_space = self._pool.single_observation_space
            self.single_action_space = _in_float32(self._pool.single_action_space)
            self._obs, _ = self._pool.reset()
            return self._obs, {}
        fresh, info = self._pool.reset(options["reset_mask"].nonzero()[0].astype(np.int32))
        _assign_rows(self._obs, info["env_id"], fresh)
        return self._obs, {}

    def step(self, actions: Any) -> Any:
        self._obs, reward, terminated, truncated, self.last_info = self._pool.step(actions)
        return self._obs, reward, terminated, truncated, {}


def _in_float32(space: Any) -> Any:
    """Gymnasium's actions for a task. Envpool declares MuJoCo's as float64, and takes either."""
    if isinstance(space, gym.spaces.Box) and space.dtype == np.float64:
        return gym.spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space


def _assign_rows(target: Any, rows: np.ndarray, values: Any) -> None:
    if isinstance(target, dict):
        for key in target:
            _assign_rows(target[key], rows, values[key])
    else:
        target[rows] = values
