"""A game's episode, as the agents that learn have lived it."""

from collections.abc import Iterable, Mapping, Sequence

from trainer.envs.games.layout import SeatResult, results_in
from trainer.envs.vector.base import Episode
from trainer.run.collector import add_episodes
from trainer.storage.metrics import Means

Learners = Mapping[str, Sequence[int]]  # by team, the seats that it played in an episode


def of_seats(episode: Episode, seats: Iterable[int]) -> Episode | None:
    """The episode with the means over these seats, or None if none of them took part."""
    results = results_in(episode.info)
    own: list[SeatResult] = [results[seat] for seat in seats if seat in results]
    if not own:
        return None
    return episode._replace(
        reward=sum(result.reward for result in own) / len(own),
        info=_means([result.info for result in own]),
        info_totals=_means([result.info_totals for result in own]),
    )


def of_learners(episode: Episode, learners: Learners) -> Episode | None:
    return of_seats(episode, [seat for seats in learners.values() for seat in seats])


def add_game_episode(means: Means, prefix: str, episode: Episode, learners: Learners) -> None:
    """Log the means over all the learners, and each team's return."""
    if whole := of_learners(episode, learners):
        add_episodes(means, prefix, [whole])
    for name, reward in team_returns(episode, learners).items():
        means.add(f"{prefix}/team/{name}/episode_return", reward)


def team_returns(episode: Episode, learners: Learners) -> dict[str, float]:
    """The mean return of each team that took part."""
    return {
        name: own.reward for name, seats in learners.items() if (own := of_seats(episode, seats))
    }


def _means(numbers: list[dict[str, float]]) -> dict[str, float]:
    means = Means()
    for own in numbers:
        for key, value in own.items():
            means.add(key, value)
    return means.take()
