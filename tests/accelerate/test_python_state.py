"""What a replay does about the Python that it leaves out. The generated algorithms have more."""

import argparse
import builtins
import copy
import enum
import functools
import gc
import inspect
import threading
import weakref

import gin
import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.interpreter import Interpreter
from trainer.accelerate.python_state import state
from trainer.accelerate.recording import Recording

X = np.arange(1.0, 5.0, dtype="f")


def capture(fn):
    return Captured(fn, "f", Accelerator())


def variants(fn):
    return fn.listing().count("f, variant")


class Every:
    def __init__(self, period):
        self.period, self.count = period, 0

    def __call__(self):
        self.count += 1
        return self.count % self.period == 0


def test_a_number_that_changes_before_every_call_is_compiled_twice_in_all():
    weights = {"loss": 0.0}
    fn = capture(lambda x: x * (1 - weights["loss"]))
    for call in range(200):
        weights["loss"] = call / 200
        np.testing.assert_allclose(fn(X), X * (1 - call / 200), rtol=1e-6)
    assert fn.fallback is None and variants(fn) == 2 and fn.replays > 190


def test_a_counter_counts_and_its_rare_branch_is_compiled_too():
    is_due, total = Every(10), torch.zeros(())
    fn = capture(lambda x: total.add_(x.sum() if is_due() else 0.5))
    for _ in range(200):
        fn(X)
    assert (is_due.count, type(is_due.count), total.item()) == (200, int, 20 * 10 + 180 * 0.5)
    assert fn.fallback is None and variants(fn) == 2 and fn.replays > 190


def test_a_number_rounds_alike_before_and_after_it_is_seen_to_change():
    """Or a resumed run, which has not yet seen it change, would go another way."""
    x, weights = torch.randn(300, 70), {"w": 1.0}

    def loss():
        return ((x * weights["w"]).tanh().mean(0) * weights["w"] * 3).sum()

    seasoned = capture(loss)
    for value in (0.5, 0.7, 1.0, 0.3, 0.0):
        weights["w"] = value
        assert seasoned() == capture(loss)()


def test_a_number_whose_exact_value_is_needed_is_named_with_its_line(caplog):
    settings = {"width": 1}
    fn = capture(lambda x: x.sum() + len("-" * settings["width"]))
    for call in range(40):
        settings["width"] = call
        assert fn(X) == 10 + call
    assert "`settings['width']`, whose exact value" in fn.fallback
    assert "test_python_state.py:" in fn.fallback and caplog.text.count("eager torch") == 1


def test_what_no_replay_can_do_costs_only_the_calls_that_do_it(capsys, caplog):
    is_due = Every(50)

    def update(x):
        if is_due():
            print(is_due.count)
        return x * 2

    fn = capture(update)
    for _ in range(500):
        fn(X)
    assert capsys.readouterr().out.split() == [str(50 * n) for n in range(1, 11)]
    assert fn.replays > 480
    line = update.__code__.co_firstlineno + 2
    assert f"test_python_state.py:{line}, it calls `print`" in fn.fallback
    assert caplog.text.count("eager torch on some calls") == 1


class Labelled(np.ndarray):
    pass


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (argparse.Namespace, lambda holder: copy.copy(holder).w),
        (nn.Identity, lambda holder: copy.deepcopy(holder).w),
        (lambda: enum.Enum("Mode", "A").A, lambda holder: holder.w),
        (lambda: functools.partial(max, 1), lambda holder: holder.w),
        (lambda: np.zeros(1).view(Labelled), lambda holder: holder.w),
        (lambda: type("Box", (), {}), lambda holder: dict(inspect.getmembers(holder))["w"]),
        (lambda: builtins, lambda holder: w),  # noqa: F821
    ],
    ids=["copy", "deepcopy", "enum", "partial", "array", "getmembers", "builtins"],
)
def test_an_attribute_is_seen_in_a_copy_and_on_any_holder(make, read, monkeypatch):
    holder = make()
    fn = capture(lambda x: x.sum() * read(holder))
    for weight in [1.0] * 6 + [2.0]:
        monkeypatch.setattr(holder, "w", weight, raising=False)
        assert fn(X) == 10 * weight
    assert fn.replays


