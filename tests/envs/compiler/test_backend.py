"""Compiled environments as a backend: training, resuming, calls, and the cache."""

import functools
import random
import shutil

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch

import trainer
from support.compiled import assert_same_step, factory_of, legal_actions, module_from, play_both
from support.envs import Levels, Walk
from support.runs import PAIRS, ROOT, held, metrics, small, train, weights_of
from support.user_envs import games, operations
from trainer.envs.compiler import machine_code, program
from trainer.envs.compiler.vec_env import CompiledVecEnv
from trainer.storage import archives

pytestmark = pytest.mark.usefixtures("unoptimized")
BACKENDS = "NativeVecEnv", "DummyVecEnv"
QUICK = {"accelerate": False, "eval_every": 0, "n_epochs": 2, "steps_per_epoch": 32}


class Count(gym.Env):
    """Computes only with whole numbers."""

    observation_space = gym.spaces.Box(0, 9, (2,), np.int64)

    def __init__(self, discrete=True):
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(0, 2, (1,))
        self.goal = 7

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = self.np_random.integers(4), 0
        return [self.place, self.t], {}

    def step(self, action):
        self.place += int(np.sum(action))
        self.t += 1
        info = {"cost": self.t % 2}
        return [self.place, self.t], self.place % 3, self.place >= self.goal, self.t == 6, info

    def set_goal(self, goal):
        self.goal = goal


def assert_trains_as_in_python(folder, **settings):
    results = []
    for backend in BACKENDS:
        with held(folder / backend, **QUICK | settings, vec_env_class=backend) as run:
            run.train()
            results.append((metrics(folder / backend), weights_of(run)))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "discrete"), dict(PAIRS[::-1]).items())
def test_every_algorithm_trains_as_in_python(name, discrete, tmp_path):
    settings = {"env_class": Count, "env_kwargs": {"discrete": discrete}}
    assert_trains_as_in_python(tmp_path, **settings, algorithm=small(name))


def test_so_do_curiosity_info_keys_recording_and_a_curriculum(tmp_path):
    for backend in BACKENDS:
        train(
            tmp_path / backend,
            **QUICK | {"n_epochs": 4},
            env_class=Count,
            vec_env_class=backend,
            curiosity=functools.partial(trainer.RND, warmup_steps=0),
            info_keys=["cost"],
            callbacks=[lambda run: run.envs.call("set_goal", 7 - run.epoch)],
            trajectory_dump_dir=tmp_path / backend / "data",
        )
    ours, theirs = (metrics(tmp_path / backend) for backend in BACKENDS)
    assert ours == theirs and ours[-1]["train/episode_length"] < ours[0]["train/episode_length"]
    ours, theirs = (recorded(tmp_path / backend / "data") for backend in BACKENDS)
    np.testing.assert_equal(ours, theirs)
    assert len(ours) > 20


def recorded(folder):
    episodes = minari.MinariDataset(folder / "data")
    return [(x.observations, x.actions, x.rewards, x.terminations) for x in episodes]


def test_a_native_run_of_the_first_release_goes_on_in_mid_episode(tmp_path, cli):
    stored = ROOT / "tests/stored_runs/format_1/native"
    folder = shutil.copytree(stored, tmp_path / "run")
    status, _, err = cli("--output_dir=run", "--config=train_rl.n_epochs = 13")
    assert status == 0 and "Resuming" in err and "new episodes" not in err
    assert metrics(folder)[:2] == metrics(stored)
    # The episodes that the checkpoint holds after 32 steps end at their 200th.
    assert [row.get("train/episode_length") for row in metrics(folder)[-2:]] == [None, 200]


@pytest.mark.parametrize(
    "kind", [Levels, games.Dungeon, operations.LoadBalancer, operations.SupplyChain]
)
def test_a_checkpoint_goes_on_in_mid_episode(kind, tmp_path):
    rng, factory = np.random.default_rng(0), factory_of(kind)
    first, second = CompiledVecEnv(factory, 2), CompiledVecEnv(factory, 2)
    obs = first.reset(1)
    for _ in range(23):
        obs = first.step(legal_actions(first.spec, obs, rng)).obs
    checksum = archives.write_archive(tmp_path / "state", first.state_dict())
    second.reset(2)
    restored, causes = second.restore(archives.read_archive(tmp_path / "state", checksum), True)
    np.testing.assert_equal((restored, causes), (obs, {}))
    for _ in range(150):
        action = legal_actions(first.spec, obs, rng)
        assert_same_step(second.step(action), first.step(action))


def test_a_run_resumes_with_what_calls_have_changed(tmp_path):
    def lower_once(run):
        if run.epoch == 1:
            run.envs.call("set_goal", 4.5)

    settings = QUICK | {"env_class": Count, "vec_env_class": "NativeVecEnv"}
    settings["callbacks"] = [lower_once]
    train(tmp_path / "whole", **settings | {"n_epochs": 4})
    for epochs in (2, 4):
        train(tmp_path / "parts", **settings | {"n_epochs": epochs})
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


