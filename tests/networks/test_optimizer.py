import copy

import pytest
import torch
from torch import nn

from trainer import Optimizer, Target


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)).double()


@pytest.mark.parametrize("rule", ["adam", "rmsprop"])
def test_steps_equal_torchs_with_clipping_a_moving_rate_and_skipped_steps(rule):
    ours, rate = network(), torch.tensor(0.0, dtype=torch.float64)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours.parameters(), rate, max_grad_norm=0.5, eps=1e-5, rule=rule)
    reference = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[rule](
        theirs.parameters(), eps=1e-5
    )
    for step in range(300):
        x, taken = torch.randn(8, 3).double(), step % 5 != 0
        reference.param_groups[0]["lr"] = rate.fill_(1e-3 * (1 + step % 3)).item()
        optimizer.step((ours(x) - 1).square().mean(), when=torch.tensor(taken))
        reference.zero_grad()
        (theirs(x) - 1).square().mean().backward()
        if taken:
            nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            reference.step()
    torch.testing.assert_close(
        list(ours.parameters()), list(theirs.parameters()), atol=1e-5, rtol=0
    )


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
