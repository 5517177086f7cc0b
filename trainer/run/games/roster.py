"""Which agents are fixed, and which learn together: `train_rl.teams` and `fixed_agents`."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any

from trainer.envs.completion import agreed
from trainer.envs.games.layout import Game
from trainer.envs.spaces import describe
from trainer.envs.spec import TEAM, EnvSpec
from trainer.errors import ConfigError, suggestion

Teams = dict[str, list[int]]  # the seats of each, by its name
_SETTING = "train_rl.teams"


def seats_matching(game: Game, pattern: Any, setting: str) -> list[int]:
    """The seat of the agent with this name, or those whose names fit a pattern such as 'red_*'."""
    pattern = str(pattern)
    if pattern in game.agents:
        return [game.agents.index(pattern)]
    seats = [seat for seat, name in enumerate(game.agents) if fnmatch.fnmatchcase(name, pattern)]
    if not seats:
        hint = suggestion(pattern, game.agents)
        raise ConfigError(f"{setting}: there is no agent '{pattern}'.{hint}", setting)
    return seats


def fixed_seats(game: Game, given: Mapping[Any, Any] | None, setting: str) -> dict[int, Any]:
    """By seat, what a setting such as `fixed_agents` says should play it."""
    fixed: dict[int, Any] = {}
    for pattern, source in (given or {}).items():
        for seat in seats_matching(game, pattern, setting):
            if seat in fixed:
                raise ConfigError(f"{setting} names {game.agents[seat]} twice.", setting)
            fixed[seat] = source
    return dict(sorted(fixed.items()))


def teams_of(game: Game, given: Mapping[Any, Any] | None, fixed: Collection[int]) -> Teams:
    """The teams that learn, in the order of their first seats. A fixed agent is in none."""
    learners = [seat for seat in range(len(game.agents)) if seat not in fixed]
    if not learners:
        message = "train_rl.fixed_agents names every agent, so there is nobody to train."
        raise ConfigError(message, "train_rl.fixed_agents")
    if given is None:
        return _by_spaces(game, learners)
    team_of = _team_of_each(game, given)
    teams: Teams = {}
    for seat in learners:
        if seat not in team_of:
            raise ConfigError(
                f"{game.agents[seat]} is in no team. Add it to {_SETTING}, or if it should not "
                "learn, to train_rl.fixed_agents.",
                _SETTING,
            )
        teams.setdefault(team_of[seat], []).append(seat)
    for name, seats in teams.items():
        _require_equal_spaces(game, name, seats)
    return teams


def team_spec(game: Game, seats: list[int], with_state: bool) -> EnvSpec:
    """The spec of the policy that these seats share."""
    own = agreed([game.specs[seat].description for seat in seats], None)
    team: dict[str, Any] = {"size": len(seats), "is_turn_based": game.is_turn_based}
    if with_state:
        team["state"] = describe(game.state_space(seats), "observation.state")
    return EnvSpec(own.description | {TEAM: team})


def _team_of_each(game: Game, given: Mapping[Any, Any]) -> dict[int, str]:
    team_of: dict[int, str] = {}
    for name, patterns in given.items():
        if not isinstance(name, str) or not name or "/" in name:
            message = f"{_SETTING}: a team's name is text without a '/', not {name!r}."
            raise ConfigError(message, _SETTING)
        if not isinstance(patterns, list | tuple):
            patterns = [patterns]
        if not patterns:
            raise ConfigError(f"{_SETTING}: the team '{name}' has no agents.", _SETTING)
        for pattern in patterns:
            for seat in seats_matching(game, pattern, _SETTING):
                if (other := team_of.setdefault(seat, name)) != name:
                    message = f"{game.agents[seat]} is in two teams, '{other}' and '{name}'."
                    raise ConfigError(message, _SETTING)
    return team_of


def _spaces_of(game: Game, seat: int) -> list[Any]:
    return [game.specs[seat].description[key] for key in ("observation", "action")]


def _by_spaces(game: Game, learners: list[int]) -> Teams:
    """A team for each set of equal spaces, called after its agents."""
    groups: dict[str, list[int]] = {}
    for seat in learners:
        groups.setdefault(repr(_spaces_of(game, seat)), []).append(seat)
    names = [[game.agents[seat] for seat in seats] for seats in groups.values()]
    stems = [_stem_of(own) for own in names]
    return {
        stem if stems.count(stem) == 1 else own[0]: seats
        for stem, own, seats in zip(stems, names, groups.values(), strict=True)
    }


def _stem_of(names: list[str]) -> str:
    """'red' for 'red_0' and 'red_1', and 'archer+knight' for 'archer_0' and 'knight_0'."""
    stems = dict.fromkeys(re.sub(r"[-_ ]?\d+$", "", name) or "agent" for name in names)
    return "+".join(stems)


def _require_equal_spaces(game: Game, name: str, seats: list[int]) -> None:
    def in_words(seat: int) -> str:
        spec = game.specs[seat]
        return (
            f"{game.agents[seat]} observes {spec.observation_space} and acts in {spec.action_space}"
        )

    for seat in seats:
        if _spaces_of(game, seat) != _spaces_of(game, seats[0]):
            raise ConfigError(
                f"The team '{name}' shares one policy, but its spaces differ: "
                f"{in_words(seats[0])}, and {in_words(seat)}. Put them in separate teams.",
                _SETTING,
            )
