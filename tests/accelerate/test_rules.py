"""Every rule against torch: results and gradients, element by element, on data it has not seen."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D

from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.recording import Recording
from trainer.accelerate.rules import RULES

INDEX = torch.tensor([2, 0, 2, 5])
LSTM = torch.nn.LSTM(6, 6)
BIAS = torch.linspace(0, 1, 6)


def in_place(x, y):
    z = x.clone()
    z[1:3] = y[:2]
    z[:, 2] *= 3
    z[0, ::2] = 7.0
    z[3].zero_()
    return z.t().add_(1)


def batch_norm(x, y, training):
    mean, var = torch.zeros(6), torch.ones(6) * 2
    return F.batch_norm(x, mean, var, y[0], y[1], training) + mean + var


def without_gradient(fn):
    return lambda x, y: fn(x.detach(), y.detach())


CASES = {
    "arithmetic": lambda x, y: (x + 2) * y - x / (y.abs() + 1) + (3 - x) - torch.add(x, y, alpha=2),
    "powers": lambda x, y: x**2 + x**3 + y.abs() ** 1.5 + 2**x + (y * y + 1).rsqrt(),
    "roots": lambda x, y: (x * x + 1).sqrt() + (y * y + 1).reciprocal() - x.neg(),
    "exponentials": lambda x, y: x.exp() + y.abs().log() + y.abs().log1p() + x.expm1(),
    "trigonometry": lambda x, y: x.sin() + y.cos() + x.erf() + (x.tanh() / 2).atanh(),
    "rounding": lambda x, y: x.floor() + y.ceil() + x.sign(),
    "angles": lambda x, y: x.atan2(y) + x.atan() + (y / 9).asin() + (x / 9).acos() + (y / 4).tan(),
    "bases": lambda x, y: x.abs().log2() + y.abs().log10() + x.exp2() + x.abs() ** y + y**-2,
    "logs": lambda x, y: x.relu().xlogy(y.abs()) + x.logaddexp(y),
    "to_whole": lambda x, y: (x * 3).round() + y.trunc() + x.frac(),
    "remainders": lambda x, y: x % 0.7 + x.fmod(y) + (y * 9).long() % 4 + x.remainder(y),
    "quotients": without_gradient(
        lambda x, y: x // y + (x * 9).long() // 4 + (y * 9).int().div(2, rounding_mode="trunc")
    ),
    "not_finite": without_gradient(
        lambda x, y: (z := x.relu() / y.relu()).nan_to_num(1, 2) + z.isinf() + 2 * z.isfinite()
    ),
    "gelus": lambda x, y: F.gelu(x * 2) + F.gelu(y * 2, approximate="tanh"),
    "other_norms": lambda x, y: sum(x.norm(p, dim=0) for p in (0, 3, 1.5, np.inf, -np.inf)),
    "fused": lambda x, y: x.addcmul(x, y, value=2).addcdiv(x, y.abs() + 1).lerp(y, 0.3),
    "clamps": lambda x, y: x.clamp(-0.5, 0.5) + x.clamp(min=0) + x.clamp(y - 1, y + 1),
    "one_sided": lambda x, y: x.clamp_min(0.1) + y.clamp_max(0.2) + x.clamp(max=0.3),
    "pairwise": lambda x, y: torch.min(x, y) + 2 * torch.max(x, y),
    "comparisons": lambda x, y: (
        x * ((x > y) | (x <= 0) & ~(y >= 1) ^ (x < 2)) + (x != y) + (x == 1)
    ),
    "logic": lambda x, y: (x > 0).logical_or(y > 0).logical_xor(x > 1).logical_not() + x.isnan(),
    "integers": lambda x, y: x + ((x * 3).long() + INDEX[:, None] * 2 > 1.5) + INDEX[:, None] / 4,
    "select": lambda x, y: torch.where(x > 0, x, y).masked_fill(y > 1, -3.0),
    "doubles": lambda x, y: (x.double() * y).float(),
    "tanh": lambda x, y: x.tanh() + y.sigmoid(),
    "relus": lambda x, y: x.relu() + F.leaky_relu(y, 0.1) + F.hardtanh(x) + F.elu(y) + F.selu(x),
    "in_place_relus": lambda x, y: F.elu(x * 2, inplace=True) + F.relu(y * 2, inplace=True),
    "smooth": lambda x, y: F.silu(x) + F.gelu(y) + F.mish(x) + F.logsigmoid(y),
    "gates": lambda x, y: F.glu(torch.cat([x, y]), 0) + F.prelu(x, y[0]) + F.threshold(y, 0.1, 2),
    "celu": lambda x, y: F.celu(x, 2.0),
    "softplus": lambda x, y: F.softplus(x * 50) + F.softplus(y, beta=2, threshold=1),
    "exact_ends": lambda x, y: (x * 1e8).lerp(y, 1.0) + x.lerp(y * 1e8, torch.tensor(0.0)),
    "mse": lambda x, y: F.mse_loss(x, y) + F.mse_loss(x, y, reduction="none"),
    "huber": lambda x, y: F.huber_loss(x, y, delta=0.5) + F.smooth_l1_loss(x, y, reduction="sum"),
    "bce": lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid()),
    "cross_entropy": lambda x, y: (
        F.cross_entropy(x, INDEX) + F.nll_loss(y, INDEX, reduction="none")
    ),
    "sums": lambda x, y: x.sum() + x.sum(0) + y.sum(-1, keepdim=True) + y.mean() + x.mean(0),
    "spread": lambda x, y: x.std() + y.var(0) + x.std(1, keepdim=True, correction=0),
    "norms": lambda x, y: x.norm() + torch.linalg.vector_norm(y, 1, dim=0),
    "extremes": lambda x, y: x.max() + y.min() + x.amax(0) + y.amin(0) + x.max(0)[0] + y.min(0)[0],
    "places": lambda x, y: x.argmax(0) + y.argmin(0) + x.argmax() + (x > 1).any(0) + (x > 0).all(),
    "sorting": lambda x, y: x.sort(1)[0][:, :2] + y.topk(2, dim=1)[0] + y.sort(0, True)[1][:, :2],
    "softmax": lambda x, y: x.softmax(1) + y.log_softmax(0) + x.logsumexp(0) + y.cumsum(1),
    "products": lambda x, y: x @ y.t() + F.linear(x, y, y[:, 0]) + x @ y[0] + x[0] @ y[1],
    "batched": lambda x, y: torch.baddbmm(y[:2, None, :2], x.view(2, 2, 6), y.view(2, 2, 6).mT),
    "layer_norm": lambda x, y: F.layer_norm(x, (6,), y[0], y[1]) + F.layer_norm(y, (4, 6)),
    "group_norm": lambda x, y: (
        F.group_norm(x.view(2, 6, 2), 2, y[0], y[1]).view(4, 6)
        + F.group_norm(y, 2)
        + x[0].vdot(y[1])
    ),
    "batch_norm": lambda x, y: batch_norm(x, y, True) + batch_norm(y, x, False),
    "convolution": lambda x, y: F.conv2d(x.view(1, 1, 4, 6), y.view(6, 1, 2, 2), BIAS, 2, 1),
    "channels_last": lambda x, y: F.max_pool2d(
        F.conv2d(x.view(1, 3, 4, 2).permute(0, 3, 1, 2), y.view(3, 2, 2, 2), padding=1).relu(), 2
    ),
    "without_rules": lambda x, y: x.abs().lgamma() + y.clone().sinh_() + x.double().exp().float(),
    "halves": lambda x, y: (x.half() * 2).float() + y,
    "slice_by_index": lambda x, y: x.index_select(1, torch.arange(2, 5)) * y[:, :3],
    "bytes": without_gradient(
        lambda x, y: (
            ((x.abs() * 50).to(torch.uint8) + 200).max(1)[0] + (y * 9).short().abs().amin(1)
        )
    ),
    "joins": lambda x, y: torch.cat([x, y], 1)[:, 3:9] + torch.stack([x, y], -1).sum(-1),
    "splits": lambda x, y: x.chunk(2, 1)[1] * y[:, ::2] + x.unbind(1)[2][:, None] + y[-1, :3],
    "layouts": lambda x, y: (x.t() * y.t()).reshape(4, 6) + x.repeat(2, 1)[2:6] + y.flip(0, 1),
    "diagonal": without_gradient(lambda x, y: x.diagonal() + y.view(-1).unfold(0, 4, 3).sum(0)),
    "gather": lambda x, y: x.gather(1, INDEX[:, None]) + y.index_select(1, INDEX),
    "scatter": lambda x, y: x.scatter(1, INDEX[:, None], 2.0).scatter_add(
        1, INDEX[None], y[:1, :4]
    ),
    "index": lambda x, y: (
        x[torch.arange(4), INDEX] + y[:, INDEX - 3] + x[INDEX.clamp(max=3)][:, :4]
    ),
    "by_slices": lambda x, y: (
        x.index_add(1, INDEX, y[:, :4], alpha=2)
        + y.index_copy(1, INDEX[1:], x[:, :3])
        + x.index_fill(1, INDEX - 3, 2.0)
    ),
    "put": lambda x, y: x.t().index_put((INDEX,), y[:, :4], True) + y.take(INDEX - 9),
    "scatter_reduce": without_gradient(
        lambda x, y: x.scatter_reduce(1, INDEX.expand(4, 4), y, "amax")
    ),
    "rearranged": lambda x, y: x.roll((1, -2), (0, 1)) + y.roll(5) + x.tril(1) + y.triu(-1),
    "padding": lambda x, y: F.pad(x, (1, -2, 0, 3), value=2) + F.pad(y.t(), (0, 1, 2, -1)),
    "running": without_gradient(lambda x, y: x.cumprod(0) + (y > 0).cumsum(1)),
    "moments": lambda x, y: sum(torch.var_mean(x, 0)) + sum(torch.std_mean(y)),
    "averages": lambda x, y: (
        F.avg_pool2d(x.view(1, 2, 3, 4), 2) + F.adaptive_avg_pool2d(y.view(1, 2, 3, 4), (1, 2))
    ),
    "enlarged": lambda x, y: (
        F.interpolate(x.view(1, 2, 3, 4), scale_factor=(2, 3))
        + F.pad(y.view(1, 2, 3, 4), (3, 5, 0, 3), mode="replicate")
    ),
    "diagonals": lambda x, y: x.diagonal(1).diag_embed(-1) + y.diagonal(-1, 1, 0).diag_embed(1),
    "lstm": lambda x, y: LSTM(x.view(2, 2, 6), (y[None, :2], y[None, 2:]))[0],
    "draws_from_data": lambda x, y: (
        torch.rand(6)
        + x.sigmoid().bernoulli()
        + (y.detach().abs().multinomial(3, True), torch.randn(6))[1]
        + D.Beta(x.exp() + 1, y.exp() + 1).rsample()
    ),
    "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y, x[:, :4] > 0.5),
    "one_hot": lambda x, y: x * F.one_hot(INDEX, 6),
    "embedding": lambda x, y: F.embedding(INDEX, x.t(), padding_idx=0),
    "in_place": in_place,
    "constants": lambda x, y: x * torch.tensor([1.0, 2, 3, 4, 5, 6]) + torch.eye(4, 6),
    "filled": lambda x, y: torch.full_like(x, 2) * x.new_ones(6) + torch.linspace(0, 1, 6),
    "draws": lambda x, y: x * torch.randn_like(x) + torch.rand(6) + torch.randn(6, 4).t(),
    "laid_out_draws": lambda x, y: torch.rand_like(x.t()).t() + torch.empty(6).uniform_(2, 3),
    "integer_draws": lambda x, y: x[torch.randperm(4)] + torch.randint(1, 9, (6,)),
    "dropout": lambda x, y: F.dropout(x, 0.5) + torch.empty(6).exponential_(),
    "normal": lambda x, y: D.Normal(x, y.exp()).rsample() + D.Normal(x, y.exp()).sample(),
    "categorical": lambda x, y: (d := D.Categorical(logits=x)).log_prob(d.sample()) + d.entropy(),
}


def with_gradients(case):
    def fn(x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        result = case(x, y)
        if not result.requires_grad:
            return [result]
        weights = torch.arange(1, result.numel() + 1).reshape(result.shape).sin()
        return [result, *torch.autograd.grad(result, (x, y), weights, materialize_grads=True)]

    return fn


def assert_replays_like_eager(fn, draw):
    replayed, eager = (Captured(fn, "f", Accelerator(on)) for on in (True, False))
    for call in range(3):  # the third call is not one that Captured checks itself
        x, y = draw(), draw()
        torch.manual_seed(call)
        actual = replayed(x, y)
        torch.manual_seed(call)
        for a, b in zip(actual, eager(x, y), strict=True):
            assert np.asarray(a).dtype == np.asarray(b).dtype
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
    assert replayed.fallback is None


@pytest.mark.parametrize("name", CASES)
def test_result_and_gradients_equal_eager(name):
    rng = np.random.default_rng(0)
    assert_replays_like_eager(with_gradients(CASES[name]), lambda: rng.standard_normal((4, 6), "f"))


def test_the_cases_reach_every_rule_with_code_of_its_own():
    reached = set()
    for case in CASES.values():
        calls = Recording(
            lambda case=case: with_gradients(case)(torch.randn(4, 6), torch.randn(4, 6))
        ).calls
        names = {call.op.overloadpacket.__name__ for call in calls}
        reached |= {RULES.get(name) or RULES.get(name.removesuffix("_")) for name in names}
    assert {name for name, fn in RULES.items() if fn not in reached} == set()


KEEP_NAN = {
    "max": lambda x: x.max(),
    "min": lambda x: x.min(1)[0],
    "amin": lambda x: x.amin(0),
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(1),
    "minimum": lambda x: torch.min(x, x * 0 + 1) + torch.min(torch.ones(6), x),
    "clamp": lambda x: x.clamp(-1, 1),
    "clamp_min": lambda x: x.clamp(min=0),
    "relu": lambda x: x.relu(),
    "tanh": lambda x: x.tanh(),
    "softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "sort": lambda x: x.sort(1)[0],
}


@pytest.mark.parametrize("name", KEEP_NAN)
def test_nan_is_never_swallowed(name):
    rng = np.random.default_rng(0)

    def draw():
        x = rng.standard_normal((4, 6), "f")
        x[rng.integers(4), rng.integers(6)] = np.nan
        return x

    assert_replays_like_eager(lambda x, y: [KEEP_NAN[name](x)], draw)


@pytest.mark.parametrize("seed", range(40))
def test_random_views_read_and_write_like_eager(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, size=3))
    order = tuple(int(axis) for axis in rng.permutation(3))
    window = tuple(
        slice(int(rng.integers(size)), None, int(rng.integers(1, 3)))
        for size in np.take(shape, order)
    )

    def fn(x, y):
        z = x * 2
        z.permute(order)[window].mul_(y.permute(order)[window])
        return [z, z.permute(order)[window] + 0, z[None].expand(2, *shape)[:, -1]]

    assert_replays_like_eager(fn, lambda: rng.standard_normal(shape, "f"))