def test_a_value_that_torch_reads_is_not_blamed_on_the_user():
    fn = capture(nn.BatchNorm1d(1, momentum=None))
    fn(X[:, None])
    assert "torch's _BatchNorm.forward reads a tensor's value" in fn.fallback


def test_what_it_does_not_read_may_change_freely():
    module = nn.Linear(4, 1)
    module.history = []
    fn = capture(module)
    for call in range(20):
        module.history.append(np.zeros(call))
        module.latest = object()
        fn(X)
    assert variants(fn) == 1 and fn.replays == 17


def test_an_error_leaves_the_effects_of_eager_python_and_no_spy():
    is_due = Every(3)
    fn = capture(lambda x: x[9] if is_due() else x[0])
    fn(X), fn(X)
    with pytest.raises(IndexError):
        fn(X)
    assert (is_due.count, type(is_due.count)) == (3, int) and fn(X) == 1
    assert "__getattribute__" not in vars(Every) and type(np) is type(gc)


def test_a_replaced_network_is_let_go_and_two_that_take_turns_both_stay_compiled():
    holder = {"network": nn.Linear(4, 1)}
    fn = capture(lambda x: holder["network"](x))
    fn(X)
    first, pair = weakref.ref(holder["network"]), [nn.Linear(4, 1), nn.Linear(4, 1)]
    for call in range(60):
        holder["network"] = network = pair[call % 2]
        np.testing.assert_allclose(fn(X), network(torch.from_numpy(X)).detach(), rtol=1e-5)
    gc.collect()
    assert first() is None and fn.fallback is None and fn.replays > 50


def test_a_gin_binding_that_changes_takes_effect_at_once():
    scale = gin.configurable("scale_in_a_captured_function")(lambda factor=1.0: factor)
    fn = capture(lambda x: x.sum() * scale())
    assert [fn(X), fn(X)] == [10, 10]
    gin.bind_parameter("scale_in_a_captured_function.factor", 2.0)
    assert fn(X) == 20


def test_a_hook_on_every_module_takes_effect_at_once():
    fn = capture(nn.Identity())
    fn(X), fn(X)
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 2):
        np.testing.assert_array_equal(fn(X), 2 * X)


def test_torchs_modes_are_watched():
    fn = capture(lambda x: x * torch.is_grad_enabled())
    fn(X), fn(X)
    with torch.no_grad():
        assert not fn(X).any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_falls_back_by_name():
    module = nn.Sequential(torch.jit.script(nn.Linear(4, 2)))
    fn = capture(module)
    np.testing.assert_array_equal(fn(X), module(torch.from_numpy(X)).detach())
    assert "TorchScript in `self.0.forward`" in fn.fallback


@pytest.mark.parametrize(
    ("table", "named"),
    [
        (list(range(state.MAX_ITEMS + 1)), "over 5,000 items"),
        (np.zeros(state.MAX_ARRAY_BYTES + 1, np.uint8), "the array `table`"),
    ],
)
def test_state_too_large_to_compare_falls_back(table, named):
    fn = capture(lambda x: x * len(table))
    fn(X)
    assert named in fn.fallback


def test_a_result_that_a_replay_cannot_make_falls_back():
    fn = capture(lambda x: Every(x.sum()))
    assert [fn(X * call).period for call in range(3)] == [0, 10, 20]
    assert "it returns a Every" in fn.fallback


def test_another_thread_meets_no_symbol_that_misbehaves():
    counter, seen = Every(2), []

    def look():
        seen.append(counter.count + 0.5)

    fn = capture(lambda x: x * counter())
    stop = threading.Event()
    thread = threading.Thread(target=lambda: [look() for _ in iter(lambda: stop.wait(1e-4), True)])
    thread.start()
    results = [fn(X)[0] for _ in range(20)]
    stop.set()
    thread.join()
    assert results == [0, 1] * 10 and {type(x) for x in seen} == {float} and fn.fallback is None