@pytest.mark.parametrize("order", [BACKENDS, BACKENDS[::-1]])
def test_a_run_can_change_its_backend(order, tmp_path, caplog):
    for epochs, backend in enumerate(order, 1):
        train(tmp_path, **QUICK | {"n_epochs": epochs}, env_class=Count, vec_env_class=backend)
    assert len(metrics(tmp_path)) == 2
    assert ("new episodes" in caplog.text) == (order == BACKENDS)


def test_evaluation_runs_the_python_class(tmp_path):
    settings = QUICK | {"eval_every": 1, "env_class": Count, "vec_env_class": "NativeVecEnv"}
    seen = []
    with held(tmp_path, **settings, callbacks=[seen.append]) as run:
        assert "eval/episode_return" in run.train_epoch()
    assert isinstance(seen[0].envs, CompiledVecEnv)
    assert isinstance(seen[0].eval_envs, trainer.SubprocVecEnv)


class Curriculum(Walk):
    drift = 0

    def __init__(self):
        super().__init__()
        self.weights, self.mode = np.ones(3), "flat"

    def step(self, action):
        self.x *= self.weights + Curriculum.drift
        if self.mode == "steep":
            self.x += np.sin(self.x)
        return super().step(action)

    def change(self, number):
        if number == 1:
            self.weights[0] = 0.5
        elif number == 2:
            self.limit, self.mode = 4.5, "steep"
        elif number == 3:
            self.x = self.x.astype(np.float32)
        Curriculum.drift = number // 4
        return self.t


def test_a_call_may_change_a_constant_a_branch_or_a_type():
    answers = []

    def between(envs, number):
        if number % 10 == 0:
            answers.append(envs.call("change", number // 10))

    play_both(factory_of(Curriculum), 50, between=between)
    assert answers[::2] == answers[1::2] and any(map(any, answers))


def test_environments_may_differ_in_their_arguments():
    class Ranked(Walk):
        def __init__(self, rank):
            super().__init__(limit=3 + rank)

    envs = play_both(factory_of(Ranked, index_kwarg="rank"), 20)
    assert envs.call("limit") == [3, 4, 5]


class Hoarder(Count):
    def __init__(self):
        super().__init__()
        self.seen = []

    def step(self, action):
        self.seen.append(np.full(50, self.place))
        obs, _, *rest = super().step(action)
        return obs, self.seen[len(self.seen) // 2][0], *rest


def test_state_that_grows_gets_more_memory(monkeypatch):
    monkeypatch.setattr(program, "_MAX_HEAP", 2**16)
    assert play_both(factory_of(Hoarder), 400, n_envs=1).program.heap_size > 2**16


class Careless(Count):
    """Its reset stays in Python, and changes the process."""

    def reset(self, seed=None, options=None):
        torch.manual_seed(random.randrange(99))
        return super().reset(seed=seed)


def test_what_stays_in_python_does_not_disturb_the_trainer(tmp_path):
    for kind in (Count, Careless):
        train(tmp_path / kind.__name__, **QUICK, env_class=kind, vec_env_class="NativeVecEnv")
    assert metrics(tmp_path / "Count") == metrics(tmp_path / "Careless")


CACHED = """
import gymnasium as gym
import numpy as np

def bonus():
    return {bonus}

class Env(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, file):
        self.prices = np.loadtxt(file)

    def reset(self, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        return 0, self.prices[action] + self.prices.sum() + bonus(), False, False, {{}}
"""


def test_the_cache_serves_again_and_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def first_step(prices, bonus):
        np.savetxt(tmp_path / "prices.csv", prices)
        kind = module_from(tmp_path, CACHED.format(bonus=bonus)).Env
        envs = CompiledVecEnv(factory_of(kind, {"file": tmp_path / "prices.csv"}), 1)
        envs.reset(0)
        return envs.step(np.array([1])).reward[0], envs.program.code.was_cached

    assert first_step([1, 2], 100) == (105, False)
    assert first_step([1, 2], 100) == (105, True)
    assert first_step([1, 3], 100)[0] == 107
    assert first_step([1, 2], 200) == (205, False)
    for path in machine_code.CACHE.folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert first_step([1, 2], 100) == (105, False)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()  # so that no folder can be made
    assert first_step([1, 2], 100) == (105, False)


@pytest.mark.parametrize("name", ["battery", "inventory", "coin_grid"])
def test_an_example_trains(name, cli):
    settings = "n_envs = 2", "steps_per_epoch = 512", "total_steps = 512", "accelerate = False"
    config = [f"--config=train_rl.{x}" for x in (*settings, "eval_every = 0")]
    file = f"--config_file={ROOT}/examples/{name}.gin"
    status, _, err = cli(
        file,
        *config,
        "--config=PPO.batch_size = 128",
        "--vec_env_class=NativeVecEnv",
        "--output_dir=out",
    )
    assert status == 0 and "warning" not in err.lower()
    assert "train/episode_return" in metrics("out")[-1]
