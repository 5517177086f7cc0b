"""Graphs in chunks of rows and in branches, against torch and against other numbers of threads."""

import numpy as np
import pytest
import torch
from torch import nn

import trainer
from trainer.accelerate.compiler import program, splitting
from trainer.accelerate.compiler.splitting import Rows
from trainer.accelerate.noise import Noise
from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import compiled_replay

ROWS = 12


def compiled(fn, batch, n_threads=1, stand_alone=False):
    recording = Recording(fn)
    recording.rewind()
    rows = Rows(len(batch[0]), [x.numpy() for x in batch], stand_alone)
    return compiled_replay(recording, n_threads, rows)


def random_program(seed, batch, weights):
    """Mixes rows and keeps them apart, and overwrites its inputs. It stays exact."""
    rng, results = np.random.default_rng(seed), []
    values = [batch[0] @ weights[0], batch[1]]
    for _ in range(14):
        x, y = (values[-1 - rng.integers(min(len(values), 4))] for _ in range(2))
        w, axis = weights[rng.integers(2)], int(rng.integers(2))
        match rng.integers(14):
            case 0 | 1:
                new = x @ w.T + y
            case 2:
                new = x - y.sum(axis, keepdim=True)
            case 3:
                new = x * y.amax(axis, keepdim=True)
            case 4:
                new = torch.cat([x[:, 2:], y[:, :2]], 1)
            case 5:
                new = torch.cat([x[5:], y[:5]])
            case 6:
                new = x @ y.T @ x
            case 7:
                new = (torch.stack([x, y]) @ torch.stack(weights)).amin(0)
            case 8:
                new = x.T.reshape(x.shape) + torch.arange(ROWS)[:, None]
            case 9:
                new = x.reshape(ROWS, 2, 3).transpose(1, 2).reshape(x.shape) + w[0]
            case 10:
                new = x @ w.sub_(x.T @ y).clamp_(-3, 3)
            case 11:
                new = x + batch[axis].copy_(y.clone())
            case 12:
                w.copy_(weights[1 - axis].T.clone())
                new = y @ w
            case 13:
                results += [x.sum(), x.argmax(1), y.T.contiguous()]
                new = x.flip(axis)
        values.append(new.clamp(-5, 5))
    return [*results, values[-1].clone(), values[-2].sum(0)]


@pytest.mark.parametrize("seed", range(36))
def test_a_random_program_in_chunks_has_the_results_and_effects_of_torch(seed, monkeypatch):
    settings = {"_WORTH_SPLITTING": 0, "_LEAST_SHARE_IN_CHUNKS": 0, "_MOST_STAGES": 99}
    settings |= {"_MOST_TERMS_A_CYCLE": 1e9, "_MOST_WAITING_A_CYCLE": 1e9}
    settings |= {"_chunks": lambda *_: (2, 3, 6, 12)[seed % 4]}
    for name, value in settings.items():
        monkeypatch.setattr(splitting, name, value)
    monkeypatch.setattr(program, "_SPLIT_CYCLES_FOR_THREADS", 0)
    monkeypatch.setattr(program, "_CYCLES_OF_A_HANDOVER", 1e-3)
    rng, shapes = np.random.default_rng(seed), [(ROWS, 6), (ROWS, 6), (6, 6), (6, 6)]
    ours = [torch.from_numpy(rng.integers(-3, 4, shape).astype("f")) for shape in shapes]
    torchs = [x.clone() for x in ours]
    replay = compiled(lambda: random_program(seed, ours[:2], ours[2:]), ours[:2], 1 + seed % 3)
    assert "stage 0" in replay.run.listing()
    for _ in range(2):
        expected = random_program(seed, torchs[:2], torchs[2:])
        for found, right in zip([*replay(), *ours], [*expected, *torchs], strict=True):
            np.testing.assert_array_equal(found, right)


def perceptron():
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())


def convolutions():
    layers = nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 5, padding=2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 144, 20))


@pytest.mark.parametrize(
    ("makers", "shape", "how"),
    [
        ([perceptron], (100, 8), "each of 2 chunks"),
        ([perceptron, perceptron], (64, 8), "as a branch"),
        ([perceptron, perceptron], (2000, 8), "each of 8 chunks"),
        ([convolutions], (64, 3, 25, 25), "each of 8 chunks"),
    ],
)
def test_an_update_is_split_and_threads_change_no_bit(makers, shape, how):
    def trained(n_threads):
        torch.manual_seed(0)
        networks, x = nn.ModuleList(make() for make in makers), torch.randn(shape)
        optimizer = trainer.Optimizer(networks.parameters(), 1e-3, max_grad_norm=0.5, eps=1e-3)

        def update():
            optimizer.step(sum((net(x - x.mean()) - 1).square().mean() for net in networks))

        if n_threads:
            update = compiled(update, [x], n_threads)
            assert how in update.run.listing()
        for _ in range(3):
            update()
        return torch.cat([p.detach().flatten() for p in networks.parameters()])

    alone = trained(1)
    torch.testing.assert_close(alone, trained(0), rtol=1e-4, atol=1e-5)
    assert torch.equal(alone, trained(3))


@pytest.mark.parametrize(
    ("mix", "stands_alone"),
    [
        (lambda y: y.softmax(1) + torch.randn_like(y), True),
        (lambda y: y - y.mean(0), False),
        (lambda y: y.flip(0), False),
        (lambda y: y - y.reshape(4, 2, 5).amax(1).repeat_interleave(2, 0), False),
        (lambda y: y + torch.arange(8)[:, None], False),
        (lambda y: y + torch.randn(5), False),
        (lambda y: y.sort(1).values, False),
    ],
)
def test_rows_stand_alone_only_if_none_depends_on_another(mix, stands_alone):
    x, w, out = torch.randn(8, 3), torch.randn(5, 3), torch.zeros(8, 5)
    torch.manual_seed(1)
    expected = mix(x @ w.T)
    replay = compiled(lambda: out.copy_(mix(x @ w.T)) is None, [x, out], stand_alone=True)
    assert (replay.run.row_routine is not None) == stands_alone
    torch.manual_seed(1)
    replay()
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (4, 4), (7, 3), (64, 2)])
@pytest.mark.parametrize("kinds", [[torch.randn], [torch.rand], [torch.rand, torch.randn]])
def test_noise_drawn_ahead_is_what_the_calls_would_draw(kinds, shape):
    x = torch.zeros(shape)
    noise = Noise(compiled(lambda: [x + kind(shape) for kind in kinds], [x]).draws)
    torch.manual_seed(2)
    expected = [[kind(shape) for kind in kinds] for _ in range(41)]
    torch.manual_seed(2)
    drawn = noise.draw(41)
    np.testing.assert_array_equal(np.stack(drawn, 1), expected)
    noise.take_back(5)
    np.testing.assert_array_equal([kind(shape) for kind in kinds], expected[5])
