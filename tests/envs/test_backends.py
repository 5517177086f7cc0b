"""One suite for the backends that run ordinary environments."""

import copy
import functools
import os

import gin
import gymnasium as gym
import numpy as np
import psutil
import pytest

import trainer
from support import envs as test_envs
from support.runs import metrics, shared_files, train
from support.systems import needs_posix
from trainer.envs.factory import EnvFactory
from trainer.envs.vector import shared_memory, subproc
from trainer.system.machine import usable_cores
from trainer.system.seeds import derive_seed

BACKENDS = {
    "dummy": trainer.DummyVecEnv,
    "threaded": trainer.ThreadedVecEnv,
    "subproc": functools.partial(trainer.SubprocVecEnv, n_workers=2),
    "spawned": functools.partial(trainer.SubprocVecEnv, n_workers=2, start_method="spawn"),
}
every_backend = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)


def factory(env_class, wrappers=(), **kwargs):
    has_rank = env_class in (test_envs.Walk, test_envs.Faulty, test_envs.Rendezvous)
    return EnvFactory.resolve(None, env_class, kwargs, wrappers, "rank" if has_rank else None)


@every_backend
def test_steps_equal_those_of_separate_environments(backend):
    rng, plain = np.random.default_rng(0), [test_envs.Walk() for _ in range(3)]
    episodes, returns, kinds = [0] * 3, [0.0] * 3, set()
    with backend(factory(test_envs.Walk), 3) as envs:
        first = [env.reset(seed=derive_seed(7, i, 0))[0] for i, env in enumerate(plain)]
        np.testing.assert_array_equal(envs.reset(7)["observation"], first)
        for _ in range(150):
            step = envs.step(actions := rng.integers(3, size=3))
            finished = []
            for i, env in enumerate(plain):
                obs, reward, terminated, truncated, info = env.step(actions[i])
                returns[i] += reward
                assert (step.reward[i], step.terminated[i]) == (reward, terminated)
                assert step.truncated[i] == (truncated and not terminated)
                if terminated or truncated:
                    kinds.add((bool(terminated), truncated))
                    np.testing.assert_array_equal(step.final_obs["observation"][i], obs)
                    finished.append(
                        (i, returns[i], env.t, {"is_success": float(info["is_success"])}, {})
                    )
                    episodes[i], returns[i] = episodes[i] + 1, 0.0
                    obs, _ = env.reset(seed=derive_seed(7, i, episodes[i]))
                np.testing.assert_array_equal(step.obs["observation"][i], obs)
            assert list(step.episodes) == finished
    assert {(True, False), (False, True)} <= kinds


@every_backend
def test_calls_reach_each_environment_through_its_wrappers(backend):
    wrappers = [("gymnasium.wrappers:TimeLimit", {"max_episode_steps": 5})]
    with backend(factory(test_envs.Walk, wrappers), 3) as envs:
        envs.reset(0)
        assert envs.call("rank") == [0, 1, 2]
        assert envs.call("loaded", module="numpy") == [True] * 3


@every_backend
def test_gin_bindings_reach_the_class_and_what_it_calls(backend):
    gin.parse_config("width = 5\nTunable.size = %width\nTunable.shape = @big/inner_setting()")
    gin.parse_config("inner_setting.value = 'plain'\nbig/inner_setting.value = 'scoped'")
    with backend(factory(test_envs.Tunable), 2) as envs:
        assert [envs.call(name)[1] for name in ("size", "inner", "shape")] == [5, "plain", "scoped"]


@every_backend
def test_returns_are_counted_under_the_wrappers(backend):
    wrappers = [(gym.wrappers.TransformReward, {"func": lambda reward: 100 * reward})]
    with backend(factory(test_envs.ConstantValue, wrappers), 2) as envs:
        envs.reset(0)
        step = envs.step(np.zeros(2, int))
        assert (step.reward[0], step.episodes[0].reward) == (100, 1)


@every_backend
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)Environment 1 .*in step\n.*the gripper fell off"),
        ("nan", "Environment 1 .* step 3 of its episode 1: entry 0 of observation is nan"),
        ("inf_reward", "Environment 1 .* the reward is inf"),
        ("shape", r"Environment 1 .* shape \(1,\), but its space has \(3,\)"),
        ("scalar", r"Environment 1 .* shape \(\), but"),
    ],
)
def test_a_fault_is_named(backend, fault, message):
    with backend(factory(test_envs.Faulty, fault=fault, at=3), 3) as envs:
        envs.reset(1)
        with pytest.raises(trainer.RunError, match=message):
            for _ in range(3):
                envs.step(np.zeros(3, int))


