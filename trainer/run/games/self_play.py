"""Self-play against a pool of earlier selves, with an Elo rating."""

import copy
import math
from collections.abc import Sequence
from typing import Annotated, Any

import gin
import numpy as np
import torch

from trainer.config.setting_types import Count, Range, Reference, checked, convert
from trainer.envs.games.layout import Game, results_in
from trainer.envs.vector.base import Episode
from trainer.errors import ConfigError
from trainer.run.games.controllers import Controller, PolicyController
from trainer.run.games.team import Team
from trainer.run.settings import Settings
from trainer.storage.metrics import Means

SETTING = "train_rl.self_play"
_FIRST_RATING, _ELO_K = 1000.0, 16.0


@gin.configurable(module="trainer")
class OpponentPool:
    """The settings of self-play, in which a two-player game is also played against earlier selves.

    Choose it with `train_rl.self_play = @OpponentPool`.

    Args:
        size: The snapshots that it keeps. The oldest makes room for a new one.
        snapshot_every: The run's steps between snapshots.
        share: The share of the environments in which a snapshot has one seat. In the others, the
            present policy has both.
        games_per_opponent: The games in each of those, after which another snapshot is drawn.
    """

    @checked
    def __init__(
        self,
        size: Annotated[int, Range(1, 1024)] = 16,
        snapshot_every: Count = 20_000,
        share: Annotated[float, Range(0, 1, above=True)] = 0.5,
        games_per_opponent: Count = 4,
    ) -> None:
        self.size = size
        self.snapshot_every = snapshot_every
        self.share = share
        self.games_per_opponent = games_per_opponent


def pool_of(settings: Settings, game: Game) -> OpponentPool | None:
    """The pool that the settings ask for, if this game can have one."""
    pool = settings.self_play
    if pool is None:
        return None
    if not isinstance(pool, OpponentPool):
        pool = convert(pool, Reference, SETTING)
        pool = pool() if _makes_a_pool(pool) else None
    if not isinstance(pool, OpponentPool):
        raise ConfigError(f"{SETTING} must be @OpponentPool or None.", SETTING)
    if len(game.agents) != 2:
        raise ConfigError(
            f"Self-play is for a game of two players, and this one has {len(game.agents)}: "
            f"{', '.join(game.agents)}. Leave out {SETTING}; agents learn side by side without it.",
            SETTING,
        )
    if settings.fixed_agents:
        raise ConfigError(
            "In self-play both players learn, so there can be no train_rl.fixed_agents. To measure "
            "against a fixed opponent, use train_rl.eval_fixed_agents.",
            SETTING,
        )
    return pool


def _makes_a_pool(reference: Reference) -> bool:
    made = getattr(reference, "func", reference)
    return isinstance(made, type) and issubclass(made, OpponentPool)


def rating_change(rating: float, opponent: float, score: float) -> float:
    """Elo's update, for a score of 1 (a win), ½ or 0."""
    expected = 1 / (1 + 10 ** ((opponent - rating) / 400))
    return _ELO_K * (score - expected)


class Opponents:
    """Who takes seats from the teams in training. Without self-play, nobody does."""

    controllers: Sequence[Controller] = ()

    def after_step(self, episodes: Sequence[Episode], steps: int) -> None:
        """Called with the episodes that a vector step ended, and the run's steps after it."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SelfPlay(Opponents):
    """Seats a snapshot of the teams in the first environments, on alternating sides.

    All of them have the same opponent at a time. A game during which it changes is not rated. A
    snapshot keeps the rating that the teams had when it was taken.
    """

    controllers: Sequence[PolicyController]

    def __init__(self, pool: OpponentPool, teams: Sequence[Team], means: Means) -> None:
        algorithm = teams[0].agent.algorithm
        if algorithm.shares_rewards and len(teams) == 1:
            raise ConfigError(
                f"{type(algorithm).__name__} would add up the rewards of the two rivals, who are "
                "one team. For self-play, use an independent learner such as @PQN or @PPO.",
                SETTING,
            )
        self._pool = pool
        self._teams = teams
        self._means = means
        n_envs = len(teams[0].plays)
        count = math.ceil(pool.share * n_envs)
        self.controllers = [
            PolicyController(
                team.game,
                team.seats,
                n_envs,
                copy.deepcopy(team.agent.algorithm.policy).requires_grad_(False),
                team.agent.algorithm.setup.accelerator,
                deterministic=False,
                most_at_once=count,
            )
            for team in teams
        ]
        self._rating = _FIRST_RATING
        self._snapshots: list[dict[str, Any]] = []  # each with 'weights', 'rating' and 'steps'
        self._seats = np.arange(count) % 2  # the opponent's, in each of its environments
        self._take_snapshot(0)
        self._draw_opponent()
        self._is_rated.fill(True)
        self._seat_opponent()

    def after_step(self, episodes: Sequence[Episode], steps: int) -> None:
        if steps - self._snapshots[-1]["steps"] >= self._pool.snapshot_every:
            self._take_snapshot(steps)
        own = [episode for episode in episodes if episode.env < len(self._seats)]
        if not own:
            return
        for episode in own:
            if self._is_rated[episode.env]:
                self._rate(episode)
        self._games += len(own)
        if self._games >= self._pool.games_per_opponent * len(self._seats):
            self._draw_opponent()
        ended = [episode.env for episode in own]
        self._is_rated[ended] = True
        self._seats[ended] ^= 1
        self._seat_opponent()

    def state_dict(self) -> dict[str, Any]:
        return {
            "rating": self._rating,
            "snapshots": self._snapshots,
            "opponent": self._opponent,
            "games": self._games,
            "seats": self._seats,
            "is_rated": self._is_rated,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rating = state["rating"]
        self._snapshots = state["snapshots"]
        self._play_against(state["opponent"])
        self._games = state["games"]
        self._seats = state["seats"]
        self._is_rated = state["is_rated"]
        self._seat_opponent()

    def _take_snapshot(self, steps: int) -> None:
        weights = [copy.deepcopy(team.agent.algorithm.policy.state_dict()) for team in self._teams]
        self._snapshots.append({"weights": weights, "rating": self._rating, "steps": steps})
        del self._snapshots[: -self._pool.size]

    def _draw_opponent(self) -> None:
        self._play_against(self._snapshots[int(torch.randint(len(self._snapshots), ()))])
        self._games = 0
        self._is_rated = np.zeros(len(self._seats), bool)

    def _play_against(self, snapshot: dict[str, Any]) -> None:
        self._opponent = snapshot
        for controller, weights in zip(self.controllers, snapshot["weights"], strict=True):
            controller.policy.load_state_dict(weights)

    def _seat_opponent(self) -> None:
        for team, controller in zip(self._teams, self.controllers, strict=True):
            controller.plays.fill(False)
            controller.plays[: len(self._seats)] = self._seats[:, None] == team.seats
            team.plays = ~controller.plays

    def _rate(self, episode: Episode) -> None:
        """The player with the higher return has won."""
        returns = {seat: result.reward for seat, result in results_in(episode.info).items()}
        opponent = int(self._seats[episode.env])
        lead = returns.get(1 - opponent, 0.0) - returns.get(opponent, 0.0)
        score = (1 + float(np.sign(lead))) / 2
        self._rating += rating_change(self._rating, self._opponent["rating"], score)
        self._means.add("self_play/rating", self._rating)
        self._means.add("self_play/win_rate", float(lead > 0))
        self._means.add("self_play/loss_rate", float(lead < 0))
