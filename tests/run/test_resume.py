"""A run that is stopped and started again equals one that never was."""

import functools
import json
import shutil
import signal

import gymnasium as gym
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import trainer
from support import envs
from support.runs import PAIRS, RAINBOW, ROOT, contents, metrics, small, train
from trainer.experience.ring import Experience
from trainer.storage import archives, checkpoints

RATE = {"learning_rate": trainer.linear(1e-2)}
CASES = [(*pair, {}) for pair in PAIRS] + [
    ("DQN", True, RAINBOW | {"sampler": trainer.Prioritized}),
    ("SAC", False, {"sampler": trainer.WithoutReplacement, "storage": "disk"}),
    ("SAC", False, {"recurrent": True, "recurrent_size": 8, "sequence_length": 4}),
    ("PQN", True, {"recurrent": "gru", "recurrent_size": 8, "sequence_length": 4}),
    ("LagrangianPPO", True, {}),
    ("TD7", False, {"keep_best_policy": True, "train_freq": 1, "gradient_steps": 1}),
    ("DDPG", False, {"action_noise_theta": 0.15, "sampler": trainer.Slices(2)}),
    (
        "PPO",
        False,
        {"use_sde": True, "sde_sample_freq": 5, "recurrent": True, "sequence_length": 4},
    ),
]


class CrashError(Exception):
    pass


@pytest.fixture
def interrupted(monkeypatch):
    """Trains with a SIGTERM, or a crash that saves nothing, at each of some vector steps."""
    adders = {name: getattr(Experience, name) for name in ("add", "add_steps")}

    def run(folder, signals=(), crashes=(), **settings):
        pending = dict.fromkeys(signals, True) | dict.fromkeys(crashes, False)

        def disturbed(self, name, *arguments):
            before = self.time
            adders[name](self, *arguments)
            for time in pending.keys() & range(before + 1, self.time + 1):
                if not pending.pop(time):
                    raise CrashError
                signal.raise_signal(signal.SIGTERM)

        for name in adders:
            monkeypatch.setattr(Experience, name, functools.partialmethod(disturbed, name))
        while pending:
            with pytest.raises((SystemExit, CrashError)):
                train(folder, **settings)
        train(folder, **settings)

    return run


def curve(folder, tag="train/episode_return"):
    events = [
        e
        for path in sorted(folder.glob("events*"))
        for e in LegacyEventFileLoader(str(path)).Load()
    ]
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def last_policy(folder):
    return max(folder.glob("checkpoints/*/policy.safetensors")).read_bytes()


