"""Torch's optimisers and schedulers, written the usual way, are compiled and take torch's steps."""

import functools

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.torch_optim import TorchDQN, TorchSAC
from support.runs import metrics, train
from support.systems import IS_OLD_TORCH
from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.optimizer_rules import RULES

CALLS = 12
OPTIMIZERS = {
    "adam": optim.Adam,
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1, betas=(0.5, 0.6)),
    "maximize": functools.partial(optim.Adam, maximize=True),
    "foreach": functools.partial(optim.AdamW, foreach=True),
    "fused": functools.partial(optim.AdamW, fused=True, weight_decay=0.5),
    "radam": functools.partial(optim.RAdam, betas=(0.9, 0.9999), weight_decay=0.1),
    "radamw": functools.partial(optim.RAdam, weight_decay=0.5, decoupled_weight_decay=True),
    "rmsprop": optim.RMSprop,
    "centered": functools.partial(optim.RMSprop, centered=True, momentum=0.5, weight_decay=0.1),
    "sgd": optim.SGD,
    "dampened": functools.partial(optim.SGD, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
}
if not IS_OLD_TORCH:
    OPTIMIZERS["muon"] = optim.Muon
    OPTIMIZERS["muon as adamw"] = functools.partial(
        optim.Muon, nesterov=False, adjust_lr_fn="match_rms_adamw"
    )
SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 5, 0.1),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [3, 7], 0.5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=20),  # moves betas too
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
}


class Learner:
    def __init__(self, accelerate, make_optimizer, make_scheduler=None, steps_inside=True):
        torch.manual_seed(0)
        layers = nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False)
        self.network, self.make_optimizer = nn.Sequential(*layers), make_optimizer
        self.reset()
        self.scheduler = make_scheduler and make_scheduler(self.optimizer)
        self.steps_inside = steps_inside
        self.captured = Captured(self.update, "update", Accelerator(accelerate))

    def reset(self):
        groups = [{"params": [p]} for p in self.network.parameters()]
        groups[1]["lr"] = 0.02
        self.optimizer = self.make_optimizer(groups, lr=0.01)

    def update(self, x):
        self.optimizer.zero_grad()
        (self.network(x) - x[:, :3]).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), 0.7)
        self.optimizer.step()
        if self.scheduler and self.steps_inside:
            self.scheduler.step()
        return {"norm": norm, "rate": self.optimizer.param_groups[1]["lr"]}

    def train(self, calls=CALLS):
        rng, start = np.random.default_rng(0), self.weights()
        rates = []
        for _ in range(calls):
            rates.append(self.captured(rng.standard_normal((16, 4), "f"))["rate"])
            if self.scheduler and not self.steps_inside:
                self.scheduler.step()
        return self.weights() - start, rates

    def weights(self):
        return nn.utils.parameters_to_vector(self.network.parameters()).detach()


def assert_moved_alike(found, expected, share=1e-4):
    assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_is_compiled_and_moves_as_torchs(name):
    compiled, eager = (Learner(on, OPTIMIZERS[name]) for on in (True, False))
    assert_moved_alike(compiled.train()[0], eager.train()[0], 0.03 if "muon" in name else 1e-4)
    assert "torch" not in compiled.captured.summary()
    assert compiled.captured.fallback is None and compiled.captured.replays >= CALLS - 3
    states = (x.optimizer.state_dict()["state"] for x in (compiled, eager))
    torch.testing.assert_close(*states, rtol=0.02 if "muon" in name else 1e-4, atol=1e-3)


@pytest.mark.parametrize("steps_inside", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_keeps_the_update_compiled(name, steps_inside):
    compiled, eager = (
        Learner(on, optim.AdamW, SCHEDULERS[name], steps_inside) for on in (True, False)
    )
    (found, rates), (expected, expected_rates) = compiled.train(), eager.train()
    assert_moved_alike(found, expected)
    assert rates == expected_rates and len(set(rates)) > 2
    assert compiled.scheduler.state_dict() == eager.scheduler.state_dict()
    assert compiled.captured.fallback is None and compiled.captured.replays >= CALLS - 5


def test_a_new_optimiser_at_each_reset_stays_compiled_and_the_old_variant_goes():
    learner = Learner(True, optim.AdamW)
    for _ in range(3):
        learner.reset()
        learner.train(15)
    assert learner.captured.summary() == "update: compiled"
    assert learner.captured.replays == 3 * 12


def test_a_step_that_is_not_torchs_is_never_used(monkeypatch):
    def too_long(group, trained):
        return (step._replace(size=1.1 * step.size) for step in rule(group, trained))

    rule = RULES[optim.RMSprop]
    monkeypatch.setitem(RULES, optim.RMSprop, too_long)
    compiled, eager = (Learner(on, optim.RMSprop) for on in (True, False))
    assert_moved_alike(compiled.train()[0], eager.train()[0])
    assert "RMSprop takes an unknown step" in compiled.captured.fallback


def with_a_hook(groups, lr):
    optimizer = optim.Adam(groups, lr)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "named"), [(optim.Adagrad, "Adagrad.step() is not compiled"), (with_a_hook, "hooks")]
)
def test_another_optimiser_falls_back_at_the_line_of_its_step(make, named):
    compiled, eager = (Learner(on, make) for on in (True, False))
    assert_moved_alike(compiled.train()[0], eager.train()[0])
    line = Learner.update.__code__.co_firstlineno + 4
    assert named in compiled.captured.fallback
    assert f"test_torch_optim.py:{line}," in compiled.captured.fallback


class Signs(optim.Optimizer):
    """As a user would write one, with a step count in Python."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                parameter.add_(parameter.grad.tanh(), alpha=-group["lr"] / state["step"] ** 0.5)


@pytest.mark.skipif(IS_OLD_TORCH, reason="its alpha changes, which is followed from torch 2.9")
def test_a_users_own_optimiser_is_compiled():
    compiled, eager = (Learner(on, Signs) for on in (True, False))
    assert_moved_alike(compiled.train()[0], eager.train()[0])
    assert compiled.captured.fallback is None and compiled.captured.replays >= CALLS - 4


@pytest.mark.parametrize(
    ("algorithm", "env"), [(TorchDQN, "CartPole-v1"), (TorchSAC, "Pendulum-v1")]
)
def test_an_algorithm_with_adamw_and_schedulers_is_compiled_and_resumes_exactly(
    algorithm, env, tmp_path, caplog
):
    settings = {"hidden_sizes": [16], "batch_size": 16, "learning_starts": 20, "train_freq": 4}
    if algorithm is TorchDQN:
        settings["exploration_fraction"] = 0  # or a longer run would stretch it
    made = functools.partial(algorithm, gradient_steps=2, learning_rate=0.01, **settings)
    for folder, epochs in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        train(tmp_path / folder, env_name=env, algorithm=made, n_epochs=epochs, eval_every=0)
    assert metrics(tmp_path / "resumed") == metrics(tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["gradient_steps"] > 20 and "eager" not in caplog.text


def test_a_hook_of_all_optimisers_that_comes_later_is_called():
    learner, steps = Learner(True, optim.SGD), []
    learner.train(6)
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        learner.train(3)
    assert len(steps) == 3 and "global hooks" in learner.captured.fallback


def test_a_scheduler_that_takes_an_argument_is_told_where_to_step():
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optim.SGD([torch.zeros(1)], 1.0), 4)
    captured = Captured(lambda: scheduler.step(2), "update", Accelerator())
    captured()
    assert scheduler.get_last_lr() == [0.5]
    assert "step the scheduler after the call" in captured.fallback
