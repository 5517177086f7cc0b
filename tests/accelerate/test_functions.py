"""Numeric functions, list operators and bfloat16 against torch, with no guard to fall back on."""

import itertools

import numpy as np
import pytest
import torch

from support.systems import needs_muon
from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import compiled_replay

EDGES = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, 1e30, -1e30, np.inf, -np.inf, np.nan]


def compiled(fn, torch_calls=()):
    recording = Recording(fn)
    recording.rewind()
    replay = compiled_replay(recording, 1)
    assert replay.run.torch_calls == list(torch_calls)
    return replay


def all_floats(seed, spread):
    """Random bit patterns without the denormal ones, then numbers within ±`spread`."""
    rng = np.random.default_rng(seed)
    anything = rng.integers(2**32, size=100_000, dtype=np.uint32).view("f")
    anything[abs(anything) < 1e-37] = 1
    usual = rng.uniform(-spread, spread, 100_000)
    return torch.from_numpy(np.concatenate([anything, usual], dtype="f"))


def pairs(spread):
    edges = torch.tensor(list(itertools.product(EDGES, EDGES))).float()
    return [torch.cat([all_floats(side, spread), edges[:, side]]) for side in range(2)]


@pytest.mark.parametrize(
    "name", "sin cos tan erf atan asin acos atanh log2 log10 exp2 round trunc frac".split()
)
@pytest.mark.parametrize("spread", [1, 5, 1e4])
def test_a_function_is_right_to_a_few_bits_over_all_floats(name, spread):
    x, fn = torch.cat([all_floats(0, spread), torch.tensor(EDGES)]), getattr(torch, name)
    np.testing.assert_allclose(compiled(lambda: fn(x))(), fn(x.double()).float(), 5e-7, 1e-37)


@pytest.mark.parametrize("name", ["pow", "atan2"])
def test_a_function_of_two_is_right_to_a_few_bits_and_at_every_edge(name):
    (x, y), fn = pairs(20), getattr(torch, name)
    found, expected = compiled(lambda: fn(x, y))(), fn(x.double(), y.double()).float().numpy()
    np.testing.assert_allclose(found, expected, 5e-7, 1e-37)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("name", ["fmod", "remainder", "floor_divide"])
def test_remainders_are_exact(name):
    x, y = (z.where(~(z.abs() < 1e-30) | (z == 0), 1) for z in pairs(20))  # no denormal results
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.numpy(), y.numpy())
    found = compiled(lambda: getattr(torch, name)(x, y))()
    np.testing.assert_allclose(found, expected, 0, 1e-37)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5, 7, -0.25])
def test_a_power_with_a_number_has_torchs_edges(exponent):
    x = torch.tensor(EDGES)

    def fn():
        return [x**exponent, exponent**x]

    for found, expected in zip(compiled(fn)(), fn(), strict=True):
        np.testing.assert_allclose(found, expected, 5e-7, 1e-37)


def test_tensors_without_axes_need_no_call_in_torch():
    step, x = torch.tensor(7.0, dtype=torch.float64), torch.randn(40)

    def fn():
        c = 1 - 0.999**step
        scalars = [c, c**0.3, c.exp(), c.log(), c.sqrt()]
        mixed = [x.clamp(-c, c), x.lerp(-x, c), x.where(x > c, c), x.masked_fill(x < c, c)]
        return [*scalars, *mixed, x.clone().fill_(c), x.abs() ** c]

    replay = compiled(fn)
    step += 30
    for found, expected in zip(replay(), fn(), strict=True):
        np.testing.assert_allclose(found, expected, 1e-14 if expected.ndim == 0 else 1e-6)


FOREACH = {
    "add": lambda a, b: torch._foreach_add(a, b, alpha=2),
    "add_": lambda a, b: torch._foreach_add_(a, torch.tensor(1.0), alpha=3),
    "mul_": lambda a, b: torch._foreach_mul_(a, b[0][0]),
    "div_": lambda a, b: torch._foreach_div_(a, [2.0, 3.0]),
    "lerp_": lambda a, b: torch._foreach_lerp_(a, b, 0.1),
    "addcmul_": lambda a, b: torch._foreach_addcmul_(a, b, b, 0.5),
    "addcdiv_": lambda a, b: torch._foreach_addcdiv_(a, a, b, [0.5, -2.0]),
    "addcdiv": lambda a, b: torch._foreach_addcdiv(a, a, b, torch.tensor([0.5, -2.0])),
    "pow": lambda a, b: torch._foreach_pow(0.9, a),
    "norm": lambda a, b: [*torch._foreach_norm(a), *torch._foreach_norm(b, np.inf)],
    "max": lambda a, b: torch._foreach_max(a),
    "maximum_": lambda a, b: torch._foreach_maximum_(a, b),
    "minimum": lambda a, b: torch._foreach_minimum(a, 0.5),
    "copy_": lambda a, b: torch._foreach_copy_(a, b),
    "zero_": lambda a, b: torch._foreach_zero_(a),
    "twice": lambda a, b: torch._foreach_mul_([a[0], a[0]], 2),
    "lgamma_": lambda a, b: torch._foreach_lgamma_(a),
}


