"""Build the parts of a run whose environment has turned out to have several agents."""

import contextlib
from pathlib import Path

from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Setup
from trainer.envs.completion import warn_of_surprises
from trainer.envs.games.layout import Game
from trainer.envs.spec import Obs
from trainer.envs.vector.base import VecEnv
from trainer.errors import ConfigError
from trainer.run import environments, generators, hardware
from trainer.run.agent_building import build_agent
from trainer.run.camera import Camera
from trainer.run.evaluators import Evaluator, evaluation_seed
from trainer.run.games.fixed_agents import FixedAgents
from trainer.run.games.game_cycle import GameCycle
from trainer.run.games.game_run import policies_of
from trainer.run.games.matches import GameEvaluator, GameFilmer
from trainer.run.games.roster import fixed_seats, team_spec, teams_of
from trainer.run.games.self_play import Opponents, SelfPlay, pool_of
from trainer.run.games.team import Team, TeamClock
from trainer.run.inherited import conventions_of, inherited_policy
from trainer.run.init_from import start_from
from trainer.run.offline import info_keys_of, normalizes_observations
from trainer.run.player import prepare_evaluation
from trainer.run.settings import Settings
from trainer.storage.checkpoints import Checkpoints
from trainer.storage.metrics import Means
from trainer.system.seeds import TEAMS, derive_seed

_FOR_ONE_AGENT = ("dataset", "trajectory_dump_dir", "curiosity", "async_mode")
_FOR_SEVERAL_AGENTS = ("teams", "fixed_agents", "eval_fixed_agents", "self_play")


def check_settings(settings: Settings, has_several_agents: bool) -> None:
    """Refuse the settings that are for the other kind of environment."""
    for name in _FOR_ONE_AGENT if has_several_agents else _FOR_SEVERAL_AGENTS:
        if getattr(settings, name):
            subject = environments.subject_of(settings)
            if has_several_agents:
                problem = f"is for one agent, and {subject} has several"
            else:
                problem = f"is for a PettingZoo environment, and {subject} has one agent"
            raise ConfigError(f"train_rl.{name} {problem}.", f"train_rl.{name}")


def game_cycle(settings: Settings, output_dir: Path, envs: VecEnv, obs: Obs) -> GameCycle:
    """The teams and all who play with them, in environments that show `obs`."""
    game = Game(envs.spec)
    pool = pool_of(settings, game)
    fixed = fixed_seats(game, settings.fixed_agents, "train_rl.fixed_agents")
    teams = [
        _team(settings, output_dir, game, name, seats, envs)
        for name, seats in teams_of(game, settings.teams, fixed).items()
    ]
    accelerator = teams[0].agent.algorithm.setup.accelerator
    makers = FixedAgents(game, settings, envs.n_envs, accelerator, deterministic=False)
    others = [makers.controller(seat, x, "train_rl.fixed_agents") for seat, x in fixed.items()]
    means = Means()
    opponents = SelfPlay(pool, teams, means) if pool else Opponents()
    return GameCycle(teams, others, opponents, envs, obs, Clock(), means, settings.restore_envs)


def game_evaluators(
    settings: Settings, cycle: GameCycle, eval_envs: VecEnv, resources: contextlib.ExitStack
) -> list[Evaluator]:
    teams, accelerator = policies_of(cycle.teams), cycle.agent.algorithm.setup.accelerator
    seed = evaluation_seed(settings)
    eval_envs.trained_spec = cycle.envs.spec
    with generators.seeded(seed):
        prepare_evaluation(eval_envs, seed)
    scoring = GameEvaluator(settings, eval_envs, teams, accelerator)
    scoring.try_functions()
    evaluators: list[Evaluator] = [scoring]
    if settings.eval_video:
        with generators.seeded(seed):
            factory = environments.evaluation_factory(settings, settings.camera_index)
            camera = Camera(factory, settings, cycle.envs.spec)
        resources.callback(camera.close)
        evaluators.append(GameFilmer(settings, camera, teams, accelerator.device))
    return evaluators


def _team(
    settings: Settings, output_dir: Path, game: Game, name: str, seats: list[int], envs: VecEnv
) -> Team:
    first_agent = game.agents[seats[0]]
    spec = team_spec(game, seats, settings.algorithm_class.sees_state)
    warn_of_surprises(spec)
    inherited = inherited_policy(settings, output_dir, first_agent)
    setup = Setup(
        spec=spec,
        n_envs=envs.n_envs * len(seats),
        normalize_observations=normalizes_observations(settings),
        seed=derive_seed(settings.seed, TEAMS, seats[0]),
        accelerator=hardware.choose_accelerator(settings, game.joint),
        folder=output_dir,
        with_env=envs.with_first,
        clock=TeamClock(),
        info_keys=info_keys_of(settings),
        conventions=conventions_of(settings, inherited),
    )
    agent = build_agent(settings, setup, None)
    if not Checkpoints(output_dir).names():  # A run that resumes has weights of its own.
        start_from(agent, settings, [game.agents[seat] for seat in seats])
    return Team(name, game, seats, agent)
