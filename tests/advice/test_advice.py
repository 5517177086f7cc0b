"""Advice reaches `check`, the terminal and TensorBoard, once, and only where it is called for."""

import dataclasses
from pathlib import Path

import gin
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from benchmarks.advice import __main__ as benchmark
from benchmarks.advice.cases import BROKEN, shipped
from benchmarks.advice.envs import Ledge, OtherUnits
from benchmarks.advice.histories import History
from support.runs import held, metrics, small, train
from trainer.advice.adviser import Adviser
from trainer.advice.rules import Finding, Rule
from trainer.advice.symptoms import Symptoms
from trainer.config.statements import Statements

LARGE = {"wrappers": [(OtherUnits, {"offset": 400})], "accelerate": False, "eval_every": 0}
LINE = "train_rl.normalize_observations = True"
SETTINGS = {"gamma": 0.99, "learning_rate": 3e-4, "ent_coef": 0.0, "vf_coef": 0.5}
SETTINGS |= {"log_std_init": 0.0, "recurrent": False}
SETTINGS |= dict.fromkeys(["baseline", "train_freq", "gradient_steps", "updates_per_step"])
RETURN, EXPLAINED = "train/episode_return", "diagnostics/explained_variance"
LENGTH = "train/episode_length"
STALLED = {RETURN: 20.0, EXPLAINED: 0.5}
HEALTHY = Symptoms(
    algorithm="PPO",
    is_on_policy=True,
    settings=SETTINGS,
    default_learning_rate=3e-4,
    normalizes_observations=False,
    normalizes_rewards=False,
    has_bonus=False,
    can_use_hindsight=False,
    wrappers="[@Mine]",
    n_envs=8,
    cycle_size=1000,
    steps=0,
    total_steps=100_000,
    metrics={RETURN: 100.0, EXPLAINED: 0.5},
    first_returns=[10.0, 30.0] * 4,
    rows=1000,
    input_size=1.0,
    observations_vary=True,
    reward_mean=1.0,
    reward_deviation=0.5,
    reward_peak=2.0,
    share_rewarded=1.0,
)
STUCK = {"share_at_one_limit": 0.99, "share_at_either_limit": 0.99}
NO_REWARD = {"reward_mean": 0.0, "reward_deviation": 0.0, "share_rewarded": 0.0}
NO_REWARD |= {"first_returns": [0.0] * 8, "metrics": {RETURN: 0.0}}
TINY = {"reward_mean": 1e-4, "reward_deviation": 1e-4, "reward_peak": 3e-4}


def settings(**changes):
    return {"settings": SETTINGS | changes}


def replaying(gradient_steps, train_freq=1):
    changes = settings(gradient_steps=gradient_steps, train_freq=train_freq, updates_per_step=1.0)
    return changes | {"algorithm": "SAC", "is_on_policy": False}


