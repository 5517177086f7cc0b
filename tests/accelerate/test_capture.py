"""The guards: a replay equals eager torch, or is not used."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import trainer
from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.rules import RULES

X = np.arange(1.0, 5.0, dtype="f")


def capture(fn):
    return Captured(fn, "f", Accelerator())


def test_calls_between_checks_are_replayed():
    fn = capture(lambda x: x * 2)
    for _ in range(100):
        fn(X)
    assert fn.replays == 96  # all but calls 1, 4, 16 and 64


def test_floats_are_inputs_and_bools_and_shapes_select_graphs():
    fn = capture(lambda x, scale, negate: (-x if negate else x) * scale)
    for call in range(12):
        x, negate = X[: 2 + call % 3], call % 2 == 0
        np.testing.assert_allclose(fn(x, call / 2, negate), (-x if negate else x) * call / 2)
    assert fn.fallback is None


def test_recording_and_checks_leave_no_trace():
    def run(accelerator):
        torch.manual_seed(1)
        state = torch.zeros(3)
        fn = Captured(lambda: state.add_(torch.rand(3)).sum(), "f", accelerator)
        return [fn() for _ in range(20)], state, torch.rand(1)

    replayed, eager = run(Accelerator()), run(Accelerator(enabled=False))
    np.testing.assert_allclose(replayed[0], eager[0], rtol=1e-6)
    assert torch.equal(replayed[1], eager[1]) and torch.equal(replayed[2], eager[2])


def test_state_is_read_whole_before_it_is_overwritten():
    state = torch.randn(64, 64) / 8
    expected = state.clone()
    fn = capture(lambda: state.copy_((state @ state.t()).tanh()).sum())
    for _ in range(3):
        fn()
        expected = (expected @ expected.t()).tanh()
    torch.testing.assert_close(state, expected)
    assert fn.fallback is None


def test_results_belong_to_the_caller():
    fn = capture(lambda x: x + 1)
    first = fn(X)
    fn(X * 0)
    np.testing.assert_array_equal(first, X + 1)


@pytest.mark.parametrize(
    ("read", "named"),
    [
        (lambda x: x.sum().item(), ".item()"),
        (lambda x: sum(x.tolist()), ".tolist()"),
        (lambda x: float(x.numpy().sum()), ".numpy()"),
        (lambda x: float(np.asarray(x).sum()), "in Python"),
        (lambda x: torch.tensor([x[0], x[3]]).sum() * 2, ".tensor()"),
        (lambda x: 10.0 if x.sum() > 0 else 0.0, "`if`"),
    ],
)
def test_reading_values_falls_back_and_has_its_effect_once(read, named, caplog):
    total = torch.zeros(())
    fn = capture(lambda x: total.add_(read(x)))
    assert [fn(X), fn(X * 0), fn(X)] == [10, 10, 20]
    assert named in fn.fallback
    assert caplog.text.count("runs in eager torch") == 1


@pytest.mark.parametrize(
    ("case", "named"),
    [
        (lambda x: x[x > 2].sum(), "aten.index"),
        (lambda x: x.nonzero().sum(), "aten.nonzero"),
        (lambda x: torch.linalg.cholesky(x.diag()), "aten._linalg_check_errors"),
        (lambda x: x.tensor_split(x[:1].long())[1], "tensor_split"),
    ],
)
def test_an_operator_that_cannot_be_replayed_falls_back_by_name(case, named):
    fn = capture(case)
    torch.manual_seed(0)
    found = fn(X)
    torch.manual_seed(0)
    np.testing.assert_array_equal(found, case(torch.from_numpy(X)))
    assert named in fn.fallback and "test_capture.py:" in fn.fallback


def test_what_cannot_be_watched_is_caught_at_the_next_check(monkeypatch):
    monkeypatch.setattr(torch, "pi", 1.0)  # a library's constant
    fn = capture(lambda x: x * torch.pi)
    fn(X)
    monkeypatch.setattr(torch, "pi", 1.000001)
    for _ in range(3):
        fn(X)
    assert "at call 4" in fn.fallback and "cannot be watched" in fn.fallback


def test_numpy_randomness_is_not_frozen():
    rng = np.random.default_rng(0)
    fn = capture(lambda x: x + torch.from_numpy(rng.random(4, "f")))
    assert len({fn(X)[0] for _ in range(6)}) == 6


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.unread = 1.0, 0
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.factor * self.weight


def test_a_changed_module_attribute_takes_effect_at_once():
    module = Scale()
    fn = capture(module)
    for call in range(100):
        module.factor, module.unread = float(call // 37), call
        np.testing.assert_array_equal(fn(X), X * module.factor)
    assert fn.fallback is None


def test_a_parameter_that_moves_is_followed():
    module = Scale()
    fn = capture(module)
    fn(X), fn(X)
    module.weight.data = torch.tensor(3.0)
    np.testing.assert_array_equal(fn(X), X * 3)


def test_a_wrong_gradient_is_never_applied(monkeypatch):
    monkeypatch.setitem(RULES, "tanh_backward", lambda s, g, y: g * (1 - y * y) * 1.01)
    weight, moment = torch.full((4,), 0.1, requires_grad=True), torch.zeros(4)
    fn = capture(
        lambda x: moment.copy_(torch.autograd.grad((x * weight).tanh().sum(), weight)[0])[0]
    )
    fn(X)
    np.testing.assert_allclose(moment, X * (1 - np.tanh(X / 10) ** 2), rtol=1e-5)
    assert "differs from eager torch in its result 0, by a norm of 0.0099 " in fn.fallback


def test_a_mismatch_in_state_names_the_tensor(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda s, x: x.apply("Tanh") + 0.5)
    state = {"total": torch.zeros(4)}
    fn = capture(lambda x: state["total"].add_(x.tanh()).numel())
    fn(X)
    np.testing.assert_allclose(state["total"], np.tanh(X), rtol=1e-6)
    assert "in `state['total']`, by a norm of 1 where its own is 1.87" in fn.fallback


@pytest.mark.parametrize("seed", range(3))
def test_rounding_on_a_gradient_that_is_truly_zero_is_no_mismatch(seed):
    """Batch norm cancels the bias before it, and Adam makes full steps of that bias's noise."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = trainer.Optimizer(network.parameters(), 1e-2)
    fn = capture(lambda x: optimizer.step((network(x) - 30 * x[:, :1]).square().mean()))
    for _ in range(16):
        fn(torch.randn(32, 4))
    assert fn.fallback is None and fn.replays == 13