def test_a_recording_keeps_no_temporary_tensor_and_copies_only_what_is_written():
    frozen, written, temporaries = torch.ones(50_000), torch.zeros(50_000), []

    def fn():
        x = frozen * 2
        with torch._C.DisableTorchFunction():
            temporaries.append(weakref.ref(x.untyped_storage()))
        written.add_(x)

    recording = Recording(fn)
    assert temporaries[0]() is None
    assert list(recording.saved) == [recording.number_of(written)]


def test_recording_a_long_loop_does_not_grow_the_process_by_its_temporaries():
    model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 8))

    @torch.no_grad()
    def rollout():
        state = torch.ones(2048, 8)
        for _ in range(150):  # 600 MB of temporaries in all
            state = model(state)

    before = psutil.Process().memory_info().rss
    Recording(rollout)
    assert psutil.Process().memory_info().rss - before < 100e6


def test_the_interpreter_does_what_was_recorded():
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    x = torch.randn(5, 4)
    recording = Recording(
        lambda: torch.autograd.grad((network(x) * torch.tensor([2.0])).sum(), network[0].weight)
    )
    mean = network[1].running_mean.clone()
    recording.rewind()
    assert torch.equal(Interpreter(recording)()[0], recording.returned[0])
    assert torch.equal(network[1].running_mean, mean)


def test_the_listing_says_what_is_watched_and_what_runs():
    weights = {"loss": 2.0}
    fn = capture(lambda x: (x * weights["loss"]).tanh().sort().values)
    assert fn.summary() == "f: not called"
    fn(X)
    assert fn.summary().startswith("f: compiled, calling torch for") and "sort" in fn.summary()
    assert "`weights['loss']`" in fn.listing() and "Tanh" in fn.listing()


def _hard_update():
    source, target = nn.Linear(4, 2), nn.Linear(4, 2)

    def update(x):
        source.weight.data.add_(0.1)
        target.load_state_dict(source.state_dict())
        return target(x)

    return update


def _with_a_prior():
    prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
    return lambda x: prior.log_prob(x) + torch.distributions.Normal(x, 2.0).entropy()


def _checkpointed():
    layer = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
    return lambda x: torch.autograd.grad(
        checkpoint(layer, x, use_reentrant=False).sum(), layer[0].weight
    )[0]


def _numbers_of_every_type(x):
    whole = x.long()
    return torch.stack(
        [
            *(torch.where(x > 2, 1, 0), whole * 2.5, (x > 2) * 3, 2 / x, 2**x, whole**2),
            *(torch.add(x, 1, alpha=2), whole.sub(whole * 2, alpha=2), whole.clamp(2, 3)),
            *(x.div(2, rounding_mode="floor"), x.masked_fill(x > 2, -np.inf).exp()),
        ]
    )


IDIOMS = {
    "load_state_dict": _hard_update,
    "prior": _with_a_prior,
    "checkpoint": _checkpointed,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "lazy layer": lambda: nn.LazyLinear(3),
    "torch.func": lambda: torch.func.grad(lambda x: (x.tanh() * 2.0).sum()),
    "inference mode": lambda: torch.inference_mode()(lambda x: x.tanh() * 2),
    "torch.compile": lambda: torch.compile(nn.Linear(4, 3), backend="eager"),
    "numbers": lambda: _numbers_of_every_type,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_of_torch_is_replayed(name):
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        fn = Captured(IDIOMS[name](), "f", Accelerator(enabled))
        results.append([fn(X * call / 3) for call in range(1, 7)])
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-5)
    assert fn.replays >= 3


def test_an_algorithm_that_a_user_puts_among_ours_is_watched():
    names = {"__name__": "trainer.algorithms.mine", "WEIGHTS": {"loss": 1.0}}
    fn = capture(eval("lambda x: x.sum() * WEIGHTS['loss']", names))
    fn(X)
    names["WEIGHTS"]["loss"] = 2.0
    assert fn(X) == 20
