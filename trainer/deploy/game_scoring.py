"""Score the teams of a run with several agents on fresh episodes, and film them."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from trainer.accelerate.capture import Accelerator
from trainer.deploy.scoring import Score, score_of, scoring_seed, write_video
from trainer.errors import ConfigError
from trainer.run import environments, generators
from trainer.run.camera import Camera
from trainer.run.games.build import check_settings
from trainer.run.games.matches import GameEvaluator, GameFilmer, TeamPolicy
from trainer.run.games.results import of_learners, team_returns
from trainer.run.player import prepare_evaluation
from trainer.run.settings import Settings
from trainer.storage.metrics import Means
from trainer.system.seeds import derive_seed


def score_teams(
    teams: Mapping[str, TeamPolicy],
    settings: Settings,
    accelerator: Accelerator,
    first_index: int,
    video: Path | None = None,
) -> Score:
    """As `score_policy`. A return is the mean over the trained agents."""
    check_settings(settings, has_several_agents=True)
    factory = environments.evaluation_factory(settings, first_index)
    seed = scoring_seed(settings)
    with (
        generators.seeded(seed),
        environments.start(settings, factory, settings.eval_env_count, for_evaluation=True) as envs,
    ):
        joint = prepare_evaluation(envs, seed)
        played = GameEvaluator(settings, envs, teams, accelerator).play(seed)
    if video:
        with (
            generators.seeded(seed),
            contextlib.closing(Camera(factory, settings, joint)) as camera,
        ):
            filmer = GameFilmer(settings, camera, teams, accelerator.device)
            write_video(video, filmer.film(derive_seed(seed, 0)))

    episodes = [own for one, learners in played if (own := of_learners(one, learners))]
    if not episodes:
        raise ConfigError("No trained agent took part in any episode. Play more episodes.")
    by_team = Means()
    for episode, learners in played:
        for name, reward in team_returns(episode, learners).items():
            by_team.add(name, reward)
    score = score_of(episodes)
    score["teams"] = by_team.take()
    return score
