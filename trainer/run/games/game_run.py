"""A run with several agents, in memory."""

import dataclasses
from collections.abc import Sequence

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.clock import Clock
from trainer.run.agent import Agent
from trainer.run.games.game_cycle import GameCycle
from trainer.run.games.matches import TeamPolicy
from trainer.run.games.team import Team
from trainer.run.live_run import LiveRun
from trainer.run.trained_policy import TrainedPolicy
from trainer.storage import team_archives
from trainer.storage.checkpoints import Archives


def policies_of(teams: Sequence[Team]) -> dict[str, TeamPolicy]:
    """By team, the policy that is evaluated."""
    return {team.name: TeamPolicy(team.agents, team.agent.algorithm.policy) for team in teams}


@dataclasses.dataclass
class GameRun(LiveRun):
    """A `LiveRun` with an `Agent` for each team. Its `agent` and `policy` are the first one's."""

    cycle: GameCycle
    takes_advice = False  # The rules read a flat return as a fault, which between rivals it is not.

    def __post_init__(self) -> None:
        super().__post_init__()
        for team in self.cycle.teams:
            for number, name in enumerate(team.agents):
                policy = team.agent.algorithm.policy
                self.policies[name] = TrainedPolicy(policy, team.agent.critics, number)

    @property
    def clock(self) -> Clock:
        return self.cycle.clock

    @property
    def agents(self) -> Sequence[Agent]:
        return [team.agent for team in self.cycle.teams]

    @property
    def algorithms(self) -> dict[str, Algorithm]:
        return {team.name: team.agent.algorithm for team in self.cycle.teams}

    def differs_from(self, archives: Archives) -> bool:
        return any(
            team.agent.differs_from(team_archives.of_team(archives, team.name))
            for team in self.cycle.teams
        )

    def _take_means(self) -> dict[str, float]:
        """With several teams, a learner's tag such as loss/policy becomes loss/team/NAME/policy."""
        means = self.cycle.means.take()
        teams = self.cycle.teams
        for team in teams:
            for tag, value in team.agent.means.take().items():
                group, slash, rest = tag.partition("/")
                means[f"{group}/team/{team.name}{slash}{rest}" if len(teams) > 1 else tag] = value
        return means

    def _agent_archives(self) -> Archives:
        teams = self.cycle.teams
        return team_archives.joined(
            {team.name: team.agent.state_dict() for team in teams},
            {team.name: team.agents for team in teams},
        )

    def _load_agents(self, archives: Archives) -> None:
        teams = self.cycle.teams
        team_archives.require_teams(archives, {t.name: t.agents for t in teams}, self.output_dir)
        for team in teams:
            team.agent.load_state_dict(team_archives.of_team(archives, team.name))
