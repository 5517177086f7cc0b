"""Indexing, writes in place and pooling against torch, with no guard to fall back on."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from trainer.accelerate.compiler import program
from trainer.accelerate.compiler.arena import Arena
from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import compiled_replay


def compiled(fn, n_threads=1):
    recording = Recording(fn)
    recording.rewind()
    replay = compiled_replay(recording, n_threads)
    assert replay.run.torch_calls == []
    return replay


def assert_equal(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)


# Each takes x [5, 5] and three indices, and says whether a negative one counts from the end.
OPERATORS = {
    "index": (lambda x, i: x[i], True),
    "take": (lambda x, i: x[0].take(i), True),
    "index_select": (lambda x, i: x.index_select(1, i), False),
    "gather": (lambda x, i: x.gather(0, i[None]), False),
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "nll_loss_forward": (lambda x, i: F.nll_loss(x[:3], i, reduction="sum"), False),
    "scatter_": (lambda x, i: x.scatter_(1, i[None], 9.0), False),
    "scatter_add_": (lambda x, i: x.scatter_add_(1, i[None], torch.ones(1, 3)), False),
    "scatter_reduce_": (lambda x, i: x.scatter_reduce_(0, i[None], x + 1, "amax"), False),
    "index_put_": (lambda x, i: x.index_put_((i, i), torch.ones(3), True), True),
    "index_add_": (lambda x, i: x.index_add_(0, i, torch.ones(3, 5)), False),
    "index_copy_": (lambda x, i: x.index_copy_(1, i, torch.ones(5, 3)), False),
    "index_fill_": (lambda x, i: x.index_fill_(0, i, 9.0), True),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_index_out_of_range_raises_and_writes_nothing(name):
    operator, wraps = OPERATORS[name]
    around, index = torch.arange(75.0).view(3, 5, 5), torch.tensor([1, 4, 0])
    replay = compiled(lambda: operator(around[1], index))
    for bad in (5, 2**40, 2**63 - 1, -6 if wraps else -1, -(2**63)):
        index[1] = bad
        with pytest.raises(IndexError, match=f"aten.{name}: index {bad} is out .* of size 5$"):
            replay()
        assert torch.equal(around.view(-1), torch.arange(75.0))
    index[1] = -5 if wraps else 3
    copy = around.clone()
    assert_equal([replay(), around], [operator(copy[1], index), copy])


def test_a_bad_index_is_found_at_any_place_of_a_long_list():
    x, index = torch.zeros(4), torch.ones(19).long()
    replay = compiled(lambda: x[index])
    for place in range(19):
        index.fill_(1)[place] = bad = 4 + place if place % 2 else -5 - place
        with pytest.raises(IndexError, match=f"index {bad} "):
            replay()


def test_an_index_is_checked_even_if_nothing_uses_what_it_selects():
    x, index = torch.zeros(4), torch.tensor([1])
    replay = compiled(lambda: (x[index], x + 1)[1])
    index += 3
    with pytest.raises(IndexError, match="index 4"):
        replay()


def random_program(seed, state, draws):
    """Reads and writes parts of its state in a random order, at indices that change."""
    rng, results = np.random.default_rng(seed), []
    arrays = [*state, state[0] * 2, torch.zeros_like(state[0])]

    def window():
        x = arrays[rng.integers(len(arrays))].permute(rng.permutation(3).tolist())
        if rng.random() < 0.5:
            return x
        return x[tuple(slice(rng.integers(n), None, rng.integers(1, 3)) for n in x.shape)]

    def numbers(*shape):
        start = int(rng.integers(100))
        return draws[start : start + int(np.prod(shape))].view(shape)

    for _ in range(14):
        x, dim = window(), int(rng.integers(3))
        size, shape = x.shape[dim], [min(n, 3) for n in x.shape]
        each, some = numbers(*shape) % size, numbers(4) % size
        slices = (numbers(*x.narrow(dim, 0, 1).shape) % 5).to(x.dtype)
        corner = (slice(1),) * 3
        match rng.integers(13):
            case 0:
                results.append(x.gather(dim, each))
            case 1:
                results.append(x.index_select(dim, some))
            case 2:
                results.append(x[numbers(2, 1) % x.shape[0], :, numbers(3) % x.shape[2] - 1])
            case 3:
                results.append(x[:, numbers(3) % x.shape[1], -1 - numbers(3) % x.shape[2]])
            case 4:
                x.scatter_add_(dim, each, (numbers(3, 3, 3) % 5).to(x.dtype))
            case 5:
                results.append(x.scatter(dim, each, 7))
            case 6:
                x.index_add_(dim, some, torch.cat([slices] * 4, dim))
            case 7:
                x.index_copy_(dim, some[:1], slices)
            case 8:
                x[numbers(3) % x.shape[0], :, numbers(3) % x.shape[2]] = 3
            case 9:
                x.narrow(dim, size - 1, 1).copy_(x.narrow(dim, 0, 1).clone())
            case 10:
                early = x[corner].clone(), x + 1
                x[corner] += window()[corner] + 1
                results += [early[0], early[1] * x]
            case 11:
                x[x > 6] = 1
            case 12:
                arrays.append(x.clone() if rng.random() < 0.5 else x.cumsum(dim) % 7)
    return [*results, *(x.clone() for x in arrays[2:])]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_has_the_results_and_the_effects_of_eager_torch(seed, monkeypatch):
    monkeypatch.setattr(program, "_GRAPH_CYCLES_FOR_THREADS", 0)
    monkeypatch.setattr(program, "_CYCLES_OF_A_HANDOVER", 1e-3)
    torch.manual_seed(seed)
    shape, dtype = (
        [(2, 3, 5), (4, 1, 19), (9, 33, 17)][seed % 3],
        [torch.float, torch.long][seed % 2],
    )
    state, draws = [torch.randint(5, shape).to(dtype) for _ in range(2)], torch.randint(99, (999,))
    copies = [x.clone() for x in state]
    replay = compiled(lambda: random_program(seed, state, draws), 1 + seed % 4 // 2)
    for _ in range(3):
        draws.random_(99)
        assert_equal([*replay(), *state], [*random_program(seed, copies, draws), *copies])


WRITES = {
    "index_add": lambda x, i: x.view(-1).index_add_(0, i, torch.ones(3))[i],
    "rows": lambda x, i: x.index_put_((i,), x[i + 1] * 2)[0, 0],
    "in_a_view": lambda x, i: x[10:].t().index_fill_(1, i, 2)[0, 0],
    "slices": lambda x, i: x[3].copy_(x[4]) + x[:, 5].add_(1).sum(),
    "old_part": lambda x, i: [x[3].clone(), x[3].zero_()],
    "old_part_in_a_later_loop": lambda x, i: (x[3] + 1) * x[3].fill_(2),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_large_buffer_copies_none_of_the_rest(name):
    buffer, index = torch.arange(20_000.0).view(500, 40), torch.tensor([7, 300, 21])
    copy = buffer.clone()
    replay = compiled(lambda: WRITES[name](buffer, index))
    assert_equal([replay(), buffer], [WRITES[name](copy, index), copy])
    values = [value for step in replay.run.plans[0].steps for value in step.values]
    assert max(value.size for value in values if value.op != "Scatter") <= 500


def with_gradient(fn, x):
    x = x.detach().requires_grad_()
    y = fn(x)
    weights = torch.arange(y.numel()).view(y.shape) % 7.0
    return [y.detach(), torch.autograd.grad(y, x, weights + 1)[0]]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2, 4, 0.5])])
@pytest.mark.parametrize("target", [[2, -100, 0], [-100] * 3, 3])
def test_nll_loss_honours_weights_and_ignored_rows(reduction, weight, target):
    target = torch.tensor(target)
    x = torch.arange(12.0).view(3, 4) if target.ndim else torch.arange(4.0)

    def fn():
        return with_gradient(lambda x: F.nll_loss(x, target, weight, reduction=reduction), x)

    for found, expected in zip(compiled(fn)(), fn(), strict=True):
        np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_pooling_and_its_gradient_equal_torchs_among_ties_and_nans(seed):
    rng = np.random.default_rng(seed)
    size, stride = rng.integers(1, 4, (2, 2)).tolist()
    padding = [int(rng.integers(n // 2 + 1)) for n in size]
    shape = [2, int(rng.choice([1, 3, 20])), *rng.integers(3, 9, 2)]
    x = torch.from_numpy(rng.integers(-2, 3, shape).astype("f"))
    odd = torch.from_numpy(rng.choice([-np.inf, 0, np.nan], shape, p=[0.7, 0.25, 0.05]).astype("f"))
    x = x.contiguous(memory_format=torch.channels_last) if seed % 2 else x

    def fn():
        return [
            *with_gradient(lambda x: F.max_pool2d(x, size, stride, padding), x),
            *F.max_pool2d(odd, size, stride, padding, return_indices=True),
            *with_gradient(lambda x: F.avg_pool2d(x, size), x),
            F.avg_pool2d(x, size, stride, padding),
        ]

    assert_equal(compiled(fn)(), fn())


def test_the_arena_never_lends_a_byte_twice_and_joins_what_is_freed():
    rng, arena, lent = np.random.default_rng(0), Arena(), []
    for _ in range(500):
        if lent and rng.random() < 0.48:
            arena.give_back(lent.pop(rng.integers(len(lent))))
            continue
        size = int(rng.integers(1, 3000))
        new = arena.take(size)
        assert len(new) >= size and new.stop <= arena.size
        assert all(new.stop <= old.start or old.stop <= new.start for old in lent)
        lent.append(new)
    for old in lent:
        arena.give_back(old)
    assert arena.take(arena.size // 2).start == 0