def advised(changes, since=0, until=100_000):
    """The lines for a run of ten epochs, which shows the changes in those between two steps."""
    start = dataclasses.replace(HEALTHY, settings=changes.get("settings", SETTINGS), metrics={})
    start.algorithm = changes.get("algorithm", "PPO")
    epochs = [
        dataclasses.replace(HEALTHY, steps=steps, **changes if since < steps <= until else {})
        for steps in range(10_000, 100_001, 10_000)
    ]
    return [line for _, one in History([start, *epochs], 0).advice() for line in one.finding.lines]


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"input_size": 200.0}, LINE),
        ({"input_size": 0.002, "input_spread": 0.001}, LINE),
        ({"reward_mean": -50.0}, "train_rl.normalize_rewards = True"),
        ({"metrics": {RETURN: 100.0, "loss/value": 1e5}}, "train_rl.normalize_rewards = True"),
        (TINY, "train_rl.normalize_rewards = True"),
        (replaying(64, train_freq=64), "SAC.gradient_steps = 512"),
        (replaying(1, train_freq=64), "SAC.gradient_steps = None"),
        (NO_REWARD, "train_rl.curiosity = @RND"),
        (
            NO_REWARD
            | {"first_returns": [9, 20] * 4, "metrics": {RETURN: 15, LENGTH: 15}},  # a wrapper
            "train_rl.curiosity = @RND",
        ),
        (NO_REWARD | {"can_use_hindsight": True}, "PPO.sampler = @Hindsight"),
        (
            NO_REWARD | {"metrics": {}, "first_returns": []},  # Earlier steps may have paid.
            "train_rl.wrappers = [@Mine, "
            "('gymnasium.wrappers:TimeLimit', {'max_episode_steps': 1000})]",
        ),
        (STUCK | {"metrics": STALLED} | settings(learning_rate=0.1), "PPO.learning_rate = 0.0003"),
        (STUCK | {"metrics": STALLED}, "PPO.learning_rate = 3e-05"),
        (STUCK | NO_REWARD, "train_rl.curiosity = @RND"),
        (STUCK | NO_REWARD | {"has_unfitted_actions": True}, "PPO.rescale_actions = True"),
        (STUCK | {"metrics": STALLED} | settings(log_std_init=4.0), "PPO.log_std_init = 0"),
        ({"entropy_share": 0.001, "metrics": STALLED}, "PPO.ent_coef = 0.01"),
        (
            {"deviation": 1e-3, "metrics": STALLED} | settings(log_std_init=-7),
            "PPO.log_std_init = 0",
        ),
        ({"metrics": {RETURN: 100.0, EXPLAINED: 0.3}} | settings(vf_coef=0), "PPO.vf_coef = 0.5"),
        (
            {"metrics": STALLED | {EXPLAINED: 0.0}, "normalizes_rewards": True},
            "PPO.recurrent = True",
        ),
        ({"metrics": STALLED | {EXPLAINED: 0.0}, "input_size": 200.0}, LINE),  # and only once
    ],
)
def test_each_trouble_gets_its_line(changes, line):
    assert advised(changes) == [line]
    Statements().add_text(line, "the advice")


@pytest.mark.parametrize(
    ("changes", "when"),
    [
        ({}, {}),
        ({"input_size": 200.0, "normalizes_observations": True}, {}),
        ({"reward_mean": -50.0, "normalizes_rewards": True}, {}),
        (replaying(4), {}),
        (replaying(-1), {}),
        (STUCK | {"entropy_share": 0.0, "metrics": {RETURN: 100.0, EXPLAINED: 0.0}}, {}),  # solved
        ({"entropy_share": 0.0, "metrics": STALLED, "first_returns": None}, {}),  # by init_from
        ({"entropy_share": 0.0, "metrics": STALLED}, {"since": 30_000, "until": 40_000}),
        ({"metrics": STALLED | {EXPLAINED: 0.0}, "observations_vary": False}, {}),  # a bandit
        (TINY, {"since": 10_000}),  # a cost that has been learned away
        (TINY | {"reward_deviation": 0.0, "reward_mean": -1e-4}, {"until": 10_000}),  # of time
        (NO_REWARD | {"has_bonus": True}, {}),
        (NO_REWARD | {"first_returns": [0, 1] * 4, "metrics": {RETURN: 0.01, LENGTH: 15}}, {}),
        (NO_REWARD | {"first_returns": [1] * 8, "metrics": {RETURN: 1, LENGTH: 900}}, {}),  # a goal
        (NO_REWARD, {"until": 10_000}),
        ({"reward_deviation": 0.0}, {}),  # as in CartPole
        ({"metrics": {}}, {"since": 10_000}),  # It has learned never to fall.
    ],
)
def test_what_a_healthy_run_may_show_gets_none(changes, when):
    assert advised(changes, **when) == []


def test_a_run_stored_without_a_memory_is_not_judged_on_its_start():
    adviser = Adviser({})
    for steps in range(30_000, 100_001, 10_000):
        assert not adviser.consider(dataclasses.replace(HEALTHY, steps=steps, **TINY))


def test_a_run_is_told_once_in_the_terminal_and_in_tensorboard(tmp_path, capsys):
    train(tmp_path, **LARGE, n_epochs=2)
    train(tmp_path, **LARGE, n_epochs=4)
    out = capsys.readouterr().out
    assert out.count("advice: Observations") == out.count(f"\n    {LINE}\n") == 1
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("advice/observations")
    assert LINE in event.tensor_proto.string_val[0].decode()


