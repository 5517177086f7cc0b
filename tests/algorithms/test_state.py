"""Whatever an algorithm holds is restored from a checkpoint, or is named in a warning."""

import argparse
import collections
import dataclasses
import functools
import itertools
import logging
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import trainer
from support.runs import metrics, small, train
from trainer.algorithms.core.learner import Setup
from trainer.algorithms.core.state import AlgorithmState
from trainer.envs.spec import EnvSpec
from trainer.storage.archives import read_archive, write_archive

SETUP = Setup(EnvSpec.of(gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2)))


@dataclasses.dataclass(slots=True)
class Counter:
    count: int = 0
    log: list = dataclasses.field(default_factory=list)


class Hoarder(trainer.PPO):
    hidden_sizes = (4,)
    weight: float = 1.0

    def build(self):
        super().build()
        self.returns = collections.deque(maxlen=3)
        self.weights = {"kl": 0.0, "copied": self.weight, "dropped": 1}
        self.visits = collections.defaultdict(list)
        self.seen = {1}
        self.phase = "warm"
        self.helper = Counter()
        self.same_log = self.helper.log
        self.args = argparse.Namespace(beta=0.0, table=np.zeros(3))
        self.heads = [nn.BatchNorm1d(2), nn.BatchNorm1d(2)]
        self.active = self.heads[0]
        self.policy.head.temperature = 1.0
        self.random = [random.Random(), np.random.RandomState(), torch.Generator()]
        self.logger = logging.getLogger("mine")
        self.best = None


@pytest.fixture
def resumed(tmp_path):
    """Saves an algorithm after `change`, and returns it and a new one that has loaded the file."""

    def resume(kind, change, **new_settings):
        old = kind(SETUP)
        state = AlgorithmState(old)
        change(old)
        checksum = write_archive(tmp_path / "state", state.state_dict())
        state.state_dict()
        new = kind(SETUP, **new_settings)
        AlgorithmState(new).load_state_dict(read_archive(tmp_path / "state", checksum))
        return old, new

    return resume


def test_containers_and_helpers_are_restored_in_place(resumed, caplog):
    def change(one):
        one.returns.extend([1.0, 2.0, 3.0, 4.0])
        one.weights["kl"] = 0.5
        one.visits[1, 2].append({"obs": np.arange(2), "recent": collections.deque([1], 5)})
        one.seen ^= {1, "a", (2, 3)}
        one.phase = "main"
        one.helper.count += 2
        one.helper.log.append(torch.ones(2))
        one.args.beta = 0.25
        one.args.table[1] = 7
        one.policy.head.temperature = 0.5
        one.best = one.alias_of_best = [np.float32(3)]
        one.random[0].random(), one.random[1].rand(), torch.rand(1, generator=one.random[2])

    old, new = resumed(Hoarder, change)
    assert new.returns == collections.deque([2.0, 3.0, 4.0]) and new.returns.maxlen == 3
    assert (new.weights, new.seen, new.phase) == (old.weights, {"a", (2, 3)}, "main")
    (visit,) = new.visits[1, 2]
    assert visit["obs"].tolist() == [0, 1] and visit["recent"].maxlen == 5 and not new.visits[0]
    assert new.helper.count == 2 and new.same_log is new.helper.log
    assert new.same_log[0].tolist() == [1, 1]
    assert (new.args.beta, new.args.table.tolist()) == (0.25, [0, 7, 0])
    assert new.policy.head.temperature == 0.5
    assert new.best == [3] and new.best is new.alias_of_best

    def draws(one):
        return one.random[0].random(), one.random[1].rand(), torch.rand(1, generator=one.random[2])

    assert draws(new) == draws(old)
    assert not caplog.records


