"""The classic-control tasks as one compiled vector step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.envs.factory import EnvFactory
from trainer.envs.info_keys import missing_key
from trainer.envs.native import physics
from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.envs.vector.buffers import Buffers
from trainer.errors import ConfigError
from trainer.system.seeds import derive_seed

# The task, and the centre and half-width of the uniform distribution of its first state.
TASKS: dict[str, tuple[int, list[float], list[float]]] = {
    "CartPole-v1": (physics.CARTPOLE, [0] * 4, [0.05] * 4),
    "Acrobot-v1": (physics.ACROBOT, [0] * 4, [0.1] * 4),
    "Pendulum-v1": (physics.PENDULUM, [0, 0], [math.pi, 1]),
    "MountainCar-v0": (physics.MOUNTAIN_CAR, [-0.5, 0], [0.1, 0]),
    "MountainCarContinuous-v0": (physics.MOUNTAIN_CAR_CONTINUOUS, [-0.5, 0], [0.1, 0]),
}


def serves(factory: EnvFactory) -> bool:
    """Whether the factory makes one of the tasks, changed in nothing but its time limit."""
    if factory.wrappers or factory.index_kwarg or set(factory.kwargs) - {"max_episode_steps"}:
        return False
    return factory.is_registered and factory.name in TASKS


class ClassicControl(VecEnv):
    """The vector backend for the `TASKS`. `states` is [env, ...], in Gymnasium's order."""

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        env, _ = factory.build(0)
        self.n_envs = n_envs
        self.spec = EnvSpec.of(env.observation_space, env.action_space)
        time_limit = env.spec.max_episode_steps or -1
        env.close()
        self._name = factory.name
        self._task, self._centre, self._reach = TASKS[factory.name]
        self._seed = 0
        self._buffers = Buffers(self.spec, n_envs)
        self._obs = self._buffers.obs["observation"]
        self._totals = np.zeros((n_envs, 2))  # each episode's reward and length so far
        self.states = np.zeros((n_envs, len(self._centre)))
        self._arguments = (
            self._task,
            time_limit,
            self.states,
            self._buffers.action.reshape(n_envs),
            self._obs,
            self._buffers.reward,
            self._buffers.terminated,
            self._buffers.truncated,
            self._totals,
        )

    def track_info(self, keys: Sequence[str]) -> None:
        """Refuse any key: these tasks have an empty info, as in Gymnasium."""
        if keys:
            raise missing_key({}, keys[0], self._name)

    def reset(self, seed: int) -> Obs:
        self._seed = seed
        for env in range(self.n_envs):
            self._start(env, 0)
        return self._buffers.obs

    def step(self, action: np.ndarray) -> Step:
        buffers = self._buffers
        buffers.action[...] = action
        if not physics.step_all(*self._arguments):
            return buffers.plain_step
        buffers.final_obs["observation"][...] = self._obs
        buffers.episode_reward[...], buffers.episode_length[...] = self._totals.T
        step = buffers.step_with_ends({})
        for env in step.ended:
            self._start(env, buffers.episode_number.item(env) + 1)
        return step

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise ConfigError(f"Native environments have no '{name}'. Use another --vec_env_class.")

    def running_episodes(self) -> list[Episode]:
        totals = enumerate(self._totals.tolist())
        return [Episode(env, reward, int(length), {}) for env, (reward, length) in totals]

    def state_dict(self) -> dict[str, Any]:
        episodes = self._buffers.episode_number.tolist()
        return {
            "envs": [{"seed": self._seed, "episode": episode} for episode in episodes],
            "native": (self.states.copy(), self._totals.copy()),
        }

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        self._seed = state["envs"][0]["seed"]
        self._buffers.episode_number[...] = [env["episode"] for env in state["envs"]]
        if replay and "native" in state:
            self.states[...], self._totals[...] = state["native"]
            for env in range(self.n_envs):
                physics.observe(self._task, self.states[env], self._obs[env])
            return self._buffers.obs, {}
        for env in range(self.n_envs):
            self._start(env, self._buffers.episode_number.item(env) + 1)
        cause = (
            "the checkpoint is from another kind of backend" if replay else "restore_envs is off"
        )
        return self._buffers.obs, dict.fromkeys(range(self.n_envs), cause)

    def close(self) -> None:
        pass

    def _start(self, env: int, episode: int) -> None:
        seed = derive_seed(self._seed, env, episode)
        self.states[env] = [
            centre + reach * (derive_seed(seed, i) / 2**30 - 1)
            for i, (centre, reach) in enumerate(zip(self._centre, self._reach, strict=True))
        ]
        self._buffers.episode_number[env] = episode
        self._totals[env] = 0
        physics.observe(self._task, self.states[env], self._obs[env])
