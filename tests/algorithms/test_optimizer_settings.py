"""`optimizer_class` and `optimizer_kwargs`, and parameters that no optimiser has."""

import copy
import functools

import gymnasium as gym
import pytest
import torch
from torch import nn

import trainer
from support.runs import ALGORITHMS, DISCRETE_ONLY, metrics, small, train
from support.systems import needs_muon
from trainer.algorithms.core.learner import Setup
from trainer.algorithms.core.state import AlgorithmState
from trainer.envs.spec import EnvSpec
from trainer.networks.base_optimizer import BaseOptimizer

ADAMW = {"optimizer_class": "torch.optim:AdamW", "optimizer_kwargs": {"weight_decay": 0.25}}
SMALL_PPO = small("PPO").keywords


def build(kind, discrete=False, **settings):
    actions = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(-1, 1, (2,))
    return kind(Setup(EnvSpec.of(gym.spaces.Box(-9, 9, (4,)), actions)), **settings)


def optimizers_of(learner):
    return [part for part in learner.modules() if isinstance(part, BaseOptimizer)]


@pytest.mark.parametrize(
    "name", [*ALGORITHMS, "BC", "CQL", "IQL", "ICM", "RND", "EpisodicCuriosity"]
)
def test_every_optimiser_follows_the_settings_and_keeps_its_algorithms_defaults(name):
    make = functools.partial(build, getattr(trainer, name), name in DISCRETE_ONLY, hidden_sizes=[4])
    pairs = list(zip(optimizers_of(make()), optimizers_of(make(**ADAMW)), strict=True))
    assert pairs
    for usual, chosen in pairs:
        (inner,) = chosen.optimizers
        assert type(inner) is torch.optim.AdamW and inner.defaults["weight_decay"] == 0.25
        assert (inner.defaults["lr"], inner.defaults["eps"]) == (usual.learning_rate, usual.eps)
        assert chosen.max_grad_norm == usual.max_grad_norm
    for ours in optimizers_of(make(optimizer_kwargs={"rule": "adamw", "eps": 0.5})):
        assert (ours.rule, ours.eps) == ("adamw", 0.5)


def test_torchs_adam_trains_as_ours_does_under_a_schedule(tmp_path):
    def last_loss(folder, **settings):
        train(tmp_path / folder, algorithm=small("PPO", **settings), accelerate=False)
        return metrics(tmp_path / folder)[-1]["loss/value"]

    torchs = last_loss("a", learning_rate=trainer.linear(0.03), optimizer_class=torch.optim.Adam)
    assert torchs == pytest.approx(last_loss("b", learning_rate=trainer.linear(0.03)), rel=1e-3)
    assert torchs != pytest.approx(last_loss("c", learning_rate=0.03), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("torch.optim:Adamw", None, "Did you mean 'AdamW'"),
        ("torch.nn:Linear", None, "must be a subclass of torch.optim.Optimizer"),
        ("torch.optim:LBFGS", None, "several times in a step"),
        ("torch.optim:SparseAdam", None, "dense"),
        ("torch.optim:AdamW", {"weight_decy": 1}, "Did you mean 'weight_decay'"),
        ("torch.optim:AdamW", {"lr": 1}, "Set PPO.learning_rate"),
        ("torch.optim:AdamW", {"betas": [0.9, 2.0]}, "optimizer_kwargs: AdamW refuses"),
        pytest.param(
            "torch.optim:Muon", {"momentun": 1}, "Did you mean 'momentum'", marks=needs_muon
        ),
        (None, {"momentum": 0.9}, "trainer.Optimizer has no argument 'momentum'"),
        (None, [1], "must be a dict"),
    ],
)
def test_bad_settings_are_refused_while_building(kind, options, message):
    with pytest.raises(trainer.ConfigError, match=message):
        build(trainer.PPO, optimizer_class=kind, optimizer_kwargs=options)


def test_an_algorithm_that_would_ignore_the_settings_refuses_them():
    class Mine(trainer.OffPolicy):
        def build(self):
            self.policy = self.make_policy("soft")
            self.optimizer = trainer.Optimizer(self.policy.parameters(), self.learning_rate)

    build(Mine)
    with pytest.raises(trainer.ConfigError, match="does not use it"):
        build(Mine, optimizer_class="torch.optim:SGD")