def test_modules_in_a_list_keep_their_weights_gradients_and_roles(resumed):
    def change(one):
        one.heads[0](torch.randn(5, 2)).square().sum().backward()
        nn.init.normal_(one.heads[1].weight)
        one.active = one.heads[1]
        one.policy.body.requires_grad_(False)

    old, new = resumed(Hoarder, change)
    assert new.active is new.heads[1]
    for ours, theirs in zip(new.heads, old.heads, strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert torch.equal(new.heads[0].weight.grad, old.heads[0].weight.grad)
    assert not new.policy.body[0].weight.requires_grad


def test_taking_weights_includes_modules_in_a_list():
    old, new = Hoarder(SETUP), Hoarder(SETUP)
    nn.init.normal_(old.heads[1].weight)
    AlgorithmState(new).load_weights(AlgorithmState(old).state_dict())
    assert torch.equal(new.heads[1].weight, old.heads[1].weight)


def test_a_number_copied_from_a_setting_follows_the_setting(resumed):
    def change(one):
        one.weights["kl"] = 0.5
        del one.weights["dropped"]

    _, new = resumed(Hoarder, change, weight=2.0, learning_rate=0.125)
    assert new.weights == {"kl": 0.5, "copied": 2.0} and new.optimizer.learning_rate == 0.125


def test_a_replaced_view_does_not_overwrite_what_it_viewed(resumed):
    class Viewer(Hoarder):
        def build(self):
            super().build()
            self.table = torch.arange(4.0).reshape(2, 2)
            self.row = self.table[0]

    _, new = resumed(Viewer, lambda one: setattr(one, "row", one.table[1]))
    assert (new.table.tolist(), new.row.tolist()) == ([[0, 1], [2, 3]], [2, 3])


def test_what_cannot_be_saved_is_named_in_one_warning(resumed, caplog):
    class Odd(Hoarder):
        not_saved = ("cache",)

        def build(self):
            super().build()
            self.ids = itertools.count()
            self.cache = itertools.count()

    def change(one):
        one.best = Counter()
        one.helper.log.append(nn.Linear(1, 1))
        one.helper.count = 4

    _, new = resumed(Odd, change)
    (warning,) = [record.getMessage() for record in caplog.records]
    for named in ("ids (count)", "best (Counter)", "same_log (Linear)"):
        assert named in warning
    assert "cache" not in warning and new.helper.count == 4


def test_a_samplers_own_attributes_are_saved():
    class Counting(trainer.Uniform):
        calls = 0

    def build():
        algorithm = trainer.DQN(SETUP, sampler=Counting(), buffer_size=100)
        algorithm.make_experience()
        return algorithm, AlgorithmState(algorithm)

    (old, old_state), (new, new_state) = build(), build()
    old.replay.calls += 3
    new_state.load_state_dict(old_state.state_dict())
    assert new.replay.calls == 3 and "rng" in old_state.state_dict()["attributes"]


class Resetting(trainer.DQN):
    """Every 48 steps its last layer starts afresh, with a new optimiser. It freezes the first."""

    def prepare(self, clock):
        super().prepare(clock)
        if clock.env_steps and clock.env_steps % 48 == 0:
            self.policy.head.streams[0][0] = nn.Linear(16, self.policy.head.packed.count)
            self.policy.requires_grad_(True)
            self.renew(1 / clock.env_steps)
        self.policy.body.requires_grad_(not 56 <= clock.env_steps < 80)

    def renew(self, rate):
        self.optimizer = trainer.Optimizer(self.policy.parameters(), rate, rule="adamw")


class ResettingTorch(Resetting):
    def build(self):
        super().build()
        del self.optimizer
        self.renew(0.01)

    def renew(self, rate):
        optimizer = torch.optim.AdamW(self.policy.parameters(), rate)
        self.optimizers = {"q": optimizer}
        self.schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)]

    def update(self, batch):
        loss, logged = self.loss(batch)
        self.optimizers["q"].zero_grad()
        loss.backward()
        self.optimizers["q"].step()
        self.schedulers[0].step()
        return logged


@pytest.mark.parametrize("kind", [Resetting, ResettingTorch])
def test_periodic_resets_and_freezing_resume_exactly(kind, tmp_path, caplog):
    algorithm = functools.partial(kind, **small("DQN", exploration_fraction=0).keywords)
    settings = {"algorithm": algorithm, "eval_every": 1}
    train(tmp_path / "whole", **settings)
    for n_epochs in (1, 2, 3):
        train(tmp_path / "parts", **settings, n_epochs=n_epochs)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []
