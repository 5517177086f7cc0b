"""Evaluation in a game: who plays which seat, and the episodes that they play."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from trainer.accelerate.capture import Accelerator
from trainer.envs.differences import spec_differences
from trainer.envs.games.layout import Game, is_joint
from trainer.envs.spec import EnvSpec
from trainer.envs.statistics import Statistics
from trainer.envs.vector.base import Episode, VecEnv
from trainer.errors import ConfigError
from trainer.networks.policy import Policy
from trainer.run import generators
from trainer.run.camera import Camera, Video
from trainer.run.evaluators import EpochReport, evaluation_seed
from trainer.run.games.controllers import Controller, Lineup, PolicyController
from trainer.run.games.fixed_agents import RANDOM, FixedAgents, FunctionController
from trainer.run.games.results import Learners, add_game_episode
from trainer.run.games.roster import fixed_seats
from trainer.run.player import Player
from trainer.run.settings import Settings
from trainer.storage.metrics import Means
from trainer.system.seeds import derive_seed

_IN_TRAINING, _IN_EVALUATION = "train_rl.fixed_agents", "train_rl.eval_fixed_agents"


class TeamPolicy(NamedTuple):
    """A team's policy, and its agents in the order of their numbers."""

    agents: list[str]
    policy: Policy


class Match(NamedTuple):
    """One way to fill the seats."""

    lineup: Lineup
    learners: Learners


def matches_in(
    joint: EnvSpec,
    teams: Mapping[str, TeamPolicy],
    settings: Settings,
    n_envs: int,
    accelerator: Accelerator,
) -> list[Match]:
    """The matches that an evaluation's episodes are shared among.

    There is one, unless `eval_fixed_agents` names every agent: then each learner has its own.
    """
    if not is_joint(joint):
        raise ConfigError("The run has several agents, and the evaluation environment has one.")
    game = Game(joint)
    given = settings.eval_fixed_agents
    if given is None and settings.self_play is not None:
        given = {"*": RANDOM}
    in_evaluation = fixed_seats(game, given, _IN_EVALUATION)
    in_training = fixed_seats(game, settings.fixed_agents, _IN_TRAINING)
    sources = {seat: (source, _IN_TRAINING) for seat, source in in_training.items()}
    sources |= {seat: (source, _IN_EVALUATION) for seat, source in in_evaluation.items()}

    seats = range(len(game.agents))
    trained = [s for s in seats if any(game.agents[s] in team.agents for team in teams.values())]
    if len(in_evaluation) == len(seats):
        learner_sets = [[seat] for seat in trained]
    else:
        learner_sets = [[seat for seat in seats if seat not in sources]]
    if not any(learner_sets):
        raise ConfigError(f"With {_IN_EVALUATION}, no trained agent is left.", _IN_EVALUATION)
    if untrained := [seat for seat in learner_sets[0] if seat not in trained]:
        raise ConfigError(
            f"The run has no policy for {game.agents[untrained[0]]}. Name it in {_IN_EVALUATION}."
        )

    deterministic = settings.eval_deterministic
    fixed = FixedAgents(game, settings, n_envs, accelerator, deterministic)
    matches = []
    for own in learner_sets:
        controllers: list[Controller] = []
        learners = {}
        for name, (agents, policy) in teams.items():
            if playing := [seat for seat in own if game.agents[seat] in agents]:
                _require_fit(game, playing, policy)
                learners[name] = playing
                numbers = [agents.index(game.agents[seat]) for seat in playing]
                controllers.append(
                    PolicyController(
                        game, playing, n_envs, policy, accelerator, deterministic, numbers
                    )
                )
        controllers += [fixed.controller(s, *sources[s]) for s in seats if s not in own]
        matches.append(Match(Lineup(game, controllers, n_envs), learners))
    return matches


def _require_fit(game: Game, seats: list[int], policy: Policy) -> None:
    for seat in seats:
        if differences := spec_differences(game.specs[seat], policy.spec):
            agent = game.agents[seat]
            raise ConfigError(
                f"In the evaluation environment, {agent}'s {' and '.join(differences)}."
            )


def _wrapper_statistics(teams: Mapping[str, TeamPolicy]) -> Statistics:
    """What normalising wrappers had measured in training, which every team's policy holds."""
    return next(iter(teams.values())).policy.wrapper_statistics


class _GamePlayer(Player):
    def running_episodes(self) -> list[Episode]:
        running = zip(super().running_episodes(), self.envs.call("results_so_far"), strict=True)
        return [episode._replace(info=results) for episode, results in running]


class GameEvaluator:
    """Scores the teams' policies on episodes in the evaluation environments."""

    def __init__(
        self,
        settings: Settings,
        envs: VecEnv,
        teams: Mapping[str, TeamPolicy],
        accelerator: Accelerator,
    ) -> None:
        self.every = settings.eval_every
        self._settings = settings
        self._envs = envs
        self._teams = teams
        with generators.seeded(0):
            self._matches = matches_in(envs.spec, teams, settings, envs.n_envs, accelerator)

    def try_functions(self) -> None:
        """Let each fixed agent that is a function move, so that a mistake shows before training."""
        seed = evaluation_seed(self._settings)
        for lineup, _ in self._matches:
            if any(isinstance(one, FunctionController) for one in lineup.controllers):
                before = self._envs.own_states()
                with generators.seeded(seed):
                    obs = self._envs.reset(seed)
                    for _ in lineup.controllers[0].game.agents:
                        obs = self._envs.step(lineup(obs)).obs
                self._envs.load_own_states(before)

    def play(
        self, seed: int, each_step: Callable[[], object] = lambda: None
    ) -> list[tuple[Episode, Learners]]:
        """Play `eval_episodes`, which go to the matches in turn."""
        self._envs.load_statistics(_wrapper_statistics(self._teams), frozen=True)
        total, count = self._settings.eval_episodes, len(self._matches)
        played: dict[int, tuple[Episode, Learners]] = {}
        for number, (lineup, learners) in enumerate(self._matches):
            places = range(number, total, count)
            player = _GamePlayer(lineup, self._envs, self._settings.eval_max_steps)
            own_seed = derive_seed(seed, number) if number else seed
            episodes = player.play(len(places), own_seed, each_step)
            played |= {place: (one, learners) for place, one in zip(places, episodes, strict=True)}
        return [played[place] for place in range(total)]

    def measure(self, report: EpochReport, each_step: Callable[[], object]) -> None:
        means = Means()
        for episode, learners in self.play(evaluation_seed(self._settings), each_step):
            add_game_episode(means, "eval", episode, learners)
        report.metrics |= means.take()


class GameFilmer:
    """Films one episode of the first match."""

    def __init__(
        self, settings: Settings, camera: Camera, teams: Mapping[str, TeamPolicy], device: str
    ) -> None:
        self.every = settings.eval_every
        self._settings = settings
        self._camera = camera
        self._teams = teams
        eager = Accelerator(False, device=device)
        with generators.seeded(0):
            self._lineup = matches_in(camera.spec, teams, settings, 1, eager)[0].lineup

    def film(self, seed: int) -> Video:
        with generators.seeded(seed):
            self._lineup.restart([0])
            return self._camera.film(self._lineup, _wrapper_statistics(self._teams), seed)

    def measure(self, report: EpochReport, each_step: Callable[[], object]) -> None:
        report.videos["eval/video"] = self.film(evaluation_seed(self._settings))