def test_a_subclass_gives_the_settings_new_defaults():
    class Mine(trainer.PPO):
        optimizer_class = "torch.optim:SGD"
        optimizer_kwargs = {"momentum": 0.5}  # noqa: RUF012

    assert build(Mine).optimizer.optimizers[0].defaults["momentum"] == 0.5


def test_a_new_learning_rate_reaches_the_optimisers():
    ours, torchs = build(trainer.SAC), build(trainer.SAC, **ADAMW)
    ours.learning_rate = torchs.learning_rate = 0.5
    assert [one.learning_rate for one in optimizers_of(ours)] == [0.5] * 3
    assert [one.optimizers[0].param_groups[0]["lr"] for one in optimizers_of(torchs)] == [0.5] * 3


@pytest.mark.parametrize(
    ("name", "kind"), [("PPO", "AdamW"), pytest.param("SAC", "Muon", marks=needs_muon)]
)
def test_a_run_with_torchs_optimiser_resumes_exactly(name, kind, tmp_path):
    rate = trainer.linear(1e-2, steps=150)
    settings = {"algorithm": small(name, optimizer_class=f"torch.optim:{kind}", learning_rate=rate)}
    train(tmp_path / "whole", **settings, eval_every=1)
    for n_epochs in (1, 3):
        train(tmp_path / "parts", **settings, eval_every=1, n_epochs=n_epochs)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_a_run_cannot_resume_with_another_optimiser(tmp_path):
    train(tmp_path, n_epochs=1, accelerate=False)
    with pytest.raises(trainer.ConfigError, match="optimizer_class"):
        train(tmp_path, algorithm=small("PPO", **ADAMW), accelerate=False)
    for saved, then in ((None, "torch.optim:Adam"), ("torch.optim:SGD", "torch.optim:Adam")):
        state = AlgorithmState(build(trainer.PPO, optimizer_class=saved)).state_dict()
        with pytest.raises(RuntimeError, match="PPO.optimizer is Adam here"):
            AlgorithmState(build(trainer.PPO, optimizer_class=then)).load_state_dict(state)


@pytest.mark.parametrize("settings", [{}, ADAMW])
def test_taking_weights_leaves_the_optimiser_fresh(settings):
    trained, fresh = build(trainer.PPO, **settings), build(trainer.PPO, **settings)
    state = AlgorithmState(trained)
    trained.optimizer.step(sum(parameter.sum() for parameter in trained.parameters()))
    AlgorithmState(fresh).load_weights(state.state_dict())
    assert all(map(torch.equal, fresh.parameters(), trained.parameters()))
    if settings:
        assert trained.optimizer.optimizers[0].state and not fresh.optimizer.optimizers[0].state
    else:
        assert trained.optimizer.first_moment.any() and not fresh.optimizer.first_moment.any()


class WithHead(trainer.PPO):
    """Its extra head is in the loss. `case` says what else happens to that head."""

    case: str = "forgotten"

    def build(self):
        super().build()
        self.heads = [nn.Linear(3, 1)]
        self.unused = copy.deepcopy(self.policy)
        self.heads[0].requires_grad_(self.case not in ("frozen", "unfrozen later"))
        if self.case in ("owned", "unfrozen later"):
            self.optimizer = self.make_optimizer(
                [*self.network.parameters(), *self.heads[0].parameters()]
            )
        if self.case == "torch's":
            self.other = torch.optim.SGD(self.heads[0].parameters(), 0.0)

    def prepare(self, clock):
        if self.case == "unfrozen later" and clock.epoch == 1:
            self.heads[0].requires_grad_(True)

    def loss(self, batch):
        loss, logged = super().loss(batch)
        extra = self.heads[0](batch.obs["observation"]).square().mean()
        if self.case == "by hand":
            for parameter in self.heads[0].parameters():
                parameter.data.mul_(0.9)
        return loss + (extra.detach() if self.case == "detached" else extra), logged


@pytest.mark.parametrize(
    "case", ["forgotten", "unfrozen later", "owned", "torch's", "frozen", "detached", "by hand"]
)
def test_a_head_that_nothing_trains_is_named_once(case, tmp_path, caplog):
    algorithm = functools.partial(WithHead, **SMALL_PPO, case=case)
    train(tmp_path, algorithm=algorithm, accelerate=case == "forgotten")
    warnings = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    is_untrained = case in ("forgotten", "unfrozen later")
    expected = ["WithHead never trains heads[0].weight, heads[0].bias"] if is_untrained else []
    assert [warning.partition(":")[0] for warning in warnings] == expected