def test_patience_outlasts_a_resume(tmp_path, capsys):
    endless = {"env_class": Ledge, "n_envs": 1, "eval_every": 0, "n_epochs": None}
    endless |= {"algorithm": small("A2C", n_steps=256), "steps_per_epoch": 1024}
    for is_told in (False, True):
        with held(tmp_path, **endless, total_steps=2048, accelerate=False) as run:
            run.train_epoch()
        assert ("No episode has ended in 2,048 steps" in capsys.readouterr().out) == is_told


def test_too_few_updates_are_told_before_the_first_epoch(tmp_path, capsys):
    train(tmp_path, algorithm=small("SAC", gradient_steps=1, train_freq=2), **LARGE, n_epochs=1)
    out = capsys.readouterr().out
    assert out.index("SAC.gradient_steps = 2\n") < out.index("epoch 1")


def test_it_changes_no_result(tmp_path, monkeypatch):
    settings = LARGE | {"algorithm": small("SAC"), "n_epochs": 2}
    train(tmp_path / "advised", **settings)
    monkeypatch.setattr(trainer.Run, "_advise", lambda run: None)
    train(tmp_path / "alone", **settings)
    assert metrics(tmp_path / "advised") == metrics(tmp_path / "alone")


def test_check_gives_it_as_comments(cli):
    Path("run.gin").write_text(BROKEN["observations_near_400"].config)
    flags = "--config_file=run.gin", "--vec_env_class=DummyVecEnv"
    flags += "--config=train_rl.accelerate = False", "--config=PPO.n_steps = 20"
    status, out, _ = cli("check", *flags)
    assert status == 0 and "# advice:" in out and "observation[" in out and out.count(LINE) == 1
    gin.parse_config(out)
    assert "advice:" not in cli("check", *flags, f"--config={LINE}")[1]


class Crash(Ledge):
    """Costs 100 at every twentieth step."""

    steps = 0

    def step(self, action):
        self.steps += 1
        obs, *_ = super().step(action)
        return obs, -100.0 * (self.steps % 20 == 0), self.steps % 20 == 0, False, {}


@pytest.mark.parametrize("offset", [0, 400])
def test_check_judges_only_the_real_steps_of_a_slow_environment(offset, cli, monkeypatch):
    monkeypatch.setattr("trainer.run.trial._STEPPING_SECONDS", 0)  # It then repeats the crash.
    Path("run.gin").write_text(
        f"train_rl.env_class = '{__name__}:Crash'\ntrain_rl.accelerate = False\n"
        f"train_rl.wrappers = [('benchmarks.advice.envs:OtherUnits', {{'offset': {offset}}})]\n"
        "train_rl.vec_env_class = @DummyVecEnv\nPPO.n_steps = 64\nPPO.n_epochs = 1"
    )
    status, out, _ = cli("check", "--config_file=run.gin")
    assert status == 0 and "normalize_rewards = True" not in out
    assert (LINE in out) == bool(offset)


@pytest.mark.parametrize("name", ["ppo_at_a_high_rate", "ppo_cartpole"])
def test_the_benchmark_holds_and_is_judged_again_without_training(name, tmp_path, monkeypatch):
    assert len(shipped()) >= 19
    if name in BROKEN:  # A low bar, since another processor makes another run of the same seed.
        monkeypatch.setitem(BROKEN, name, BROKEN[name]._replace(target=100))
    benchmark.main([name, f"--output_dir={tmp_path}"])
    monkeypatch.setattr("benchmarks.advice.histories._train", None)
    benchmark.main([name, f"--output_dir={tmp_path}"])
    # Rules that miss the broken run, and that blame the healthy one.
    rules = [] if name in BROKEN else [Rule("always", lambda _: Finding("No.", ["x = 1"]))]
    monkeypatch.setattr(Adviser.consider, "__defaults__", (rules,))
    with pytest.raises(SystemExit):
        benchmark.main([name, f"--output_dir={tmp_path}"])
