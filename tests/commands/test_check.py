"""`check` really learns, quickly, and leaves nothing behind."""

import os
import re
import time

import gin
import pytest
from offline.making import played, saved

import trainer
from support import envs

BASE = {"train_rl.env_class": "'support.envs:Walk'", "train_rl.n_envs": 2}


@gin.configurable
class Misshapen(trainer.SAC):
    """Its mistake is in the actor's update, which is only every tenth."""

    policy_delay = 10

    def actor_loss(self, batch, alpha):
        return batch.reward @ batch.reward[:3]


@gin.configurable
class Unlearning(trainer.RND):
    def update(self, steps):
        raise KeyError("in the bonus")


@gin.configurable
class Slow(envs.Walk):
    steps = 0

    def step(self, action):
        Slow.steps += 1
        time.sleep(0.01)
        return super().step(action)


@pytest.fixture
def check(cli):
    def run(bindings, *flags):
        given = [f"--config={name} = {value}" for name, value in (BASE | bindings).items()]
        return cli("check", "--vec_env_class=DummyVecEnv", "--output_dir=out", *given, *flags)

    return run


def updates(out):
    return {
        name: int(count.replace(",", ""))
        for count, name in re.findall(r"(\S+) updates of (\w+)", out)
    }


def test_a_mistake_in_an_update_shows_however_late_learning_starts(check):
    bindings = {"train_rl.algorithm": "@Misshapen", "Misshapen.learning_starts": 10**9}
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        check(bindings | {"Misshapen.hidden_sizes": [8], "train_rl.accelerate": False})


def test_a_mistake_in_a_bonus_shows(check):
    with pytest.raises(KeyError, match="in the bonus"):
        check({"train_rl.curiosity": "@Unlearning", "PPO.n_steps": 32})


def test_a_long_rollout_in_a_slow_environment_is_not_waited_for(check):
    bindings = {"train_rl.env_class": "@Slow", "PPO.n_steps": 5000, "PPO.n_epochs": 10_000}
    status, out, _ = check(bindings, "--trajectory_dump_dir=data")
    assert status == 0 and 3 <= updates(out)["PPO"] < 100_000
    assert 40 <= Slow.steps <= 110  # of 10,000
    assert "PPO.n_steps = 5000" in out and os.listdir() == []


def test_a_bonus_that_learns_seldom_is_tried(check):
    bindings = {"train_rl.curiosity": "@EpisodicCuriosity", "PPO.n_steps": 32}
    settings = {"train_every": 10**9, "k": 1, "gap": 2}
    status, out, _ = check(bindings | {f"EpisodicCuriosity.{k}": v for k, v in settings.items()})
    assert status == 0 and updates(out)["EpisodicCuriosity"] >= 3
    assert "EpisodicCuriosity.train_every = 1000000000" in out


def test_an_offline_run_is_tried(check, tmp_path):
    saved(tmp_path / "data.npz", played())
    status, out, _ = check({"train_rl.dataset": "'data.npz'", "train_rl.algorithm": "@BC"})
    assert status == 0 and updates(out)["BC"] >= 3 and os.listdir() == ["data.npz"]


@gin.configurable
class Peeking(trainer.PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss * (1 if loss.item() > 0 else 2), metrics


def functions(out):
    return dict(re.findall(r"(?m)^# function: +(\S+): (.*)", out))


def test_it_says_what_is_compiled_and_can_list_the_graphs(check):
    bindings = {"train_rl.curiosity": "@RND", "PPO.n_steps": 32}
    status, out, _ = check(bindings, "--print_graphs")
    assert status == 0 and {"Acting", "PPO.update", "RND.update"} <= set(functions(out))
    assert all(text.startswith("compiled") for text in functions(out).values())
    assert "# PPO.update, variant 1" in out and "# Acting, variant 1" in out
    gin.parse_config(out)


def test_it_says_why_an_update_is_not_compiled(check):
    _, out, _ = check({"train_rl.algorithm": "@Peeking", "Peeking.n_steps": 32})
    assert re.match(r"eager torch: .*test_check.py", functions(out)["Peeking.update"])
    assert functions(out)["Acting"] == "compiled" and "variant 1" not in out
