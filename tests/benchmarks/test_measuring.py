"""The clocks, the limit's arithmetic, the contenders' processes and our side of each component."""

import contextlib
import sys
import types

import numpy as np
import pytest
import torch

from benchmarks import contenders, limits
from benchmarks.components import cases, serving, side_ours
from benchmarks.processes import Child, Failed, Unavailable
from benchmarks.workloads import NATIVE, WORKLOADS, ppo


def test_the_stopwatch_times_neither_the_warm_up_nor_the_wait_for_a_turn(monkeypatch):
    now, readings = [0.0], []
    clock = types.SimpleNamespace(perf_counter=lambda: now[0], time=lambda: now[0])
    monkeypatch.setattr(contenders, "time", clock)

    def turns():
        for _ in range(2):
            now[0] += 100
            yield 2.0

    watch = contenders.Stopwatch(turns(), readings.append, idle_steps=15)
    with pytest.raises(contenders.Finished):
        for chunk, seconds in enumerate([9, 9, 5, 1, 1, 0.5, 0.5, 0.5, 0.5], 1):
            now[0] += seconds
            watch.read(10 * chunk)
    assert [reading["rate"] for reading in readings] == [2, 10, 20]
    assert (readings[0]["first_time"], readings[0]["first_steps"]) == (18, 5)


def test_calls_are_counted_against_the_clock():
    calls = []
    assert serving.calls_per_second(lambda: calls.append(1), 10, lambda: len(calls) / 64) == 64
    assert 640 <= len(calls) < 800


def test_the_limit_adds_steps_over_usable_cores_to_the_multiplies():
    vector = limits.limit(WORKLOADS["ppo_acrobot"], 4e-5, 64e6, 1e11, cores=4)
    assert vector["rates"] == pytest.approx([1 / (1e-5 + 1e-5)])  # an update for 64 steps
    single = limits.limit(WORKLOADS["dqn_cartpole"], 1e-5, 6e6, 1e11, cores=4)
    assert single["rates"] == pytest.approx([1 / (1e-5 + 3e-5)])  # and here for 2
    assert single["environment_share"] == pytest.approx(0.25)


def test_the_multiplies_of_an_update_are_those_counted_by_hand():
    first, rest = 2 * 4 * 64, 2 * 64 * 64 + 64 * (2 + 1)  # the weights of actor and critic
    expected = 2 * 16 * (2 * first + 3 * rest)  # no gradient flows to the observation
    assert limits.update_flops(ppo("CartPole-v1", 2, 8, 16, 2)) == expected


def test_the_limit_covers_an_environment_that_is_a_class():
    workload = ppo(WORKLOADS["ppo_own"].env, 2, 8, 16, 2)
    first, rest = 2 * 12 * 64, 2 * 64 * 64 + 64 * (30 + 1)
    assert limits.update_flops(workload) == 2 * 16 * (2 * first + 3 * rest)


@pytest.mark.parametrize("name", [k for k, w in WORKLOADS.items() if NATIVE in w.backends])
def test_a_native_row_has_whole_rollouts_and_gives_rejax_as_many_updates(name):
    workload = WORKLOADS[name]
    theirs = contenders.rejax_settings(workload)
    rollout = theirs["num_envs"] * theirs["num_steps"]
    assert workload.steps_per_epoch(NATIVE) % rollout == 0
    assert theirs["num_minibatches"] * workload.settings["batch_size"] == rollout
    assert theirs["num_minibatches"] * theirs["num_epochs"] / rollout == workload.updates_per_step


def test_a_missing_peer_says_how_to_install_it(tmp_path):
    with pytest.raises(Unavailable, match="make peers"):
        Child(tmp_path / "python", "benchmarks.contenders")


def test_a_child_reports_how_it_broke_and_leaves_no_files(tmp_path, monkeypatch):
    (tmp_path / "peer.py").write_text(
        "import tempfile\nfrom benchmarks.processes import *\nprint('noise', end='')\n"
        "reply(tempfile.mkdtemp())\nwith replying_to_errors():\n  import no_such_peer\n"
        "raise SystemExit('out of order')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with Child(sys.executable, "peer") as child:
        assert child.read().startswith(str(tmp_path / "benchmark-"))
        with pytest.raises(Unavailable, match="no_such_peer is not installed"):
            child.read()
        with pytest.raises(Failed, match="out of order"):
            child.ask(1)
    assert not list(tmp_path.glob("benchmark-*"))


def _is_quick(case):
    arguments = case.arguments
    is_large = arguments.get("capacity", 0) > 10**6 or arguments.get("pixels")
    return not (is_large or arguments.get("parallel") or case.kind == "loss")


@pytest.mark.parametrize("name", [name for name, case in cases.CASES.items() if _is_quick(case)])
def test_our_side_of_a_component_runs(name):
    case, threads = cases.CASES[name], torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        (call,) = getattr(side_ours, case.kind)(stack, **case.arguments).values()
        result = call()
    if case.kind in ("sample", "n_step"):
        assert len(result.reward) == cases.BATCH


@pytest.mark.parametrize("name", cases.OFF_POLICY + cases.ON_POLICY)
def test_our_side_of_a_loss_has_a_gradient_for_every_trained_parameter(name):
    ((way, call),) = side_ours.loss(contextlib.ExitStack(), name, 8, backward=True).items()
    gradients = [part for part in call() if isinstance(part, np.ndarray)]
    trained = (p.numel() for p in side_ours.make_algorithm(name).parameters() if p.requires_grad)
    assert way == "replayed" and sum(map(len, gradients)) == sum(trained)
    assert all(np.isfinite(part).all() and part.any() for part in gradients)
