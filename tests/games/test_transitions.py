"""What reaches a team's ring is what its agents lived through, and nothing else."""

import collections
import functools

import numpy as np
import pytest
from gymnasium.spaces import Box

import trainer
from support import games
from support.runs import small, train
from trainer.experience.lanes import Lanes
from trainer.experience.ring import Experience

NUMBER = (), np.dtype(np.int64)


@pytest.mark.parametrize("seed", range(20))
def test_lanes_keep_every_transition_in_order_however_agents_take_turns(seed):
    rng = np.random.default_rng(seed)
    count, depth = 5, int(rng.integers(1, 6))
    ring = Experience({"x": NUMBER}, NUMBER, count, 400)
    lanes = Lanes(ring, {"x": NUMBER}, {"action": NUMBER}, depth)
    eagerness = rng.uniform(0.1, 1, count)
    x = np.arange(count) * 10_000  # Each lane counts up, and jumps where an episode begins.
    lived = collections.defaultdict(list)
    for _ in range(200):
        acting = np.flatnonzero(~lanes.is_open & (rng.random(count) < eagerness))
        lanes.open(acting, {"x": x[acting]}, {"action": -x[acting]})
        told = np.flatnonzero(lanes.is_open & (rng.random(count) < eagerness))
        ends = rng.choice(3, len(told), p=[0.8, 0.1, 0.1])
        values = {"reward": x[told] / 2, "terminated": ends == 1, "truncated": ends == 2}
        lanes.close(told, {"x": x[told] + 1}, values)
        for lane, end in zip(told, ends, strict=True):
            lived[lane].append((x[lane], end))
        x[told] += 1 + 7 * (ends > 0)
        lost = np.flatnonzero(rng.random(count) < 0.02)
        lanes.abandon(lost)
        x[lost] += 7
        while lanes.release():
            pass

    skipped = ring.flags("skipped").reshape(-1, count)
    assert not skipped.all(1).any()
    for lane in range(count):
        indices = np.flatnonzero(~skipped[:, lane]) * count + lane
        assert len(lived[lane]) - depth <= len(indices) <= len(lived[lane])
        seen, ends = np.array(lived[lane][: len(indices)]).reshape(-1, 2).T
        batch = ring.batch(indices, gamma=0.5)
        assert (batch.obs["x"] == seen).all() and (batch.next_obs["x"] == seen + 1).all()
        assert (batch.action == -seen).all() and (batch.reward == seen / 2).all()
        assert (batch.discount == np.where(ends == 1, 0, 0.5)).all()
        # A return over several steps may go on only into the very next transition.
        goes_on = ~(ring.column("terminated", indices) | ring.column("truncated", indices))[:-1]
        assert (np.diff(seen)[goes_on] == 1).all() and (np.diff(indices)[goes_on] == count).all()


def rollouts_of(folder, name="PPO", algorithm_settings=None, **settings):
    """Each rollout's real transitions as a batch, with how many rows it has in all."""
    found = []

    class Watching(getattr(trainer, name)):
        def learn(self, experience, clock):
            indices = np.arange(experience.start, experience.end)
            real = indices[~experience.column("skipped", indices)]
            found.append((experience.batch(real, gamma=1), len(indices)))
            return super().learn(experience, clock)

    algorithm = functools.partial(Watching, **small(name, **algorithm_settings or {}).keywords)
    return found, train(folder, algorithm=algorithm, accelerate=False, eval_every=0, **settings)


def test_a_transition_runs_from_a_move_to_the_agents_next_and_the_losers_reward_arrives(tmp_path):
    rollouts, _ = rollouts_of(tmp_path, env_class=games.Nim, n_epochs=6)
    rewards = set()
    for batch, _ in rollouts:
        left = batch.obs["observation.stones"] - batch.action - 1
        after = batch.next_obs["observation.stones"]
        assert np.isin((left - after)[left > 0], (1, 2)).all()  # The other has moved too.
        assert (batch.reward == np.select([left == 0, after == 0], [-1, 1], 0)).all()
        assert ((batch.discount == 0) == (after == 0)).all()
        assert batch.obs["action_mask"][np.arange(len(left)), batch.action].all()
        rewards |= set(batch.reward)
    assert rewards == {-1, 0, 1}


def test_a_time_limit_is_bootstrapped_and_leaving_is_not(tmp_path):
    rollouts, _ = rollouts_of(tmp_path, env_class=games.Shifts, algorithm_settings={"n_steps": 12})
    for batch, rows in rollouts:
        assert collections.Counter(batch.obs["agent"]) == {0: 24, 1: 8, 2: 12} and rows == 72
        assert collections.Counter(batch.obs["agent"][batch.discount == 0]) == {1: 4}


