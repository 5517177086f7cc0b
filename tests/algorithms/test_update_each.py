"""Updates that follow each other in machine code equal those of the plain loop."""

import functools

import pytest
import torch

import trainer
from support.runs import held, small, weights_of
from trainer.accelerate.looping import Loop


class Noisy(trainer.PPO):
    def loss(self, batch):
        return super().loss(batch._replace(target=batch.target + torch.randn_like(batch.target)))


class Counting(trainer.PPO):
    calls = 0

    def update(self, batch):
        self.calls += 1
        return super().update(batch)


def ppo(kind=trainer.PPO, **settings):
    sizes = {"n_steps": 51, "batch_size": 8, "n_epochs": 3, "hidden_sizes": [16]}
    return functools.partial(kind, **sizes | settings)


@pytest.fixture
def loops(monkeypatch):
    """For each compiled loop, the calls that it was asked for and those that it made."""
    seen, call = [], Loop.__call__

    def noting(self, data, calls, until):
        made, results = call(self, data, calls, until)
        seen.append((calls, made))
        return made, results

    monkeypatch.setattr(Loop, "__call__", noting)
    return seen


def outcome(folder, algorithm):
    with held(folder, algorithm=algorithm, eval_every=0, steps_per_epoch=102) as run:
        lines = [run.train_epoch() for _ in range(3)]
        weights = {name: x.tolist() for name, x in weights_of(run).items()}
    return [{k: x for k, x in line.items() if "timing" not in k} for line in lines], weights


@pytest.mark.parametrize(
    ("algorithm", "stops"),
    [
        (ppo(), False),
        (ppo(Noisy, target_kl=0.003, learning_rate=0.01), True),
        (small("DQN", gradient_steps=7, noisy=True, return_steps=2), False),
    ],
)
def test_a_compiled_loop_changes_no_result(algorithm, stops, loops, monkeypatch, tmp_path):
    looped = outcome(tmp_path / "looped", algorithm)
    assert loops and any(made < calls for calls, made in loops) == stops
    monkeypatch.setattr(Loop, "of", lambda *_: None)
    monkeypatch.setattr(trainer.OffPolicy, "_only_updates", lambda *_: False)
    assert looped == outcome(tmp_path / "plain", algorithm)


def test_an_update_with_an_effect_in_python_is_called_each_time(loops, tmp_path):
    with held(tmp_path, algorithm=ppo(Counting), eval_every=0) as run:
        line = run.train_epoch()
        assert run.algorithm.calls == line["gradient_steps"] == 39 and not loops


def test_a_loop_names_the_update_whose_loss_is_not_finite(loops, tmp_path):
    class Exploding(trainer.PPO):
        def build(self):
            super().build()
            self.register_buffer("left", torch.tensor(9.0))

        def update(self, batch):
            return super().update(batch) | {"loss/odd": 1 / self.left.sub_(1)}

    run = held(tmp_path, algorithm=ppo(Exploding), eval_every=0)
    with run, pytest.raises(trainer.RunError, match="loss/odd became inf in gradient step 9,"):
        run.train_epoch()
    assert loops


def test_an_update_that_branches_on_the_clock_takes_each_branch(tmp_path):
    class Delayed(trainer.DQN):
        def build(self):
            super().build()
            self.register_buffer("taken", torch.zeros(()))

        def update(self, batch):
            if self.setup.clock.gradient_steps % 10 == 0:
                self.taken.add_(1)
            return super().update(batch)

    algorithm = functools.partial(Delayed, gradient_steps=16, learning_starts=0, batch_size=8)
    with held(tmp_path, algorithm=algorithm, eval_every=0) as run:
        assert run.train_epoch()["gradient_steps"] == 128 and run.algorithm.taken == 13


def test_a_ring_of_the_users_own_is_asked_for_one_batch_at_a_time(tmp_path):
    sizes = set()

    class Noting(trainer.Experience):
        def batch(self, indices, *args):
            sizes.add(len(indices))
            return super().batch(indices, *args)

    class WithOwnRing(trainer.DQN):
        def make_experience(self):
            ring = super().make_experience()
            ring.__class__ = Noting
            return ring

    algorithm = functools.partial(WithOwnRing, gradient_steps=8, learning_starts=0, batch_size=8)
    with held(tmp_path, algorithm=algorithm, eval_every=0) as run:
        run.train_epoch()
    assert sizes == {8}


def test_samples_may_be_tensors(tmp_path):
    class WithTensors(trainer.PPO):
        def samples(self, experience, lam):
            samples, rows = super().samples(experience, lam)
            return samples.map(torch.as_tensor), rows

    assert outcome(tmp_path / "tensors", ppo(WithTensors)) == outcome(tmp_path / "arrays", ppo())