@pytest.mark.parametrize(("name", "discrete", "options"), CASES)
def test_every_algorithm_resumes_exactly(name, discrete, options, interrupted, tmp_path):
    settings = {"algorithm": small(name, **RATE, **options), "env_kwargs": {"discrete": discrete}}
    settings |= {
        "normalize_observations": True,
        "normalize_rewards": True,
        "n_epochs": 5,
        "eval_every": 5,
    }
    settings |= {"n_envs": 1, "steps_per_epoch": 32} if "keep_best_policy" in options else {}
    train(tmp_path / "whole", **settings)
    interrupted(tmp_path / "parts", signals=(7, 64, 77), crashes=(135,), **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert last_policy(tmp_path / "parts") == last_policy(tmp_path / "whole")
    assert (
        curve(tmp_path / "parts") == curve(tmp_path / "whole")
        and len(curve(tmp_path / "parts")) == 5
    )


@pytest.mark.parametrize("backend", ["SubprocVecEnv", "ThreadedVecEnv", "NativeVecEnv"])
def test_every_backend_resumes_exactly(backend, interrupted, tmp_path):
    settings = {"env_name": "CartPole-v1", "vec_env_class": backend, "eval_every": 0}
    train(tmp_path / "whole", **settings)
    interrupted(tmp_path / "parts", signals=(41,), **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


class Curriculum:
    def __init__(self):
        self.level = 0

    def __call__(self, run):
        self.level += 1
        run.envs.call("set_level", self.level)
        run.log("curriculum/level", self.level)

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def test_the_state_of_environments_and_callbacks_is_kept(interrupted, tmp_path, caplog):
    settings = {
        "env_class": envs.Levels,
        "callbacks": [Curriculum],
        "n_epochs": 4,
        "wrappers": [trainer.FrameStack],
    }
    train(tmp_path / "whole", **settings)
    interrupted(tmp_path / "parts", signals=(32, 35, 66, 97), **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert (
        metrics(tmp_path / "parts")[-1]["curriculum/level"] == 4
        and "new episodes" not in caplog.text
    )


class Counting(trainer.DQN):
    def build(self):
        super().build()
        self.calls = 0

    def learn(self, experience, clock):
        self.calls += 1
        return super().learn(experience, clock) | {"diagnostics/calls": self.calls}


def test_a_counter_in_a_users_algorithm_is_kept(interrupted, tmp_path):
    interrupted(tmp_path, signals=(50,), algorithm=Counting)
    assert [row["diagnostics/calls"] for row in metrics(tmp_path)] == [4.5, 12.5, 20.5]


class Tiring(gym.RewardWrapper):
    """Its state outlives episodes, and it has no `state_dict`."""

    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward - self.steps


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env_class": envs.Unrepeatable}, "led to another observation"),
        ({"wrappers": [Tiring]}, "another observation or reward"),
        ({"callbacks": [lambda run: run.envs.call("loaded", "x")]}, "calls of loaded"),
        ({"restore_envs": False}, "restore_envs is off"),
    ],
)
def test_environments_that_cannot_be_replayed_start_anew_and_say_so(
    settings, cause, interrupted, tmp_path, caplog
):
    interrupted(tmp_path, signals=(41,), **settings)
    assert (
        "start new episodes" in caplog.text and cause in caplog.text and len(metrics(tmp_path)) == 3
    )


def test_an_endless_episode_stops_being_journaled(interrupted, tmp_path, caplog, monkeypatch):
    class Endless(envs.Puzzle):
        def respond(self, choice):
            return (0, 0), 1.0, False, False

    monkeypatch.setattr("trainer.envs.journal.MAX_REPLAY_STEPS", 20)
    interrupted(tmp_path, signals=(41,), env_class=Endless, eval_max_steps=25)
    assert "the episode is longer than" in caplog.text
    assert metrics(tmp_path)[-1]["eval/episode_return"] == 25


def test_evaluating_never_changes_training(tmp_path):
    for every in (0, 1):
        train(tmp_path / str(every), eval_every=every, eval_deterministic=False)
    with_evaluation = [
        {k: v for k, v in row.items() if "eval/" not in k} for row in metrics(tmp_path / "1")
    ]
    assert with_evaluation == metrics(tmp_path / "0")


DQN = {"algorithm": small("DQN", exploration_fraction=0), "checkpoint_every": 1}


@pytest.mark.parametrize(
    "victim", ["policy.safetensors", "training.safetensors", "checkpoint.json", "segment"]
)
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(victim, damage, tmp_path, caplog):
    train(tmp_path / "whole", **DQN, n_epochs=4, eval_every=0)
    train(tmp_path / "parts", **DQN, n_epochs=3, eval_every=0)
    (path,) = tmp_path.glob(
        "parts/checkpoints/"
        + ("segments/epoch-000003*" if victim == "segment" else f"epoch-000003/{victim}")
    )
    data = bytearray(path.read_bytes())
    data[len(data) // 2 + 3] ^= 1
    path.unlink() if damage == "remove" else path.write_bytes(
        data if damage == "flip" else data[:100]
    )
    train(tmp_path / "parts", **DQN, n_epochs=4, eval_every=0)
    assert (tmp_path / "parts/checkpoints/damaged-epoch-000003").is_dir()
    assert "damaged" in caplog.text and "Using epoch-000002" in caplog.text
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_with_every_checkpoint_damaged_nothing_is_overwritten(tmp_path):
    train(tmp_path, **DQN)
    for path in tmp_path.glob("checkpoints/*/training.safetensors"):
        path.write_bytes(b"")
    before = contents(tmp_path)
    with pytest.raises(trainer.ConfigError, match="Every checkpoint .* is damaged"):
        train(tmp_path, **DQN, n_epochs=4)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("writes", range(1, 5))
def test_a_full_disk_leaves_the_last_checkpoint_whole(writes, tmp_path, monkeypatch):
    train(tmp_path / "whole", **DQN, eval_every=0)
    train(tmp_path / "parts", **DQN, eval_every=0, n_epochs=2)
    write, allowed = archives.write_synced, iter(range(writes))

    def until_full(path, data):
        if next(allowed, None) is None:
            path.write_bytes(data[:10])
            raise OSError(28, "No space left on device")
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(trainer.RunError, match="No space left"):
        for module in (archives, checkpoints):
            patch.setattr(module, "write_synced", until_full)
        train(tmp_path / "parts", **DQN, eval_every=0)
    train(tmp_path / "parts", **DQN, eval_every=0)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_the_last_two_and_the_best_are_kept_with_only_the_rows_they_need(tmp_path):
    def score(run):
        run.log("mine/cost", abs(run.epoch - 3))

    train(tmp_path, **DQN, n_epochs=9, callbacks=[score], best_metric="mine/cost", best_mode="min")
    assert sorted(p.name[-1] for p in tmp_path.glob("checkpoints/epoch-*")) == ["3", "8", "9"]
    assert len(list(tmp_path.glob("checkpoints/segments/*"))) == 3  # 45 rows, and 32 in each
    assert trainer.load_policy(tmp_path, "best").act([0, 0, 0]) == trainer.load_policy(
        tmp_path, 3
    ).act([0, 0, 0])
    with pytest.raises(
        trainer.ConfigError, match="no checkpoint '5'. The choices are 3, 8, 9, best, last"
    ):
        trainer.load_policy(tmp_path, 5)


def test_weights_with_nan_are_never_saved(tmp_path, monkeypatch):
    learn = trainer.PPO.learn

    def poisoned(self, experience, clock):
        learn(self, experience, clock)
        self.network.critic.output.bias.data.fill_(float("nan") if clock.env_steps == 128 else 0)

    monkeypatch.setattr(trainer.PPO, "learn", poisoned)
    with pytest.raises(trainer.RunError, match="critic.output.bias holds NaN"):
        train(tmp_path, checkpoint_every=1)
    assert [p.name for p in tmp_path.glob("checkpoints/epoch-*")] == ["epoch-000001"]


@pytest.mark.parametrize("version", range(1, checkpoints.FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_stored_run_of_each_format_version_opens_whole(version, name, cli, tmp_path):
    stored = ROOT / "tests" / "stored_runs" / f"format_{version}" / name
    folder = shutil.copytree(stored, tmp_path / "run")
    expected = json.loads((stored / "expected.json").read_text())
    assert trainer.load_policy(folder).act(expected["observation"]) == pytest.approx(
        expected["action"], abs=1e-5
    )
    assert cli("evaluate", "--output_dir=run", "--episodes=1")[0] == 0
    status, _, err = cli("--output_dir=run", "--config=train_rl.n_epochs = 3")
    assert status == 0 and "Resuming" in err and "damaged" not in err
    assert metrics(folder)[:2] == metrics(stored) and len(metrics(folder)) == 3


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        train(tmp_path)
    with pytest.raises(trainer.ConfigError, match="format version 99.*Upgrade"):
        trainer.load_policy(tmp_path)
