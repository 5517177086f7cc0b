"""Training from a dataset: offline with and without an environment, and into a replay."""

import functools
import json
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from offline.making import OFFLINE, held_offline, played, saved, tiny, train_offline
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from benchmarks import offline as benchmark
from support import envs
from support.onnx_models import session_of
from support.runs import ROOT, contents, held, metrics, small, train
from trainer.experience import storage
from trainer.experience.ring import Experience
from trainer.run.stored_policy import read_policy
from trainer.storage.checkpoints import Checkpoints, find_checkpoint

WALK = {"env_class": envs.Walk}
LOSS = {"BC": "loss/policy", "CQL": "loss/conservative", "IQL": "loss/actor"}


@pytest.fixture
def data(tmp_path):
    return saved(tmp_path / "data.npz", played())


def weights(folder):
    return max(folder.glob("checkpoints/epoch-*/policy.safetensors")).read_bytes()


def stop_at(monkeypatch, steps):
    """Send SIGTERM once in each cycle that begins with one of these gradient steps."""
    learn, pending = trainer.OffPolicy.learn, set(steps)

    def disturbed(self, experience, clock):
        step = clock.gradient_steps + 1
        metrics = learn(self, experience, clock)
        if step in pending and clock.gradient_steps >= step:
            pending.remove(step)
            signal.raise_signal(signal.SIGTERM)
        return metrics

    monkeypatch.setattr(trainer.OffPolicy, "learn", disturbed)


def fallbacks(run):
    return [captured.fallback for captured in run.algorithm.captured]


@pytest.mark.parametrize(("name", "discrete"), OFFLINE)
def test_it_is_captured_and_resumes_exactly(name, discrete, tmp_path, monkeypatch):
    data = saved(tmp_path / "data.npz", played(envs.Walk(discrete)))
    sampler = {"IQL": trainer.Prioritized, "BC": trainer.WithoutReplacement}.get(name)
    settings = {"algorithm": tiny(name, learning_rate=trainer.linear(1e-2), sampler=sampler)}
    settings |= {"normalize_observations": True, "normalize_rewards": True, "accelerate": True}
    with held_offline(tmp_path / "whole", data, n_epochs=2, **settings) as run:
        run.train()
    assert fallbacks(run) == [None, None]

    stop_at(monkeypatch, [7])
    with pytest.raises(SystemExit):
        train_offline(tmp_path / "parts", data, n_epochs=2, **settings)
    assert (tmp_path / "parts/checkpoints/epoch-000001+2").is_dir()
    train_offline(tmp_path / "parts", data, n_epochs=2, **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert not list(tmp_path.glob("*/checkpoints/segments/*"))


@pytest.mark.parametrize("name", ["BC", "CQL", "IQL"])
def test_masked_joint_actions_are_captured_and_stay_legal(name, tmp_path):
    """The environment refuses an action that its mask forbids."""
    seen = spaces.Dict(place=envs.UNIT, colour=spaces.Discrete(3, start=2))
    taken = spaces.MultiDiscrete([2, 3], start=[1, -1])
    env = {"env_class": functools.partial(envs.Spaces, seen, taken, "info"), "n_epochs": 1}
    train(tmp_path / "online", trajectory_dump_dir=tmp_path / "data", accelerate=False, **env)
    with held_offline(tmp_path / "run", tmp_path / "data", name, accelerate=True, **env) as run:
        result = run.train()
    assert "eval/episode_return" in result.metrics and abs(result.metrics[LOSS[name]]) < 100
    assert fallbacks(run) == [None]


def test_hindsight_relabels_recorded_goals(tmp_path):
    env = {"env_class": trainer.BitFlip, "env_kwargs": {"n_bits": 12}, "n_epochs": 1}
    train(tmp_path / "online", trajectory_dump_dir=tmp_path / "data", accelerate=False, **env)
    losses = []
    for sampler in (trainer.Hindsight, trainer.Uniform):  # which sees only rewards of −1
        algorithm = tiny("IQL", sampler=sampler, learning_rate=0, gamma=0)
        folder = tmp_path / sampler.__name__
        result = train_offline(folder, tmp_path / "data", algorithm=algorithm, **env)
        losses.append(result.metrics["loss/critic"])
    assert losses[0] < 0.9 * losses[1]
    with pytest.raises(trainer.ConfigError, match="Hindsight needs an evaluation environment"):
        algorithm = tiny("IQL", sampler=trainer.Hindsight)
        train_offline(tmp_path / "alone", tmp_path / "data", algorithm=algorithm)


def test_steps_mean_gradient_steps(data, tmp_path):
    seen, algorithm = [], tiny("BC", learning_rate=trainer.linear(1.2e-2))
    settings = {"n_epochs": None, "total_steps": 12, "callbacks": [seen.append]}
    train_offline(tmp_path, data, algorithm=algorithm, **WALK, **settings)
    rows = metrics(tmp_path)
    assert [(row["env_steps"], row["gradient_steps"]) for row in rows] == [(0, 5), (0, 10), (0, 12)]
    assert ["eval/episode_return" in row for row in rows] == [False, True, True]
    assert rows[1]["diagnostics/learning_rate"] == pytest.approx(5e-3)
    assert "loss/held_out" not in rows[0] and seen[0].envs is None and seen[0].gradient_steps == 5
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("loss/policy")] == [5, 10, 12]


