import copy

import pytest
import torch
from torch import nn

from support.systems import needs_muon
from trainer import ConfigError, Optimizer, Target
from trainer.networks.layers import Ensemble
from trainer.networks.torch_optimizer import TorchOptimizer


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)).double()


def assert_same_steps(make_ours, make_theirs, steps=60, frozen=(), atol=1e-5):
    """With clipping, a moving rate, skipped steps (also the first), and a layer frozen at times."""
    ours, rate = network(), torch.tensor(1e-3, dtype=torch.float64)
    theirs = copy.deepcopy(ours)
    optimizer, reference = make_ours(ours.parameters(), rate), make_theirs(theirs.parameters())
    for step in range(steps):
        x, taken = torch.randn(8, 3).double(), step % 5 != 0
        for one in (ours, theirs):
            one[1].requires_grad_(step not in frozen)
        reference.param_groups[0]["lr"] = rate.fill_(1e-3 * (1 + step % 3)).item()
        optimizer.step((ours(x) - 1).square().mean(), when=torch.tensor(taken))
        reference.zero_grad()
        (theirs(x) - 1).square().mean().backward()
        if taken:
            nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            reference.step()
    torch.testing.assert_close(
        list(ours.parameters()), list(theirs.parameters()), atol=atol, rtol=0
    )


@pytest.mark.parametrize("frozen", [(), range(20), range(10, 30)])
@pytest.mark.parametrize(
    ("rule", "kind", "options"),
    [
        ("adam", torch.optim.Adam, {}),
        ("adam", torch.optim.Adam, {"betas": (0.5, 0.9), "weight_decay": 0.1}),
        ("adamw", torch.optim.AdamW, {}),
        ("adamw", torch.optim.AdamW, {"betas": (0.0, 0.9), "weight_decay": 0.5}),
        ("radam", torch.optim.RAdam, {}),
        ("radam", torch.optim.RAdam, {"betas": (0.5, 0.9), "weight_decay": 0.1}),
        ("rmsprop", torch.optim.RMSprop, {}),
        ("rmsprop", torch.optim.RMSprop, {"weight_decay": 0.1}),
    ],
)
def test_steps_equal_torchs(rule, kind, options, frozen):
    assert_same_steps(
        lambda parameters, rate: Optimizer(parameters, rate, 0.5, 1e-5, rule, **options),
        lambda parameters: kind(parameters, eps=1e-5, **options),
        frozen=frozen,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"amsgrad": True}),
        ("RAdam", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("NAdam", {}),
    ],
)
def test_a_wrapped_optimiser_takes_its_own_steps(name, options):
    kind = getattr(torch.optim, name)
    assert_same_steps(
        lambda parameters, rate: TorchOptimizer(kind, options, parameters, rate, 0.5),
        lambda parameters: kind(parameters, **options),
        steps=30,
        frozen=range(8),
        atol=1e-7,
    )


