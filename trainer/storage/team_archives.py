"""The archives of a run with several agents, in which each team has those of a plain run."""

from pathlib import Path
from typing import Any

from trainer.errors import ConfigError, suggestion
from trainer.storage.checkpoints import Archives, Checkpoint

_TEAMS, _AGENTS = "teams", "agents"
_ARCHIVES = ("policy", "training")
Members = dict[str, list[str]]  # by team, its agents in the order of their numbers


def joined(by_team: dict[str, Archives], members: Members) -> Archives:
    """One run's archives, from each team's."""
    archives: Archives = {
        name: {_TEAMS: {team: own[name] for team, own in by_team.items()}} for name in _ARCHIVES
    }
    archives["policy"][_AGENTS] = members
    return archives


def of_team(archives: Archives, team: str) -> Archives:
    return {name: archives[name][_TEAMS][team] for name in _ARCHIVES}


def members_of(checkpoint: Checkpoint) -> Members:
    """The run's teams. It has none if its environment has one agent."""
    return checkpoint.read("policy").get(_AGENTS, {})


def require_teams(archives: Archives, members: Members, folder: Path) -> None:
    """Refuse to resume with other teams than those that were saved."""
    if (saved := archives["policy"].get(_AGENTS, {})) != members:
        raise ConfigError(
            f"The run in {folder} cannot resume: its teams are {saved}, and here {members}."
        )


class _AgentCheckpoint(Checkpoint):
    """A checkpoint in which the archives are those of one agent's team."""

    def __init__(self, whole: Checkpoint, team: str, number: int) -> None:
        vars(self).update(vars(whole))
        self._team = team
        self._number = number

    def read(self, archive: str) -> Any:
        own = super().read(archive)[_TEAMS][self._team]
        return own | {"agent_number": self._number} if archive == "policy" else own


def of_agent(checkpoint: Checkpoint, agent: Any, or_only: bool = False) -> Checkpoint:
    """The checkpoint as that of a run which has only this agent's policy.

    `agent` may be None if the run trained just one. With `or_only`, a run of a Gymnasium
    environment serves for any agent.
    """
    folder = checkpoint.path.parents[1]
    places = {
        name: (team, number)
        for team, agents in members_of(checkpoint).items()
        for number, name in enumerate(agents)
    }
    if not places:
        if agent is None or or_only:
            return checkpoint
        raise ConfigError(
            f"The run in {folder} has a single agent, without a name such as '{agent}'."
        )
    if agent is None and len(places) > 1:
        raise ConfigError(
            f"The run in {folder} has several agents: {', '.join(places)}. Name one, as with "
            f"--agent={next(iter(places))} or agent='{next(iter(places))}'."
        )
    name = next(iter(places)) if agent is None else str(agent)
    if name not in places:
        raise ConfigError(
            f"The run in {folder} has not trained '{name}'.{suggestion(name, places)}"
        )
    return _AgentCheckpoint(checkpoint, *places[name])