def test_evaluating_does_not_change_training(data, tmp_path):
    for every in (0, 1):
        train_offline(tmp_path / str(every), data, "CQL", eval_every=every, held_out=0.2, **WALK)
    assert weights(tmp_path / "0") == weights(tmp_path / "1")


def test_a_dataset_may_move_but_not_change(data, tmp_path):
    train_offline(tmp_path / "run", data, n_epochs=1)
    moved = data.rename(tmp_path / "moved.npz")
    train_offline(tmp_path / "run", moved, n_epochs=2)
    (arrays := played())["rewards"][100] += 1
    before = contents(tmp_path / "run")
    with pytest.raises(trainer.ConfigError, match="moved.npz holds other data"):
        train_offline(tmp_path / "run", saved(moved, arrays))
    assert contents(tmp_path / "run") == before


def test_held_out_data_shapes_neither_weights_nor_statistics(tmp_path, monkeypatch):
    aside, set_aside = [], Experience.set_aside
    monkeypatch.setattr(Experience, "set_aside", lambda s, x: aside.append(x) or set_aside(s, x))
    arrays, settings = played(), {"normalize_observations": True, "normalize_rewards": True}
    settings |= {"algorithm": tiny("IQL", return_steps=3), "n_epochs": 1}
    train_offline(tmp_path / "a", saved(tmp_path / "a.npz", arrays), **settings)
    for name in ("observations", "next_observations", "rewards"):
        arrays[name][aside[0]] += 50
    train_offline(tmp_path / "b", saved(tmp_path / "b.npz", arrays), **settings)
    a, b = (metrics(tmp_path / name)[0] for name in "ab")
    assert (
        weights(tmp_path / "a") == weights(tmp_path / "b") and a["loss/critic"] == b["loss/critic"]
    )
    assert (
        a["loss/held_out"] != b["loss/held_out"] and b["loss/held_out_td"] > a["loss/held_out_td"]
    )

    policy = read_policy(find_checkpoint(tmp_path / "b", "last", ()))
    mean, scale = policy.normalizer.statistics("observation")
    trained_on = np.delete(arrays["observations"], aside[0], 0)
    np.testing.assert_allclose([mean, 1 / scale], [trained_on.mean(0), trained_on.std(0)], 1e-4)


