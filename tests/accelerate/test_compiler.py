"""The compiler alone, with no guard to fall back on: seeded random programs against torch."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from trainer.accelerate.compiler import jit, loops, matrices, program, threads
from trainer.accelerate.compiler.jit import Processor
from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import compiled_replay
from trainer.accelerate.strides import reshaped_strides


def compiled(fn, n_threads=1):
    recording = Recording(fn)
    recording.rewind()
    return compiled_replay(recording, n_threads)


@pytest.fixture(params=[(16, 32), (8, 16), (4, 32)], ids=["avx512", "avx2", "neon"])
def _each_vector_width(request, monkeypatch):
    for module in (loops, matrices):
        monkeypatch.setattr(module, "processor", lambda: Processor(*request.param))


@pytest.fixture
def _eager_to_share(monkeypatch):
    monkeypatch.setattr(program, "_GRAPH_CYCLES_FOR_THREADS", 0)
    monkeypatch.setattr(program, "_CYCLES_OF_A_HANDOVER", 1e-3)


@pytest.mark.parametrize(
    "fn", [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, F.softplus]
)
def test_a_function_is_right_to_a_few_bits_over_all_floats(fn):
    rng = np.random.default_rng(0)
    anything = rng.integers(2**32, size=200_000, dtype=np.uint32).view("f")
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -87.3, -104, 3.4e38]
    x = np.concatenate(
        [anything[~(abs(anything) < 2e-38)], rng.uniform(-25, 25, 200_000), edges], dtype="f"
    )
    x = torch.from_numpy(x)
    np.testing.assert_allclose(compiled(lambda: fn(x))(), fn(x.double()).float(), 5e-7, 1e-37)


def test_tanh_never_passes_one():
    x = torch.linspace(-30, 30, 100_000)
    assert abs(compiled(x.tanh)()).max() == 1


def laid_out(rng, *shape):
    """Small whole numbers, whose products are exact, in one of several layouts."""
    x = torch.from_numpy(rng.integers(-4, 5, (*shape[:-1], 2 * shape[-1])).astype("f"))
    dense = x[..., : shape[-1]].contiguous()
    options = [dense, dense.mT.contiguous().mT, x[..., : shape[-1]], x[..., ::2]]
    return [*options, dense[:1].expand(shape), dense[..., :1].expand(shape)][rng.integers(6)]


@pytest.mark.usefixtures("_each_vector_width", "_eager_to_share")
@pytest.mark.parametrize("seed", range(10))
def test_products_and_transposes_of_any_shape_and_layout_are_exact(seed):
    rng, pairs = np.random.default_rng(seed), []
    for _ in range(4):
        m, k, n = rng.choice([1, 2, 3, 7, 16, 37, 64, 83, 300], 3).tolist()
        stack = [int(rng.integers(1, 4))] * int(rng.integers(2))
        pairs.append((laid_out(rng, *stack, m, k), laid_out(rng, *stack, k, n)))

    def fn():
        return [x for a, b in pairs for x in (a @ b, a.mT.contiguous())]

    for found, expected in zip(compiled(fn, 1 + seed % 3)(), fn(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.usefixtures("_each_vector_width")
def test_a_product_of_any_width_writes_only_its_own_columns():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype("f") for shape in ((7, 260), (260, 66)))
    for width in [*range(1, 18), 27, 33, 44, 63]:
        out = np.full((7, 66), np.nan, "f")
        [job] = matrices.product_jobs(a, b[:, :width], out[:, :width], [matrices.Scratch()])
        for kernel, arguments in job:
            words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
            task = np.array([jit.addresses([kernel])[kernel], len(words), *words, 0])
            threads.runner()(task.ctypes.data)
        np.testing.assert_array_equal(out[:, :width], a @ b[:, :width])
        assert np.isnan(out[:, width:]).all()


def random_program(seed, state):
    """Reads, reduces, joins and overwrites its state in a random order. It stays exact, too."""
    rng, values, results = np.random.default_rng(seed), list(state), []

    def pick():
        return values[rng.integers(len(values))]

    for _ in range(25):
        x, y, axis = pick(), pick(), int(rng.integers(3))
        size, target = x.shape[axis], state[rng.integers(len(state))]
        match rng.integers(12):
            case 0 | 1:
                values.append((x + y).clamp(-9, 9))
            case 2:
                values.append(torch.where(x > y, x - 1, -y))
            case 3:
                values.append((y - x.sum(axis, keepdim=True)).clamp(-9, 9))
            case 4:
                values.append(x.amax((axis, (axis + 1) % 3), keepdim=True) - y)
            case 5:
                cut = int(rng.integers(size + 1))
                values.append(
                    torch.cat([x.narrow(axis, cut, size - cut), y.narrow(axis, 0, cut)], axis)
                )
            case 6:
                values.append(x.transpose(axis, axis - 1).reshape(x.shape) + 1)
            case 7:
                target.copy_(x.clone())
            case 8:
                target.sub_(x.clone()).clamp_(-9, 9)
            case 9:
                target.narrow(axis, 0, 1).copy_(y.amin(axis, keepdim=True))
            case 10:
                values.append((x @ y.mT @ x).clamp(-5, 5))
            case 11:
                results += [x.sum(), y.argmax(axis), x.clone()]
    return [*results, values[-1].clone()]


@pytest.mark.usefixtures("_eager_to_share")
@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_has_the_results_and_the_effects_of_eager_torch(seed):
    shape = [(2, 3, 5), (1, 19, 1), (3, 17, 17), (2, 70, 67)][seed % 4]
    state = [torch.randint(-3, 4, shape).float() for _ in range(3)]
    copies = [x.clone() for x in state]
    replay = compiled(lambda: random_program(seed, state), 1 + seed % 3)
    for _ in range(3):
        found, expected = [*replay(), *state], [*random_program(seed, copies), *copies]
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_array_equal(a, b)


@pytest.mark.usefixtures("_eager_to_share")
def test_the_number_of_threads_changes_no_bit():
    x, weights = torch.randn(301, 70), torch.randn(3, 70, 70, requires_grad=True)

    def fn():
        hidden = (x @ weights).tanh()
        loss = (hidden @ weights).log_softmax(-1).mean() + hidden.sum(1).square().mean()
        return [loss, torch.autograd.grad(loss, weights)[0]]

    alone = compiled(fn)()
    for n_threads in (2, 5):
        shared = compiled(fn, n_threads)
        for _ in range(20):
            assert all(map(np.array_equal, shared(), alone))


def test_a_reshape_is_a_view_exactly_where_torch_makes_one():
    rng = np.random.default_rng(0)
    for _ in range(500):
        x = torch.zeros(rng.choice([1, 2, 3, 4], 4).tolist())
        x = x.permute(rng.permutation(4).tolist())[..., :: rng.integers(1, 3)]
        x = x.expand([3 if n == 1 and rng.random() < 0.3 else n for n in x.shape])
        sizes = rng.permutation(x.shape).tolist()
        shape = (sizes[0] * sizes[1], 1, *sizes[2:])
        found = reshaped_strides(tuple(x.shape), x.stride(), shape)
        if x.reshape(shape).untyped_storage() is not x.untyped_storage():
            assert found is None
        else:
            strides = zip(x.view(shape).stride(), shape, strict=True)
            assert found == tuple(stride * (size > 1) for stride, size in strides)


@pytest.mark.usefixtures("_eager_to_share")
@pytest.mark.parametrize("seed", range(20))
def test_a_convolution_and_its_gradients_are_exact(seed):
    rng = np.random.default_rng(seed)
    kernel, stride, padding = (rng.integers(low, 4, 2).tolist() for low in (1, 1, 0))
    batch, inputs, outputs = rng.choice([1, 2, 5, 19], 3).tolist()
    x = laid_out(rng, batch, inputs, *(kernel + rng.integers(9, size=2)).tolist())
    x = x.contiguous(memory_format=torch.channels_last) if seed % 2 else x
    leaves = [x, laid_out(rng, outputs, inputs, *kernel), torch.arange(float(outputs))]
    g = laid_out(rng, *F.conv2d(*leaves, stride, padding).shape)

    def fn():
        given = [leaf.detach().requires_grad_() for leaf in leaves]
        y = F.conv2d(*given, stride, padding).relu()
        return [y.detach(), *torch.autograd.grad(y, given, g)]

    replay, expected = compiled(fn, 1 + seed % 3), fn()
    assert replay.run.torch_calls == []
    for a, b in zip(replay(), expected, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("seed", range(24))
def test_transposed_dilated_and_one_dimensional_convolutions_are_exact(seed):
    rng, rank, is_transposed = np.random.default_rng(seed), 1 + seed % 2, seed % 4 > 1
    kernel, gaps, padding = (rng.integers(low, 4, rank).tolist() for low in (1, 1, 0))
    options = {"padding": padding, "dilation" if seed % 3 == 0 else "stride": gaps}
    if is_transposed:
        options["output_padding"] = [int(rng.integers(gap)) for gap in gaps]
    convolve = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    batch, inputs, outputs = rng.choice([1, 2, 5, 19], 3).tolist()
    channels = (inputs, outputs) if is_transposed else (outputs, inputs)
    x = laid_out(rng, batch, inputs, *rng.integers(7, 11, rank).tolist())
    leaves = [x, laid_out(rng, *channels, *kernel), torch.arange(float(outputs))]
    g = laid_out(rng, *convolve(*leaves, **options).shape)

    def fn():
        given = [leaf.detach().requires_grad_() for leaf in leaves]
        y = convolve(*given, **options)
        return [y.detach(), *torch.autograd.grad(y, given, g)]

    replay = compiled(fn)
    assert replay.run.torch_calls == []
    for a, b in zip(replay(), fn(), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.usefixtures("_each_vector_width", "_eager_to_share")
@pytest.mark.parametrize(("n_threads", "rows", "columns"), [(1, 2111, 421), (3, 1177, 150)])
def test_a_product_of_several_packed_blocks_is_exact(n_threads, rows, columns):
    rng = np.random.default_rng(0)
    a, b = (torch.from_numpy(rng.integers(-4, 5, (270, n)).astype("f")) for n in (rows, columns))
    np.testing.assert_array_equal(compiled(lambda: a.t() @ b, n_threads)(), a.t() @ b)


@pytest.mark.usefixtures("_each_vector_width", "_eager_to_share")
def test_sums_of_long_columns_are_right_and_alike_on_any_number_of_threads():
    torch.manual_seed(0)
    x, y = torch.randn(603, 150), torch.randn(150, 603)

    def fn():
        return [x.sum(0), (x * y.t()).amax(0), (x * x).sum(0)]

    alone = compiled(fn)()
    for found, expected in zip(alone, fn(), strict=True):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-4)
    assert all(map(np.array_equal, compiled(fn, 3)(), alone))


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}],
    ids=str,
)
@pytest.mark.parametrize("used", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_an_lstm_and_its_gradients_equal_torchs(options, used):
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(5, 7, **options), torch.randn(3, 3, 5, requires_grad=True)
    state = torch.randn(2, 4 if lstm.bidirectional else 1, 3, 7, requires_grad=True)

    def fn():
        output, last = lstm(x, tuple(state))
        results = [output, *last]
        loss = sum(results[number].sin().sum() for number in used)
        gradients = torch.autograd.grad(loss, [x, state, *lstm.parameters()])
        return [*(result.detach() for result in results), *gradients]

    replay = compiled(fn)
    assert replay.run.torch_calls == []
    for found, expected in zip(replay(), fn(), strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the system may keep the pages")
def test_released_memory_is_freed_and_comes_back_at_the_next_call():
    x = torch.randn(300, 300)
    replay = compiled(lambda: (x @ x @ x).sum())
    before, temporaries = replay(), replay.run.plans[0].temporaries.bytes
    assert temporaries.any()
    replay.run.release_memory()
    assert not temporaries.any()
    assert replay() == before