@pytest.mark.parametrize("name", FOREACH)
def test_an_operator_on_lists_is_its_plain_operator_on_each(name):
    torch.manual_seed(0)
    a, b = ([torch.rand(5), torch.rand(3, 4)] for _ in range(2))
    copies = [x.clone() for x in a]
    calls = ["aten.lgamma_.default"] * 2 if name == "lgamma_" else []
    found = compiled(lambda: FOREACH[name](a, b), calls)()
    expected = FOREACH[name](copies, b)
    for x, y in zip([*(found or []), *a], [*(expected or []), *copies], strict=True):
        np.testing.assert_allclose(x, y, 1e-6, 1e-7)


def test_out_arguments_are_filled_by_rule_and_in_torch():
    x, outs = torch.randn(3, 4), [torch.zeros(3), torch.zeros(3).long(), torch.zeros(3, 4)]
    ordered = [torch.zeros(3, 4), torch.zeros(3, 4).long()]

    def fn():
        torch.max(x, 1, out=(outs[0], outs[1]))
        torch.mul(x, x, out=outs[2])
        torch.sort(x, out=(ordered[0], ordered[1]))

    replay = compiled(fn, ["aten.sort.values"])
    x.normal_()
    replay()
    assert all(map(torch.equal, outs + ordered, [*x.max(1), x * x, *x.sort()]))


def test_rounding_to_bfloat16_is_exact():
    ties = (torch.arange(0x3F80, 0x4100, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    x = torch.cat([all_floats(0, 5), torch.tensor(EDGES), ties])
    np.testing.assert_array_equal(compiled(lambda: x.bfloat16().float())(), x.bfloat16().float())


def test_torch_gets_bfloat16_where_it_is_called():
    x = torch.randn(50)
    replay = compiled(lambda: x.bfloat16().exp().float(), ["aten.exp.default"])
    np.testing.assert_array_equal(replay(), x.bfloat16().exp().float())


@needs_muon
@pytest.mark.parametrize("shape", [(8, 20), (33, 7)])
def test_muons_iteration_agrees_to_the_rounding_of_bfloat16(shape):
    from torch.optim._muon import _zeropower_via_newtonschulz as newton_schulz

    torch.manual_seed(0)
    gradient = torch.randn(shape)

    def fn():
        return newton_schulz(gradient, (3.4445, -4.775, 2.0315), 5, 1e-7).float()

    np.testing.assert_allclose(compiled(fn)(), fn(), atol=0.02)


def test_a_listing_names_each_step_with_its_operators_and_shapes():
    x, w = torch.randn(8, 5), torch.randn(5, 32)
    listing = compiled(
        lambda: (x @ w).tanh().sum(1).lgamma(), ["aten.lgamma.default"]
    ).run.listing()
    assert listing.splitlines() == [
        "step 0: matrix product",
        "    v0 = MatMul(in0[8, 5], in1[5, 32]): float32[8, 32]",
        "step 1: loop over [8, 32], reducing axes [1]",
        "    (v1) = Tanh(v0): float32[8, 32]",
        "    v2 = ReduceAdd(v1): float32[8, 1]",
        "step 2: call in torch",
        "    v3 = aten.lgamma.default(v2[8]): float32[8]",
    ]


def test_an_empty_out_argument_grows():
    x = torch.randn(3, 4)

    def fn():
        doubled, ordered, places = torch.empty(0), torch.empty(0), torch.empty(0, dtype=torch.long)
        torch.sort(torch.add(x, x, out=doubled), out=(ordered, places))
        doubled[1] = 0
        return [doubled, ordered, places]

    replay = compiled(fn, ["aten.sort.values"])
    x.normal_()
    assert all(map(np.array_equal, replay(), fn()))