def test_a_run_with_no_environment_from_start_to_export(cli, tmp_path):
    arrays = benchmark.pendulum(1000)
    saved(tmp_path / "data.npz", {name: x.astype(np.float64) for name, x in arrays.items()})
    bindings = ["dataset = 'data.npz'", "algorithm = @BC", "normalize_observations = True"]
    bindings += ["steps_per_epoch = 20", "total_steps = 100"]
    flags = [f"--config=train_rl.{binding}" for binding in bindings]
    flags += ["--config=BC.hidden_sizes = [16]", "--config=BC.learning_rate = 0.3"]
    status, out, _ = cli("check", *flags)
    assert status == 0 and "1,000 transitions in 5 episodes, 200 transitions held out" in out
    status, out, err = cli("--output_dir=run", *flags)
    assert status == 0 and "held-out loss" in out and "warning" not in err.lower()

    status, _, err = cli("--output_dir=run", "--config=train_rl.dataset = './data.npz'")
    assert status == 0 and "warning" not in err.lower()

    losses = [row["loss/held_out"] for row in metrics("run")]
    manifest = json.loads(Path("run/checkpoints/epoch-000005/checkpoint.json").read_text())
    assert manifest["content"]["facts"]["best"] == f"epoch-{np.argmin(losses) + 1:06d}"
    Path("data.npz").unlink()
    assert cli("export", "--output_dir=run", "--checkpoint=best", "--to=p.onnx")[0] == 0
    obs, policy = arrays["observations"][:5], trainer.load_policy("run", "best")
    (exported,) = session_of("p.onnx").run(None, {"observation": obs})
    np.testing.assert_allclose(exported, [*map(policy.act, obs)], atol=1e-4)

    evaluate = ("evaluate", "--output_dir=run", "--episodes=1", "--vec_env_class=DummyVecEnv")
    status, _, err = cli(*evaluate)
    assert status == 2 and "Name an environment" in err
    status, out, _ = cli(*evaluate, "--config=train_rl.env_name = 'Pendulum-v1'")
    assert status == 0 and json.loads(out)["mean_length"] == 200
    status, _, err = cli(*evaluate, "--config=train_rl.env_name = 'MountainCarContinuous-v0'")
    assert status == 2 and "observations are" in err and "actions are" in err


@pytest.mark.parametrize(("name", "discrete"), OFFLINE)
def test_only_values_improve_on_a_bad_policy(name, discrete, tmp_path):
    """The data mostly takes the worse action. BC is the control, which copies that."""
    rng = np.random.default_rng(0)

    def mostly_negative(obs):
        x = rng.uniform(0.5, 1) * rng.choice([-1, 1], p=[0.7, 0.3])
        return int(x > 0) if discrete else np.float32([x])

    data = saved(tmp_path / "d.npz", played(envs.Bootstrap(discrete), 600, choose=mostly_negative))
    options = {} if name == "BC" else {"tau": 0.1}
    algorithm = tiny(name, hidden_sizes=[32], batch_size=64, learning_rate=1e-2, **options)
    settings = {"steps_per_epoch": 400, "n_epochs": 1, "accelerate": True, "held_out": 0}
    train_offline(tmp_path / "run", data, algorithm=algorithm, **settings)
    action = trainer.load_policy(tmp_path / "run").act(np.float32(envs.Bootstrap.HALL))
    assert (action > 0) == (name != "BC")


def test_a_replay_starts_from_the_data(tmp_path):
    """One environment step could not teach it that."""
    data = saved(tmp_path / "data.npz", played(envs.Bootstrap(), 300))
    settings = {"buffer_size": 400, "learning_starts": 0, "train_freq": 1, "gradient_steps": 400}
    algorithm = small("DQN", **settings, learning_rate=1e-2, batch_size=64, gamma=0)
    one_step = {"env_class": envs.Bootstrap, "n_envs": 1, "steps_per_epoch": 1, "n_epochs": 1}
    values = []
    for name, dataset in (("with", data), ("without", None)):
        train(tmp_path / name, algorithm=algorithm, dataset=dataset, eval_every=0, **one_step)
        policy = trainer.load_policy(tmp_path / name)
        values.append(np.ravel([policy.q_values(place) for place in [(1, 0), (0, 1), (-1, -1)]]))
    truth = pytest.approx([0.25, -0.25, 4, 4, 0, 0], abs=0.1)
    assert values[0] == truth and values[1] != truth
    assert metrics(tmp_path / "with")[0]["env_steps"] == 1


