"""Users' code that changes the whole process neither breaks a run nor moves it."""

import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from absl import logging as absl_logging
from torch import nn

import trainer
from support import envs
from support.runs import held, metrics, small, train
from trainer.run.process_modes import current_modes


def meddle():
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.set_autocast_enabled("cpu", True)
    torch.set_num_threads(2)
    torch.manual_seed(7)
    np.random.seed(7)
    random.seed(7)
    np.seterr(all="raise")
    warnings.simplefilter("error")
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.chdir(os.environ["ELSEWHERE"])


def require_meddled():
    assert torch.zeros(1).dtype == torch.float64 and torch.zeros(1).is_meta
    assert not torch.is_grad_enabled() and np.geterr()["under"] == "raise"
    assert Path.cwd().name == "elsewhere"


class Meddling(envs.Walk):
    def __init__(self):
        super().__init__()
        meddle()

    def step(self, action):
        require_meddled()
        meddle()
        return super().step(action)


def meddling_callback(run):
    meddle()
    run.policy.act([0, 0, 0], deterministic=False)
    (run.output_dir / "note").touch()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("ELSEWHERE", str(tmp_path / "elsewhere"))
    monkeypatch.chdir(tmp_path)
    before = current_modes(), torch.get_num_threads(), signal.getsignal(signal.SIGTERM)
    yield
    assert (current_modes(), torch.get_num_threads()) == before[:2]
    signal.signal(signal.SIGTERM, before[2])
    assert not any((tmp_path / "elsewhere").iterdir())


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return metrics(train(tmp_path_factory.mktemp("plain")).output_dir)


@pytest.mark.parametrize("settings", [{"env_class": Meddling}, {"callbacks": [meddling_callback]}])
def test_an_environment_or_a_callback_changes_nothing(settings, undisturbed):
    train("run", **settings)
    assert metrics("run") == undisturbed


def test_a_module_keeps_what_it_set_when_imported(undisturbed, monkeypatch, tmp_path):
    Path("simulator.py").write_text(
        "import sys\n"
        "from support.envs import Walk\n"
        "test = sys.modules['meddlers']\n"
        "test.meddle()\n"
        "class Simulator(Walk):\n"
        "    def step(self, action):\n"
        "        test.require_meddled()\n"
        "        return super().step(action)\n"
    )
    monkeypatch.setitem(sys.modules, "meddlers", sys.modules[__name__])
    monkeypatch.syspath_prepend(tmp_path)
    try:
        train("run", env_class="simulator:Simulator")
        assert metrics("run") == undisturbed
        assert len(trainer.evaluate("run", 2)["returns"]) == 2  # It is not imported again.
    finally:
        sys.modules.pop("simulator")


def test_the_callers_modes_reach_neither_a_run_nor_its_policy(undisturbed):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), np.errstate(all="raise"):
            with held("run") as run:
                while not run.is_finished:
                    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
                        patch.chdir("elsewhere")
                        run.train_epoch()
                        assert torch.zeros(1).is_meta and torch.zeros(1).dtype == torch.float64
            value = trainer.load_policy("run").value([0, 0, 0])
    finally:
        torch.set_default_dtype(torch.float32)
    assert metrics("run") == undisturbed and value == trainer.load_policy("run").value([0, 0, 0])


def test_an_environments_own_draws_from_torch_go_on_after_resuming():
    class Noisy(gym.vector.SyncVectorEnv):
        def __init__(self, num_envs):
            super().__init__([envs.Walk] * num_envs)

        def step(self, actions):
            obs, reward, *rest = super().step(actions)
            draws.append(torch.rand(()).item())
            return obs, reward, *rest

    draws = []
    for epochs in (2, 1, 2):
        folder = "parts" if draws else "whole"
        train(folder, env_class=Noisy, n_epochs=epochs, eval_every=0, accelerate=False)
    assert draws[:64] == draws[64:] and len(set(draws)) == 64


def test_a_signal_still_saves_after_an_environment_took_its_handler():
    class Grabbing(envs.Walk):
        steps = 0

        def step(self, action):
            Grabbing.steps += 1
            if Grabbing.steps == 5:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if Grabbing.steps == 9:
                signal.raise_signal(signal.SIGTERM)
            return super().step(action)

    with pytest.raises(SystemExit):
        train("run", env_class=Grabbing, accelerate=False)
    assert Path("run/checkpoints/epoch-000000+10").is_dir()


def test_warnings_are_still_shown_after_logging_was_taken_over(caplog, monkeypatch):
    def take_over(run):
        logging.basicConfig(force=True, handlers=[logging.NullHandler()], level=logging.CRITICAL)
        absl_logging.get_absl_logger().disabled = True  # as dictConfig does

    log = absl_logging.get_absl_logger()
    monkeypatch.setattr(logging.root, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.WARNING)
    caplog.set_level(logging.NOTSET, "absl")
    train("run", callbacks=[take_over], n_epochs=1, accelerate=False)
    absl_logging.warning("still heard")
    assert "still heard" in caplog.text


def test_an_environment_that_clears_gin_leaves_the_run_its_settings():
    def make():
        gin.clear_config()
        return envs.Walk()

    gin.parse_config("import json\nA2C.gamma = 0.5")
    with held("run", env_class=make, algorithm=small("A2C"), accelerate=False) as run:
        assert run.algorithm.gamma == 0.5
    assert {"import json", "A2C.gamma = 0.5"} <= set(Path("run/config.gin").read_text().split("\n"))


@pytest.mark.parametrize("backend", ["DummyVecEnv", "ThreadedVecEnv"])
def test_an_environment_that_exits_does_not_pass_for_a_finished_run(backend):
    class Leaving(envs.Walk):
        def step(self, action):
            sys.exit()

    with pytest.raises(trainer.RunError, match=r"test_process_modes.py, line \d+, called exit"):
        train("run", env_class=Leaving, vec_env_class=backend, accelerate=False)


def encoder_that(action):
    class Encoder(nn.Module):
        def __init__(self, observation_space):
            super().__init__()
            action()
            self.layer = nn.Linear(3, 4)

        def forward(self, obs):
            return self.layer(obs)

    return {"algorithm": small("A2C", encoder=Encoder), "accelerate": False, "n_epochs": 1}


def test_a_network_that_seeds_torch_does_not_give_every_seed_the_same_draws(caplog):
    draws = []
    for seed in (0, 1):
        settings = encoder_that(lambda: torch.manual_seed(0))
        with held(f"{seed}", seed=seed, **settings) as run, run._run.process_state:
            draws.append(torch.rand(()).item())
    assert draws[0] != draws[1] and "A network seeds torch" in caplog.text


def test_a_network_may_turn_gradients_off_but_not_change_the_dtype():
    train("run", **encoder_that(lambda: torch.set_grad_enabled(False)))
    with pytest.raises(trainer.ConfigError, match="default dtype to torch.float64"):
        train("other", **encoder_that(lambda: torch.set_default_dtype(torch.float64)))


def test_beside_a_learning_thread_a_seed_is_undone_and_a_dtype_is_refused():
    class Seeding(envs.Walk):
        def step(self, action):
            actions.append(action)
            torch.manual_seed(0)
            return super().step(action)

    actions = []
    settings = {"async_mode": True, "accelerate": False, "eval_every": 0, "n_envs": 1}
    train("run", env_class=Seeding, n_epochs=1, **settings)
    assert len(set(actions[1:16])) > 1
    with pytest.raises(trainer.ConfigError, match="needs torch.float64 .* --async_mode"):
        train("other", env_class=Meddling, **settings)