@needs_muon
def test_muon_takes_each_matrix_of_an_ensemble_and_adamw_takes_the_biases():
    ensemble = Ensemble(2, [3, 8], "relu", 0.0, False)
    matrices = [nn.Parameter(matrix.t().clone()) for matrix in ensemble.weights[0].detach()]
    bias = nn.Parameter(ensemble.biases[0].detach().clone())
    ours = TorchOptimizer(torch.optim.Muon, {"weight_decay": 0.3}, ensemble.parameters(), 0.1)
    theirs = [
        torch.optim.Muon(matrices, 0.1, weight_decay=0.3),
        torch.optim.AdamW([bias], 0.1, weight_decay=0.3),
    ]
    for _ in range(3):
        x = torch.randn(5, 3)
        ours.step(ensemble(x).square().sum())
        (torch.stack([x @ matrix.t() for matrix in matrices]) + bias).square().sum().backward()
        for optimizer in theirs:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ensemble.weights[0].mT, torch.stack(matrices), atol=2e-3, rtol=0)
    torch.testing.assert_close(ensemble.biases[0].data, bias.data, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", [None, torch.optim.AdamW])
def test_a_skipped_step_leaves_no_nan_and_no_gradient_anywhere(kind):
    layer, other = nn.Linear(2, 1), nn.Linear(2, 2)
    weights = copy.deepcopy(layer.state_dict())
    if kind:
        optimizer = TorchOptimizer(kind, {}, layer.parameters(), 0.1)
    else:
        optimizer = Optimizer(layer.parameters(), 0.1, rule="adamw")
    loss = layer(other(torch.ones(2))).sum() * torch.nan
    optimizer.step(loss, when=loss.isfinite())
    torch.testing.assert_close(layer.state_dict(), weights, atol=0, rtol=0)
    optimizer.step(layer(other(torch.ones(2))).sum())
    assert layer.weight.isfinite().all() and other.weight.grad is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "adamW"}, "Did you mean 'adamw'"),
        ({"rule": "sgd"}, "rule must be 'adam' or 'adamw' or 'radam' or 'rmsprop'"),
        ({"betas": (0.9, 1)}, "two numbers below 1"),
        ({"betas": (0.9, 0.99), "rule": "rmsprop"}, "betas are Adam's"),
        ({"weight_decay": -1}, "weight_decay must be a number"),
        ({"parameters": []}, "no parameter to train"),
        ({"parameters": [{"params": []}]}, "got a dict"),
        ({"parameters": nn.Linear(1, 1)}, "got a Linear"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Optimizer(**{"parameters": network().parameters(), "learning_rate": 0.1} | arguments)


def test_a_new_optimiser_for_the_same_parameters_leaves_their_memory_in_place():
    source = network()
    Optimizer(source.parameters(), 0.1)
    seen_elsewhere = source[0].weight.detach()
    Optimizer(source.parameters(), 0.1).step(source(torch.randn(8, 3).double()).square().sum())
    assert torch.equal(seen_elsewhere, source[0].weight)


def test_a_target_follows_a_layer_that_has_replaced_another():
    source = network()
    target = Target(source)
    source[3] = nn.Linear(5, 1).double()
    target.follow(1.0)
    assert torch.equal(target.network[3].weight, source[3].weight)


def test_a_parameter_that_left_the_vector_is_an_error():
    shared = network()
    first, _ = Optimizer(shared.parameters(), 0.1), Optimizer(shared[0].parameters(), 0.1)
    with pytest.raises(RuntimeError, match="one Optimizer"):
        first.step(shared(torch.randn(4, 3).double()).sum())


@pytest.mark.parametrize("target_first", [False, True])
def test_a_target_follows_parameters_slowly_and_buffers_at_once(target_first):
    source = network()
    target = Target(source) if target_first else None
    optimizer = Optimizer(source.parameters(), 0.1)
    target = target or Target(source)
    old = [p.clone() for p in target.parameters()]
    optimizer.step(source(torch.randn(8, 3).double()).square().sum())
    target.follow(0.25)
    expected = [0.75 * a + 0.25 * b.detach() for a, b in zip(old, source.parameters(), strict=True)]
    torch.testing.assert_close(list(target.parameters()), expected)
    torch.testing.assert_close(list(target.buffers()), list(source.buffers()))
    assert not target.train().network.training and not torch.equal(old[0], expected[0])


def test_following_is_one_operation_that_allocates_nothing():
    source = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    Optimizer(source.parameters(), 0.1)
    target = Target(source)
    target.follow(0.1)
    with torch.profiler.profile() as profile:
        target.follow(0.1)
    names = [event.name for event in profile.events() if event.name.startswith("aten::")]
    views = ("aten::detach", "aten::as_strided", "aten::split_with_sizes")
    assert [name for name in names if name not in views] == ["aten::lerp_"]


def test_a_loss_from_before_a_step_is_refused():
    actor, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizers = [Optimizer(module.parameters(), 0.1) for module in (actor, critic)]
    stale = critic(actor(torch.ones(2))).sum()
    optimizers[1].step(critic(torch.ones(2)).sum())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimizers[0].step(stale)