def test_absent_agents_add_neither_updates_nor_statistics(tmp_path):
    class Constant(games.Shifts):
        shifts = (range(7), (), range(5, 7))

        def observe(self, agent):
            return np.full(1, 0.5, np.float32)

    settings = {"env_class": Constant, "normalize_observations": True, "n_epochs": 1}
    settings |= {"steps_per_epoch": 24, "algorithm_settings": {"n_steps": 12, "batch_size": 8}}
    _, result = rollouts_of(tmp_path, **settings)
    policy = trainer.load_policy(tmp_path, agent="worker_0")._policy
    assert policy.normalizer.statistics("observation")[0].item() == pytest.approx(0.5, abs=1e-4)
    assert (
        '"gradient_steps": 8,' in (result.output_dir / "metrics.jsonl").read_text()
    )  # 28 of 72 rows


@pytest.mark.parametrize("source", ["random", games.perfect_nim])
def test_a_fixed_agents_moves_are_not_trained_on(source, tmp_path):
    settings = {"env_kwargs": {"piles": [2]}, "fixed_agents": {"player_1": source}}
    rollouts, _ = rollouts_of(tmp_path, env_class=games.Nim, **settings)
    assert {2} == {x for batch, _ in rollouts for x in batch.obs["observation.stones"]}


def test_the_pools_moves_are_not_trained_on_and_it_takes_both_seats(tmp_path):
    settings = {"env_class": games.Gifts, "self_play": trainer.OpponentPool(share=0.5), "n_envs": 4}
    rollouts, _ = rollouts_of(tmp_path, **settings)
    for batch, _ in rollouts:
        by_lane = np.bincount(batch.indices % 8)
        assert by_lane.tolist() == [8, 8, 8, 8, 16, 16, 16, 16]


def test_memory_moves_only_with_an_agents_own_turns(tmp_path):
    recurrent = {"recurrent": "gru", "recurrent_size": 4, "learning_rate": 0}
    settings = {"env_kwargs": {"piles": [6]}, "algorithm_settings": recurrent, "n_epochs": 2}
    rollouts, _ = rollouts_of(tmp_path, env_class=games.Nim, **settings)
    batch, _ = rollouts[0]
    policy = trainer.load_policy(tmp_path, agent="player_0")
    own = batch.indices % 4 == 0
    for row in np.flatnonzero(own):
        stones = batch.obs["observation.stones"][row]
        if stones == 6:
            policy.reset()
            assert not batch.obs["memory"][row].any()
        policy.act({"stones": stones, "action_mask": batch.obs["observation.action_mask"][row]})
        assert policy._state["memory"][0].numpy() == pytest.approx(
            batch.next_obs["memory"][row], abs=1e-6
        )
    assert own.sum() > 8


class Uneven(games.Nim):
    """A long game, in which the first player moves twice for each move of the second."""

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.moves = 0

    def step(self, action):
        self.moves += 1
        self.stones = 2 + (self.stones + int(action) + self.moves) % 5
        self.agent_selection = self.agents[self.moves % 3 == 0]


def test_memory_is_trained_as_it_acted_when_an_agent_falls_behind(tmp_path):
    errors, cuts = [], []

    class Watching(trainer.PPO):
        def learn(self, experience, clock):
            cuts.append(experience.latest(self.n_steps).truncated.sum())
            return super().learn(experience, clock)

        def loss(self, batch):
            errors.append((self.network(batch.obs, batch.sequences)[1] - batch.value).abs().max())
            return super().loss(batch)

    settings = {"n_steps": 64, "sequence_length": 32, "batch_size": 32, "n_epochs": 1}
    algorithm = functools.partial(Watching, recurrent=True, learning_rate=0, **settings)
    settings = {"n_envs": 1, "n_epochs": 2, "eval_every": 0, "accelerate": False}
    train(tmp_path, env_class=Uneven, algorithm=algorithm, **settings)
    assert sum(cuts) and max(errors) < 1e-5


def test_floats_in_a_box_of_integers_reach_the_policy_for_agents_that_join_late(tmp_path):
    class Fractions(games.Shifts):
        def observation_space(self, agent):
            return Box(-1, 1, (1,), np.int8)

        def observe(self, agent):
            return super().observe(agent) / 2

    (batch, _), *_ = rollouts_of(tmp_path, "MAPPO", env_class=Fractions, n_epochs=1)[0]
    assert set(np.abs(batch.obs["observation"]).ravel()) == {0.5}
    assert set(np.abs(batch.obs["state.2"]).ravel()) == {0, 0.5}
