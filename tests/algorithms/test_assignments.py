"""What a user assigns to a built algorithm, or returns from it, takes effect or is named."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import trainer
from support.runs import held, small, train

EAGER = {"env_name": "Pendulum-v1", "accelerate": False, "eval_every": 0}


class Plain(trainer.OffPolicy):
    """It uses torch's optimiser directly, and logs the discounts that it is given."""

    hidden_sizes = (4,)
    batch_size = 8
    learning_starts = 48

    def build(self):
        self.policy = self.make_policy("deterministic")
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.scale = nn.Parameter(torch.zeros(()))
        self.optimizers = [torch.optim.SGD([self.log_alpha, self.scale], self.learning_rate)]

    def update(self, batch):
        self.optimizers[0].zero_grad()
        (self.log_alpha.sum() + self.scale).backward()
        self.optimizers[0].step()
        return {"discount": batch.discount.max()}


def eager(folder, algorithm=Plain, **settings):
    return held(folder, algorithm=algorithm, **EAGER | settings)


@pytest.mark.parametrize(
    ("algorithm", "rate_of"),
    [
        (small("PPO"), lambda ppo: ppo.optimizer.learning_rate),
        (Plain, lambda plain: plain.optimizers[0].param_groups[0]["lr"]),
    ],
)
def test_a_new_rate_reaches_the_optimiser_also_after_resuming(algorithm, rate_of, tmp_path):
    for rate in (0.25, 0.125):
        with eager(tmp_path, algorithm) as run:
            run.algorithm.learning_rate = rate
            assert rate_of(run.algorithm) == rate
            run.train_epoch()


def test_an_assignment_that_reaches_nothing_is_named_once(tmp_path, caplog):
    with eager(tmp_path) as run:
        torch.optim.lr_scheduler.StepLR(run.algorithm.optimizers[0], 1)
        for number in (2, 3):
            run.algorithm.learning_rate = number / 10
            run.algorithm.hidden_sizes = (number,)
            run.algorithm.batch_size = number
    assert caplog.text.count("Assigning Plain.learning_rate") == 1
    assert caplog.text.count("Assigning Plain.hidden_sizes") == 1
    assert "batch_size" not in caplog.text


def test_a_new_gamma_and_return_steps_reach_the_batches_and_are_saved(tmp_path):
    with eager(tmp_path) as run:
        run.algorithm.gamma, run.algorithm.return_steps = 0.5, 2
        run.train_epoch()
        assert run.train_epoch()["discount"] < 0.5
    with eager(tmp_path) as run:
        assert (run.algorithm.replay.gamma, run.algorithm.replay.return_steps) == (0.5, 2)


@pytest.mark.parametrize(
    ("name", "ignored", "followed"),
    [
        ("optimizer_class", "torch.optim:Adam", "torch.optim:SGD"),
        ("optimizer_kwargs", {"momentum": 0.9}, {"momentum": 0}),
        ("optimizer_kwargs", {"betas": (0.5, 0.5)}, {}),
    ],
)
def test_an_optimiser_setting_that_build_ignores_is_refused(name, ignored, followed, tmp_path):
    with pytest.raises(trainer.ConfigError, match=f"has an {name}, but"):
        eager(tmp_path / "a", functools.partial(Plain, **{name: ignored}))
    eager(tmp_path / "b", functools.partial(Plain, **{name: followed})).close()


def test_every_kind_of_single_number_is_logged(tmp_path):
    class Counting(Plain):
        def update(self, batch):
            numbers = {"n/int": 1, "n/sum": torch.tensor(2), "n/numpy": np.float32(3)}
            return numbers | {"n/one": torch.tensor([4.0]), "n/flag": True, "n/rows": batch.reward}

    with eager(tmp_path, Counting) as run:
        logged = {tag: x for tag, x in run.train_epoch().items() if tag.startswith("n/")}
    assert logged == {"n/int": 1, "n/sum": 2, "n/numpy": 3, "n/one": 4}


def test_init_from_takes_weights_that_lie_in_no_layer(tmp_path):
    with eager(tmp_path / "old") as old:
        old.train_epoch()
    with eager(tmp_path / "new", init_from=old.output_dir) as new:
        assert new.algorithm.log_alpha == old.algorithm.log_alpha != 0
        assert new.algorithm.scale == old.algorithm.scale != 0


def test_a_lazy_layer_is_saved(tmp_path):
    class Lazy(Plain):
        def build(self):
            super().build()
            self.layer = nn.LazyLinear(1)

        def update(self, batch):
            self.layer(batch.action)

    with eager(tmp_path, Lazy) as first:
        first.train_epoch()
    with eager(tmp_path, Lazy) as second:
        assert torch.equal(second.algorithm.layer.weight, first.algorithm.layer.weight)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"update": lambda self, batch: batch.reward.sum()}, "must return a dict from `update`"),
        ({"build": lambda self: setattr(self, "policy", nn.Tanh())}, "self.make_policy"),
    ],
)
def test_a_method_that_gives_the_wrong_thing_is_told_what_to_give(methods, message, tmp_path):
    with pytest.raises(trainer.ConfigError, match=message):
        train(tmp_path, algorithm=type("Wrong", (Plain,), methods), **EAGER)