@pytest.mark.parametrize(("name", "sampler"), [("DQN", trainer.Prioritized), ("TD3", None)])
def test_a_prefilled_run_resumes_exactly(name, sampler, tmp_path, monkeypatch):
    data = saved(tmp_path / "data.npz", played(envs.Walk(name == "DQN"), 151))
    algorithm = small(name, buffer_size=200, return_steps=2, sampler=sampler)
    settings = {"algorithm": algorithm, "dataset": data, "env_kwargs": {"discrete": name == "DQN"}}
    settings |= {"normalize_observations": True, "normalize_rewards": True, "accelerate": False}
    settings |= {"n_envs": 3, "n_epochs": 4, "checkpoint_every": 1}
    train(tmp_path / "whole", **settings)
    assert metrics(tmp_path / "whole")[0]["env_steps"] == 72
    assert metrics(tmp_path / "whole")[0]["gradient_steps"] == 10  # after the random steps
    stop_at(monkeypatch, [1, 15, 37])  # before, while and after the data is overwritten
    for _ in range(3):
        with pytest.raises(SystemExit):
            train(tmp_path / "parts", **settings)
        segments = Checkpoints(tmp_path / "parts").newest_whole(()).read_segments()
        assert next(segments)["first"] >= 50  # the data fills 51 rows
    train(tmp_path / "parts", **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")


def test_data_too_large_for_memory_is_mapped(data, tmp_path, monkeypatch, caplog, capsys):
    train_offline(tmp_path / "memory", data)
    monkeypatch.setattr(storage, "usable_memory", lambda: 1000)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with caplog.at_level("INFO", "absl"):
        train_offline(tmp_path / "disk", data)
    assert (
        "mapped to disk" in caplog.text and "Loading the dataset: 100%" in capsys.readouterr().err
    )
    assert weights(tmp_path / "disk") == weights(tmp_path / "memory")


def test_online_runs_start_from_offline_ones(data, tmp_path):
    for name, online in (("BC", small("PPO", activation="relu")), ("CQL", small("SAC"))):
        train_offline(tmp_path / name, data, name, n_epochs=1, **WALK)
        start = {"init_from": tmp_path / name, "n_epochs": 1, "accelerate": False}
        with pytest.raises(trainer.ConfigError, match="normalize_observations is False, not True"):
            train(tmp_path / f"from_{name}", algorithm=online, **start)
        start |= {"normalize_observations": True}
        with held(tmp_path / f"from_{name}", algorithm=online, **start) as run:
            source, place = trainer.load_policy(tmp_path / name), [1, 2, 3]
            assert (run.policy.probabilities(place) == source.probabilities(place)).all()
            if name == "CQL":
                assert (run.policy.q_values(place) == source.q_values(place)).all()
            assert run.train().metrics


@pytest.mark.parametrize(
    ("algorithm", "given", "expected"),
    [("CQL", None, True), ("CQL", False, False), ("SAC", None, False), ("SAC", True, True)],
)
def test_only_offline_runs_normalise_by_default(algorithm, given, expected, data, tmp_path):
    settings = {"dataset": data, "n_epochs": 1, "steps_per_epoch": 8, "accelerate": False}
    settings |= {"algorithm": small(algorithm, buffer_size=200), "normalize_observations": given}
    with held(tmp_path / "run", **settings) as run:
        assert bool(run.algorithm.policy.normalizer.leaves) == expected
    assert f"normalize_observations = {expected}" in (tmp_path / "run/config.gin").read_text()


def test_ppo_starts_from_a_clone_whose_limits_came_from_the_data(tmp_path):
    train_offline(tmp_path / "bc", saved(tmp_path / "d.npz", played(envs.Walk(False))), n_epochs=1)
    start = {"init_from": tmp_path / "bc", "n_epochs": 1, "env_kwargs": {"discrete": False}}
    start |= {"normalize_observations": True}
    clone = trainer.load_policy(tmp_path / "bc")
    with held(tmp_path / "ppo", algorithm=small("PPO", activation="relu"), **start) as run:
        assert (run.policy.act([1, 2, 3]) == clone.act([1, 2, 3])).all()
        assert run.train().metrics


def test_an_action_beyond_the_policys_reach_is_refused(tmp_path):
    arrays = played(envs.Walk(False))
    arrays["actions"][70, 1] = 45
    env = envs.Walk(False)
    env.action_space = spaces.Box(-np.inf, np.inf, (2,))
    with pytest.raises(trainer.ConfigError, match=r"'actions' holds 45.0 in row 70, entry 1"):
        train_offline(
            tmp_path / "run", saved(tmp_path / "d.npz", arrays), "IQL", env_class=lambda: env
        )


def test_a_policy_does_not_act_where_its_data_could_not_have_come_from(cli, tmp_path):
    arrays = played() | {"observations": np.arange(150) % 40}
    del arrays["next_observations"]
    train_offline(tmp_path / "run", saved(tmp_path / "d.npz", arrays), n_epochs=1)
    status, _, err = cli(
        "evaluate", "--output_dir=run", "--config=train_rl.env_name='FrozenLake-v1'"
    )
    assert status == 2 and "observations are Discrete(16), not Discrete(40)" in err


ENV, DATA = "train_rl.env_class = 'support.envs:Walk'", "train_rl.dataset = 'data.npz'"


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        ([ENV, DATA], "PPO learns only from its own latest steps"),
        ([ENV, "train_rl.algorithm = @BC"], "BC learns from recorded data. Set train_rl.dataset"),
        (["train_rl.algorithm = @IQL"], "IQL learns from recorded data"),
        ([ENV, "train_rl.algorithm = @a/TD3", "a/TD3.bc_alpha = %A", "A = 1"], "TD3 with bc_alpha"),
        ([DATA, "train_rl.algorithm = @TD3"], "so it needs an environment"),
        ([DATA, "train_rl.algorithm = @TD3", "TD3.bc_alpha = 2.5"], "TD3 needs Box actions"),
        ([ENV, DATA, "train_rl.algorithm = @DQN", "DQN.buffer_size = 100"], "dataset's 150 rows"),
        ([ENV, "train_rl.held_out = 0.1"], "train_rl.held_out is for @BC"),
        ([DATA, "train_rl.algorithm = @BC", "train_rl.trajectory_dump_dir = 'd'"], "no episodes"),
        ([DATA, "train_rl.algorithm = @BC", "BC.buffer_size = 5"], "BC has no 'buffer_size'"),
        ([DATA, "train_rl.algorithm = @BC", "train_rl.env_name = 'CartPole-v1'"], "has shape (4,)"),
        (
            [DATA, "train_rl.algorithm = @BC", "train_rl.best_metric = 'eval/episode_length'"],
            "nothing is evaluated",
        ),
    ],
)
def test_settings_that_do_not_go_together(lines, says, data, cli):
    flags = [f"--config={line}" for line in lines]
    Path("empty.gin").touch()
    status, _, err = cli("--config_file=empty.gin", "--vec_env_class=DummyVecEnv", *flags)
    assert status == 2 and says in err and not Path("runs").exists()


