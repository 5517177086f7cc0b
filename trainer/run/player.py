"""Play episodes with a policy, on environments and seeds of their own."""

import contextlib
from collections.abc import Callable, Iterator

from absl import logging

from trainer.accelerate.capture import Accelerator
from trainer.envs.vector.base import Episode, VecEnv
from trainer.experience.datasets.episodes import EpisodeGatherer, RecordedEpisode
from trainer.networks.policy import Policy
from trainer.run import generators
from trainer.run.actor import Actor
from trainer.system.seeds import EVALUATION_ACTIONS, derive_seed
from trainer.system.signals import StopRequested


class Player:
    """Plays episodes with a policy, in rounds of one for each environment.

    Taking the first episodes to finish instead would favour short ones.
    """

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv,
        accelerator: Accelerator,
        deterministic: bool,
        max_steps: int,
        record: Callable[[RecordedEpisode], object] | None = None,
    ) -> None:
        self.envs = envs
        self._max_steps = max_steps
        self._record = record
        self._gatherer = EpisodeGatherer(envs.spec)  # which follows no environment unless told to
        with generators.seeded(0):
            self.actor = Actor(policy, envs.n_envs, accelerator, deterministic)

    def play(
        self, count: int, seed: int, each_step: Callable[[], object] = lambda: None
    ) -> list[Episode]:
        """Play `count` episodes, which depend on `seed` alone. `each_step` may raise to stop."""
        episodes: list[Episode] = []
        with generators.seeded(derive_seed(seed, EVALUATION_ACTIONS)), self._undone_if_stopped():
            while len(episodes) < count:
                wanted = min(count - len(episodes), self.envs.n_envs)
                episodes += self._round(wanted, derive_seed(seed, len(episodes)), each_step)
                if self._record:
                    for env in range(wanted):
                        self._gatherer.end(env)
                    for recorded in sorted(self._gatherer.take(), key=lambda one: one.env):
                        self._record(recorded)
        return episodes

    @contextlib.contextmanager
    def _undone_if_stopped(self) -> Iterator[None]:
        """Put the environments' own state back on a signal, since a resumed run plays again."""
        before = self.envs.own_states()
        try:
            yield
        except StopRequested:
            self.envs.load_own_states(before)
            raise

    def _round(self, wanted: int, seed: int, each_step: Callable[[], object]) -> list[Episode]:
        actor = self.actor
        obs = self.envs.reset(seed)
        actor.restart(range(self.envs.n_envs))
        if self._record:
            self._gatherer.begin(obs, range(wanted))
        finished: dict[int, Episode] = {}
        for number in range(self._max_steps):
            each_step()
            actor.refresh(number)
            action = actor(obs)
            step = self.envs.step(action)
            obs = step.obs
            if self._record:
                self._gatherer.add(action, step)
            actor.restart([*step.ended, *step.skipped])
            for episode in step.episodes:
                if episode.env < wanted:
                    finished.setdefault(episode.env, episode)
                    self._gatherer.end(episode.env)
            if len(finished) == wanted:
                return [finished[env] for env in range(wanted)]
        logging.log_first_n(
            logging.WARNING,
            "An evaluation episode had not ended after %d steps (train_rl.eval_max_steps). It "
            "counts with its return so far.",
            1,
            self._max_steps,
        )
        running = self.envs.running_episodes()[:wanted]
        return [finished.get(episode.env, episode) for episode in running]