@every_backend
def test_an_old_gym_step_is_named(backend):
    with backend(factory(test_envs.OldGym), 2) as envs:
        envs.reset(0)
        with pytest.raises(trainer.ConfigError, match=r"returns 4 values\. Port it to Gymnasium"):
            envs.step(np.zeros(2, int))


def test_training_is_identical_on_every_backend(tmp_path):
    three_workers = functools.partial(trainer.SubprocVecEnv, n_workers=3)
    runs = []
    for number, backend in enumerate([*BACKENDS.values(), three_workers, trainer.SubprocVecEnv]):
        train(tmp_path / str(number), vec_env_class=backend, n_envs=4, normalize_observations=True)
        runs.append(metrics(tmp_path / str(number)))
    assert all(run == runs[0] for run in runs) and len(runs[0]) == 3
    train(tmp_path / "other", n_envs=4, normalize_observations=True, seed=1)
    assert metrics(tmp_path / "other") != runs[0]


@pytest.mark.parametrize("backend", [trainer.SubprocVecEnv, trainer.ThreadedVecEnv])
def test_slow_environments_are_all_built_at_once(backend, tmp_path):
    with backend(factory(test_envs.Rendezvous, folder=tmp_path, count=6), 6) as envs:
        envs.reset(0)
        assert len(os.listdir(tmp_path)) == 6


@pytest.mark.parametrize(
    ("kwargs", "workers"), [({"step": 0.02}, 24), ({"compute": 3e-4}, usable_cores())]
)
def test_the_number_of_workers_follows_what_a_step_does(kwargs, workers):
    with trainer.SubprocVecEnv(factory(test_envs.Sleepy, **kwargs), 24) as envs:
        assert len(set(envs.call("pid"))) == min(workers, 24)


def test_workers_are_light_and_leave_nothing_behind():
    with BACKENDS["subproc"](factory(test_envs.Walk), 2) as envs:
        envs.reset(0)
        assert envs.call("loaded", "torch") == envs.call("loaded", "numba") == [False, False]
        pids = envs.call("pid")
        if os.path.isdir("/dev/shm"):
            mapped = shared_files(pids[0])
            assert mapped and not any(map(os.path.exists, mapped))
    assert not any(map(psutil.pid_exists, pids))


def test_later_resets_make_no_new_shared_file(monkeypatch):
    def play(envs, seed):
        start = copy.deepcopy(envs.reset(seed))
        return start, [copy.deepcopy(envs.step(np.ones(2, int))) for _ in range(30)]

    with BACKENDS["subproc"](factory(test_envs.Walk), 2) as envs:
        first = play(envs, 0)
        monkeypatch.setattr(shared_memory, "create", None)
        play(envs, 1)
        np.testing.assert_equal(play(envs, 0), first)


@needs_posix
@pytest.mark.parametrize("fault", ["raise", "die", "hang"])
def test_a_restarted_worker_skips_the_broken_step(fault, tmp_path):
    faulty = factory(test_envs.Faulty, fault=fault, at=2, marker=tmp_path / "once")
    with trainer.SubprocVecEnv(faulty, 4, n_workers=2, timeout=2, max_restarts=1) as envs:
        envs.reset(1)
        assert [list(envs.step(np.zeros(4, int)).skipped) for _ in range(3)] == [[], [0, 1], []]
        assert envs.call("steps") == [1, 1, 3, 3]


@pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: [])(0)) < 2, reason="needs two cores, on Linux"
)
@pytest.mark.parametrize(
    ("limit", "n_workers", "is_pinned"), [(10, None, True), (0, None, False), (10, 2, False)]
)
def test_short_steps_give_each_worker_a_core(limit, n_workers, is_pinned, monkeypatch):
    monkeypatch.setattr(subproc, "_PINNED_SHARE_SECONDS", limit)
    monkeypatch.setattr(subproc, "_LEAST_SHARE_SECONDS", 1e-9)
    for name in ("_SLOW_BUILD_SECONDS", "_PROBE_SECONDS", "_WAITING_STEP_SECONDS"):
        monkeypatch.setattr(subproc, name, 60)  # so that a busy machine changes nothing
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores := sorted(allowed)[:2])
    try:
        with trainer.SubprocVecEnv(factory(test_envs.Walk), 2, n_workers=n_workers) as envs:
            envs.reset(0)
            found = [os.sched_getaffinity(worker._process.pid) for worker in envs._workers]
        assert os.sched_getaffinity(0) == set(cores)
    finally:
        os.sched_setaffinity(0, allowed)
    assert (found == [{core} for core in cores]) == is_pinned
