"""Vector environments written in C++ by others: ale-py's for Atari, and envpool's."""

import importlib.util
import inspect
from typing import Any

import gin
import gymnasium as gym
import numpy as np

from trainer.envs.atari import Atari
from trainer.envs.factory import EnvFactory
from trainer.envs.vector.adapter import Mode, VectorAdapter
from trainer.envs.vector.base import Step
from trainer.system.machine import usable_cores


class AleVector(VectorAdapter):
    """Takes its settings from the `Atari` wrapper that it stands in for."""

    _stacked = True

    @staticmethod
    def serves(factory: EnvFactory) -> bool:
        is_game = "game" in getattr(factory.source, "kwargs", {})
        return is_game and not factory.kwargs and [w for w, _ in factory.wrappers] == [Atari]

    def _make(self) -> Any:
        from ale_py.vector_env import AtariVectorEnv

        defaults = {k: p.default for k, p in inspect.signature(Atari.__init__).parameters.items()}
        self._settings = s = defaults | gin.get_bindings(Atari) | self._factory.wrappers[0][1]
        game = self._factory.source.kwargs  # type: ignore[union-attr]
        env = AtariVectorEnv(
            game["game"],
            self.n_envs,
            num_threads=min(usable_cores(), self.n_envs),
            max_num_frames_per_episode=game.get("max_num_frames_per_episode", 108_000),
            repeat_action_probability=game["repeat_action_probability"],
            autoreset_mode=Mode.SAME_STEP,
            img_height=s["screen_size"],
            img_width=s["screen_size"],
            stack_num=s["frame_stack"],
            frameskip=s["frame_skip"],
            noop_max=s["noop_max"],
            reward_clipping=False,  # we report the game's score, and clip afterwards
        )
        self._lives = np.zeros(self.n_envs, int)
        return self._wrap(env)

    def _write(self, obs: Any, info: dict[str, Any], may_be_last: np.ndarray) -> None:
        super()._write(obs, info, may_be_last)
        self._lost = (info["lives"] < self._lives) & ~may_be_last
        self._lives = info["lives"].copy()

    def step(self, action: np.ndarray) -> Step:
        step, b = super().step(action), self._buffers
        if self._settings["clip_reward"]:
            np.sign(b.reward, out=b.reward)
        if self._settings["terminal_on_life_loss"] and self._lost.any():
            b.terminated |= self._lost
            b.final_obs["observation"][self._lost] = b.obs["observation"][self._lost]
            step = step._replace(ended=sorted([*step.ended, *self._lost.nonzero()[0].tolist()]))
        frames = self._settings["frame_skip"]  # lengths are in frames, as on the other backends
        return step._replace(episodes=[e._replace(length=e.length * frames) for e in step.episodes])


class EnvPool(VectorAdapter):
    @staticmethod
    def serves(factory: EnvFactory) -> bool:
        if factory.wrappers or factory.kwargs or not importlib.util.find_spec("envpool"):
            return False
        import envpool

        return hasattr(factory.source, "id") and factory.name in envpool.list_all_envs()

    def _make(self) -> Any:
        return self._wrap(_Pool(self._factory.name, self.n_envs))


class _Pool(gym.vector.VectorEnv):
    """Envpool with resets left to the caller, which costs no step. It is seeded only when made."""

    def __init__(self, name: str, n_envs: int) -> None:
        self._name, self.num_envs = name, n_envs
        self.metadata = {"autoreset_mode": Mode.DISABLED}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        import envpool

        if options is None:
            threads = min(usable_cores(), self.num_envs)
            self._pool = envpool.make_gymnasium(
                self._name, num_envs=self.num_envs, seed=seed, num_threads=threads
            )
            self.single_observation_space = self._pool.single_observation_space
            self.single_action_space = self._pool.single_action_space
            self._obs, _ = self._pool.reset()
            return self._obs, {}
        fresh, info = self._pool.reset(options["reset_mask"].nonzero()[0].astype(np.int32))
        _assign_rows(self._obs, info["env_id"], fresh)
        return self._obs, {}

    def step(self, actions: Any) -> Any:
        self._obs, reward, terminated, truncated, _ = self._pool.step(actions)
        return self._obs, reward, terminated, truncated, {}


def _assign_rows(target: Any, rows: np.ndarray, values: Any) -> None:
    if isinstance(target, dict):
        for key in target:
            _assign_rows(target[key], rows, values[key])
    else:
        target[rows] = values
