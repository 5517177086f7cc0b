"""Gather the steps of several environments into episodes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.vector.base import Step

MAX_EPISODE_BYTES = 1 << 30  # of observations; a longer episode goes on as a new one


class RecordedEpisode(NamedTuple):
    """One environment's episode, from its first observation to its last."""

    env: int
    obs: Obs  # one more than the steps
    action: np.ndarray  # packed
    reward: np.ndarray
    terminated: bool  # or else truncated


class EpisodeGatherer:
    """The episodes under way, and in `finished` those that wait for the caller to take them."""

    def __init__(self, spec: EnvSpec) -> None:
        self.finished: list[RecordedEpisode] = []
        self._observations = spec.observation_layout()
        self._layout = self._observations | {
            "action": spec.action_layout(),
            "reward": ((), np.dtype(np.float64)),
        }
        size = sum(np.zeros(*leaf).nbytes for leaf in self._observations.values())
        self._most_reward_bytes = 8 * max(MAX_EPISODE_BYTES // size, 1)
        self._running: dict[int, dict[str, bytearray]] = {}

    def begin(self, obs: Obs, envs: Iterable[int]) -> None:
        """These environments start an episode. One that they were in ends as truncated."""
        for env in envs:
            self.end(env)
            self._running[env] = columns = {name: bytearray() for name in self._layout}
            for name in self._observations:
                columns[name] += obs[name][env].tobytes()

    def wait(self, envs: Iterable[int]) -> None:
        """These are in episodes whose start was not seen. They begin with their next one."""
        self._running |= {env: {} for env in envs}

    def add(self, action: np.ndarray, step: Step) -> None:
        reward = step.reward.astype(np.float64)
        ended = set(step.ended)
        restarting = []
        for env, columns in self._running.items():
            if env in step.skipped or not columns:
                if env in step.skipped or env in ended:
                    restarting.append(env)
                continue
            obs = step.final_obs if env in ended else step.obs
            for name in self._observations:
                columns[name] += obs[name][env].tobytes()
            columns["action"] += action[env].tobytes()
            columns["reward"] += reward[env].tobytes()
            if env in ended or len(columns["reward"]) >= self._most_reward_bytes:
                restarting.append(env)
        for env in sorted(restarting):
            self.end(env, terminated=env in ended and bool(step.terminated[env]))
        self.begin(step.obs, restarting)

    def end(self, env: int, terminated: bool = False) -> None:
        """The environment's steps are passed over from here, until it begins again."""
        columns = self._running.pop(env, None)
        if columns and columns["reward"]:
            arrays = {
                name: np.frombuffer(columns[name], dtype).reshape(-1, *shape)
                for name, (shape, dtype) in self._layout.items()
            }
            action, reward = arrays.pop("action"), arrays.pop("reward")
            self.finished.append(RecordedEpisode(env, arrays, action, reward, terminated))

    def take(self) -> list[RecordedEpisode]:
        finished, self.finished = self.finished, []
        return finished

    def state_dict(self) -> dict[int, Any]:
        return {
            env: {name: bytes(column) for name, column in columns.items()}
            for env, columns in self._running.items()
        }

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._running = {
            env: {name: bytearray(column) for name, column in columns.items()}
            for env, columns in state.items()
        }