def test_rounding_across_a_kink_is_no_false_alarm(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda s, x: x.apply("Tanh") + 1e-9)  # "rounds" 0 upwards
    fn = capture(lambda x: ((x - 1).tanh() > 0).float())
    assert fn(X)[0] == 1
    assert fn.fallback is None


def test_a_compiler_that_fails_falls_back(monkeypatch):
    monkeypatch.setattr("trainer.accelerate.compiler.jit.addresses", lambda kernels: 1 / 0)
    fn = capture(lambda x: x + 0.3719)
    np.testing.assert_array_equal(fn(X), X + np.float32(0.3719))
    assert "ZeroDivisionError" in fn.fallback


def test_neither_dynamo_nor_onnx_runtime_is_loaded():
    script = """
import sys, torch
import trainer
from trainer.accelerate.capture import Accelerator, Captured
Captured(lambda x: x + 1, "f", Accelerator())(torch.ones(2))
print({"torch._dynamo", "onnxruntime"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("what", ["layer", "parameter", "numpy number"])
def test_whatever_is_replaced_in_a_module_takes_effect_at_once(what):
    module = nn.Sequential(Scale())
    module[0].factor = np.float32(1)
    fn = capture(module)
    fn(X), fn(X)
    if what == "layer":
        module[0] = Scale()
    if what == "parameter":
        module[0].weight = nn.Parameter(torch.tensor(3.0))
    else:
        module[0].factor = np.float32(3)
    np.testing.assert_array_equal(fn(X), X * 3)


def test_a_storage_that_moves_is_followed():
    state = torch.zeros(100_000)
    fn = capture(lambda: state.add_(1)[0])
    fn(), fn()
    state.share_memory_()
    assert fn() == 3 and state[-1] == 3


NETWORKS = {
    "lstm": lambda: nn.LSTM(8, 5, batch_first=True),
    "gru": lambda: nn.GRU(8, 5),
    "conv1d": lambda: nn.Conv1d(4, 3, 2),
    "group_norm": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 4)), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_torchs_own_layers_are_replayed(name):
    network = NETWORKS[name]()

    def gradients(x):
        y = network(x)
        y = y[0] if isinstance(y, tuple) else y
        return torch.autograd.grad((y * y.detach().roll(1)).sum(), list(network.parameters()))

    fn = capture(gradients)
    for _ in range(3):
        x = torch.randn(3, 4, 8)
        for found, expected in zip(fn(x), gradients(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    assert fn.fallback is None
