"""Play episodes with a policy, on environments and seeds of their own."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from absl import logging

from trainer.accelerate.capture import Accelerator
from trainer.envs.spec import EnvSpec, Obs
from trainer.envs.vector.base import Episode, Step, VecEnv
from trainer.experience.datasets.episodes import EpisodeGatherer, RecordedEpisode
from trainer.networks.policy import Policy
from trainer.run import generators
from trainer.run.actor import Acting, Actor
from trainer.system.seeds import EVALUATION_ACTIONS, derive_seed
from trainer.system.signals import StopRequested


def prepare_evaluation(envs: VecEnv, seed: int) -> EnvSpec:
    """Reset environments to learn their whole spec. Playing from `seed` begins with that reset."""
    envs.reset_for_quotas(derive_seed(seed, 0), [1] * envs.n_envs)
    return envs.spec


def evaluation_actor(
    policy: Policy, envs: VecEnv, accelerator: Accelerator, deterministic: bool
) -> Actor:
    """An actor for these environments, whose making moves no random generator."""
    with generators.seeded(0):
        return Actor(policy, envs.n_envs, accelerator, deterministic)


class Player:
    """Plays episodes with a policy, shared evenly among the environments.

    Taking the first episodes to finish instead would favour short ones.
    """

    def __init__(
        self,
        actor: Acting,
        envs: VecEnv,
        max_steps: int,
        record: Callable[[RecordedEpisode], object] | None = None,
    ) -> None:
        self.actor = actor
        self.envs = envs
        self._max_steps = max_steps
        self._record = record

    def play(
        self, count: int, seed: int, each_step: Callable[[], object] = lambda: None
    ) -> list[Episode]:
        """Play `count` episodes, which depend on `seed` alone. `each_step` may raise to stop."""
        n_envs = self.envs.n_envs
        wanted = [len(range(env, count, n_envs)) for env in range(n_envs)]
        played: list[list[Episode]] = [[] for _ in wanted]
        recording = _Recording(self.envs.spec, n_envs, self._record)
        with generators.seeded(derive_seed(seed, EVALUATION_ACTIONS)), self._undone_if_stopped():
            while (done := sum(map(len, played))) < count:
                quotas = [quota - len(own) for quota, own in zip(wanted, played, strict=True)]
                for episode in self._episodes(
                    quotas, derive_seed(seed, done), each_step, recording
                ):
                    played[episode.env].append(episode)
        return [played[number % n_envs][number // n_envs] for number in range(count)]

    def running_episodes(self) -> list[Episode]:
        """Each environment's episode, as it counts if it is cut off now."""
        return self.envs.running_episodes()

    @contextlib.contextmanager
    def _undone_if_stopped(self) -> Iterator[None]:
        """Put the environments' own state back on a signal, since a resumed run plays again."""
        before = self.envs.own_states()
        try:
            yield
        except StopRequested:
            self.envs.load_own_states(before)
            raise

    def _episodes(
        self, quotas: list[int], seed: int, each_step: Callable[[], object], recording: "_Recording"
    ) -> Iterator[Episode]:
        """Reset once, and play each environment's quota, or up to an episode that is cut off."""
        actor = self.actor
        obs = self.envs.reset_for_quotas(seed, quotas)
        actor.restart(range(self.envs.n_envs))
        left = {env: quota for env, quota in enumerate(quotas) if quota}
        began = dict.fromkeys(left, 0)  # the number of the step before each one's episode
        recording.begin(obs, left)
        number = 0
        while left:
            each_step()
            actor.refresh(number)
            action = actor(obs)
            step = self.envs.step(action)
            number += 1
            obs = step.obs
            recording.add(action, step)
            actor.restart([*step.ended, *step.skipped])
            ended = [episode for episode in step.episodes if episode.env in left]
            for episode in ended:
                left[episode.env] -= 1
                began[episode.env] = number
            if number >= self._max_steps:
                overdue = [env for env in left if number - began[env] >= self._max_steps]
                ended += self._cut_off(overdue)
                left |= dict.fromkeys(overdue, 0)
            for episode in ended:
                recording.end(episode.env, is_last=not left[episode.env])
                if not left[episode.env]:
                    del left[episode.env]
                yield episode

    def _cut_off(self, envs: list[int]) -> list[Episode]:
        if not envs:
            return []
        logging.log_first_n(
            logging.WARNING,
            "An evaluation episode had not ended after %d steps (train_rl.eval_max_steps). It "
            "counts with its return so far.",
            1,
            self._max_steps,
        )
        running = self.running_episodes()
        return [running[env] for env in envs]


class _Recording:
    """Hands the steps of an evaluation's episodes to `record`, if any, in the episodes' order."""

    def __init__(
        self, spec: EnvSpec, n_envs: int, record: Callable[[RecordedEpisode], object] | None
    ) -> None:
        self._record = record
        self._gatherer = EpisodeGatherer(spec)
        # By environment: the parts of the episode under way, and episodes that wait their turn.
        self._parts: list[list[RecordedEpisode]] = [[] for _ in range(n_envs)]
        self._waiting: list[list[list[RecordedEpisode]]] = [[] for _ in range(n_envs)]
        self._turn = 0

    def begin(self, obs: Obs, envs: Iterable[int]) -> None:
        if self._record:
            self._gatherer.begin(obs, envs)

    def add(self, action: np.ndarray, step: Step) -> None:
        if self._record:
            self._gatherer.add(action, step)

    def end(self, env: int, is_last: bool) -> None:
        """An episode has ended. After one that `is_last`, its environment is passed over."""
        if not self._record:
            return
        if is_last:
            self._gatherer.end(env)
        for part in self._gatherer.take():
            self._parts[part.env].append(part)
        self._waiting[env].append(self._parts[env])
        self._parts[env] = []
        while self._waiting[self._turn]:
            for part in self._waiting[self._turn].pop(0):
                self._record(part)
            self._turn = (self._turn + 1) % len(self._waiting)