def test_the_shipped_configs_pass_check(cli, tmp_path):
    (tmp_path / "runs/data").mkdir(parents=True)
    for make in (benchmark.pendulum, benchmark.cartpole):
        saved(tmp_path / f"runs/data/{make.__name__}.npz", make(200))
    configs = [path.name for path in ROOT.glob("configs/offline/*.gin") if "_data" not in path.name]
    assert len(configs) == 7
    for name in configs:
        status, out, err = cli(
            "check", f"--config_file=offline/{name}", "--vec_env_class=DummyVecEnv"
        )
        assert status == 0 and "in order" in out and "warning" not in err.lower()


def test_the_tutorial(cli):
    text = (ROOT / "docs/offline.md").read_text("utf-8").split("\n## ")[1]
    name, config = re.search(r"```gin\n# (\S+)\n(.*?)```", text, re.DOTALL).groups()
    Path(name).write_text(config)
    for command in re.findall(r"(?m)^rl-trainer (.*)", text.replace("\\\n", "")):
        status, out, err = cli(*shlex.split(command))
        assert status == 0 and "warning" not in err.lower()
    assert json.loads(out)["mean_return"] > 150  # a random policy returns 22
    assert Path("cartpole.onnx").exists() and Path("data/best/data/metadata.json").exists()
