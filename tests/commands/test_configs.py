"""Flags and gin through the command line: what is refused, and what is accepted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainer
from support.onnx_models import session_of
from support.runs import ALGORITHMS, BOX_ONLY, ROOT, contents, metrics, small, train
from trainer.config.setting_changes import setting_changes
from trainer.storage.folder import locked

BASE = """train_rl.env_name = 'CartPole-v1'
train_rl.vec_env_class = @DummyVecEnv
train_rl.n_envs = 2
train_rl.steps_per_epoch = 64
train_rl.n_epochs = 2
PPO.n_steps = 32
"""
RUN = ("--config_file=run.gin", "--output_dir=out")


@pytest.fixture(autouse=True)
def _config(tmp_path):
    (tmp_path / "run.gin").write_text(BASE)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("PPO.gama = 0.9", "PPO has no 'gama'. Did you mean 'gamma'?"),
        ("PP0.gamma = 0.9", "Did you mean 'PPO'?"),
        ("train_rl.algorithm = @sac", "Did you mean 'SAC'?"),
        ("train_rl.algorithm = @linear", "must be an algorithm"),
        ("train_rl.algorithm = @PPO()", "without brackets"),
        ("train_rl.algorithm = PPO", "needs an @ (@PPO)"),
        (
            "train_rl.algorithm = @TD3",
            "TD3 needs Box actions, and this environment has Discrete(2). Use @DQN",
        ),
        ("train_rl.env_name = 'Cartpole-v1'", "Did you mean 'CartPole-v1'?"),
        ("train_rl.env_name = CartPole-v1", "Text needs quotes ('CartPole-v1')"),
        ("train_rl.env_name = ‘CartPole-v1’", "straight quotes"),
        ("train_rl.env_name = 'nowhere:Maze-v0'", "no module 'nowhere'"),
        ("train_rl.env_class = 'support.envs:Wlk'", "Did you mean 'Walk'?"),
        ("train_rl.env_kwargs = {'render_mod': None}", "Did you mean 'render_mode'?"),
        (
            "train_rl.wrappers = [('gymnasium.wrappers:TimeLimit', {'max_steps': 5})]",
            "Did you mean 'max_episode_steps'?",
        ),
        ("train_rl.best_metric = 'eval/episode_reward'", "Did you mean 'eval/episode_return'?"),
        ("train_rl.normalize_rewards = 'False'", "True or False, without quotes"),
        ("train_rl.normalize_rewards = false", "Write False."),
        ("train_rl.total_steps = 1,000,000", "without commas: 1000000"),
        ("train_rl.total_steps = 10 ** 6", "no arithmetic"),
        ("train_rl.n_envs = 2.5", "a whole number"),
        ("train_rl.n_envs = 70000", "at most"),
        ("train_rl.device = 'gpu'", "auto, cpu, cuda"),
        ("train_rl.wrappers = ['gymnasium.wrappers:TimeLimit']", "'max_episode_steps'"),
        ("PPO.gamma = 1.5", "at most 1"),
        ("PPO.gamma = 0,99", "decimal point (0.99)"),
        ("PPO.gamma: 0.99", "Name.parameter = value"),
        ("PPO.activation = 'tahn'", "Did you mean 'tanh'?"),
        ("PPO.hidden_sizes = [64, 64\nPPO.gamma = 0.9", "brackets do not match"),
        ("PPO.hidden_sizes = 64", "a list"),
        ("PPO.use_sde = True", "only with Box actions"),
        ("PPO.learning_rate = @linear()", "needs a line linear.start = "),
        ("PPO.learning_rate = @linear", "write @linear()"),
        ("PPO.learning_rate = @linear(1e-3)", "takes no arguments"),
        ("PPO.gamma = %gama\ngamma = 0.9", "%gama is not defined. Did you mean 'gamma'?"),
        ("gamma = 0.9", "Did you mean 'PPO.gamma'?"),
        ("a = %a", "defined by itself"),
        ("rat/linear.start = 1\nPPO.learning_rate = @rate/linear()", "Did you mean 'rate'?"),
        ("include 'run.gin'", "include each other (run.gin -> run.gin)"),
        ("include 'ppo_acrobat.gin'", "Did you mean 'ppo_acrobot.gin'?"),
        ("import my_envs", "no module 'my_envs'"),
        ("DQN.buffer_size = 8\ntrain_rl.algorithm = @DQN", "at least batch_size"),
        ("DQN.buffer_size = 1e13\ntrain_rl.algorithm = @DQN", "DQN.storage = 'disk'"),
    ],
)
def test_a_mistake_is_told_with_its_line_before_anything_is_written(line, says, cli):
    Path("run.gin").write_text(BASE + line + "\n", "utf-8")
    status, out, err = cli(*RUN)
    assert (status, out) == (2, "") and err.startswith("error: run.gin:7: ") and says in err
    assert err.count("\n") <= 3 and os.listdir() == ["run.gin"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "No environment is chosen"),
        (["--config_file=rn.gin"], "Did you mean 'run.gin'?"),
        (["--config-file=run.gin"], "Did you mean '--config_file'?"),
        (["run.gin"], "Write --config_file=run.gin"),
        (["evalute"], "Did you mean 'evaluate'?"),
        ([*RUN, "--seed=x"], "a whole number is needed"),
        ([*RUN, "--train_batch_size=0"], "--train_batch_size: train_rl.n_envs must be"),
        ([*RUN, "--vec_env_class=SubprocVec"], "Did you mean 'SubprocVecEnv'?"),
        ([*RUN, "--episodes=3"], "a flag of evaluate, not of train"),
        ([*RUN, "--config=PPO.gamma"], "--config: cannot read"),
        ([*RUN, "--init_from=."], "holds no checkpoint"),
        ([RUN[0], "--output_dir=run.gin/x"], "is a file, not a folder"),
        (["evaluate", "--output_dir=out"], "holds no run"),
        (["export", "--output_dir=out"], "--to takes the name of a .onnx or .h file"),
    ],
)
def test_a_mistake_in_flags(arguments, says, cli):
    status, _, err = cli(*arguments)
    assert status == 2 and says in err and os.listdir() == ["run.gin"]


def test_help_is_short(cli):
    status, out, _ = cli("--help")
    assert status == 0 and "--config_file" in out and "logtostderr" not in out
    assert out.count("\n") < 50


def test_flags_win_over_bindings_which_win_over_later_files(cli):
    Path("later.gin").write_text(
        "train_rl.seed = 4\nPPO.gamma = 0.5\nPPO.n_steps = 1e1\ntrain_rl.n_envs = 5"
    )
    _, out, _ = cli(
        "check",
        "--gin_files=run.gin",
        "--config_file=later.gin",
        "--gin_bindings=PPO.gamma = 0.6",
        "--config=train_rl.n_envs = 6",
        "--num_env=3",
    )
    assert {
        "train_rl.seed = 4",
        "PPO.gamma = 0.6",
        "PPO.n_steps = 10",
        "train_rl.n_envs = 3",
    } <= set(out.splitlines())
    assert sorted(os.listdir()) == ["later.gin", "run.gin"]


@pytest.mark.parametrize("name", ALGORITHMS[1:])
def test_one_line_swaps_the_algorithm_with_one_warning(name, cli):
    env = "Pendulum-v1" if name in BOX_ONLY else "CartPole-v1"
    status, out, err = cli(
        "check",
        RUN[0],
        f"--config=train_rl.algorithm = @{name}",
        f"--config=train_rl.env_name = '{env}'",
    )
    assert status == 0 and f"{name}.gamma = 0.99" in out and "PPO" not in out
    assert err.count("no effect on this run: PPO.n_steps.") == 1


def test_a_new_folder_is_chosen_and_the_native_version_mentioned_once(cli):
    status, out, err = cli(RUN[0])
    (folder,) = Path("runs").iterdir()
    assert (
        status == 0 and f"tensorboard --logdir {folder}" in out and err.count("NativeVecEnv") == 1
    )
    assert [line.split()[:2] for line in out.splitlines() if "fps" in line] == [
        ["epoch", "1"],
        ["epoch", "2"],
    ]


USERS_MODULE = """
import gin, torch
from support.envs import Walk

@gin.configurable
class Maze{n}(Walk):
    def __init__(self, size=3):
        super().__init__(limit=size)

@gin.configurable
class Encoder{n}(torch.nn.Linear):
    def __init__(self, space, width=4):
        super().__init__(space.shape[0], width)
"""


def test_config_gin_repeats_the_run_from_anywhere(cli, tmp_path, monkeypatch):
    Path("my project").mkdir()
    Path("my project/mine.py").write_text(USERS_MODULE.format(n=1))
    Path("my project/a.gin").write_text(
        "include 'run.gin'\nimport mine\nsize = 5\nMaze1.size = %size\n"
        "train_rl.env_class = @Maze1\n"
        "PPO.encoder = @wide/Encoder1\nwide/Encoder1.width = 9\n"
        "PPO.clip_range = @clip/linear()\nclip/linear.start = 0.3\n"
    )
    assert cli("--config_file=my project/a.gin", "--output_dir=first", "--seed=3")[0] == 0
    text = Path("first/config.gin").read_text()
    assert (
        "first" not in text and "PPO.gamma = 0.99" in text and str(tmp_path / "my project") in text
    )
    monkeypatch.chdir("first")
    assert cli("--config_file=config.gin", "--output_dir=../second")[0] == 0
    assert metrics("../second") == metrics(".") and Path("../second/config.gin").read_text() == text
    assert json.loads(cli("evaluate", "--output_dir=.")[1])["mean_length"] <= 5
    status, _, err = cli("--output_dir=.", "--config=Maze1.size = 6")
    assert status == 2 and "Maze1.size = 6 (was 5)" in err


def test_a_run_started_from_python_can_be_repeated_from_its_config(cli):
    train(
        "first",
        algorithm=small(
            "DQN", learning_rate=trainer.linear(0.01), sampler=trainer.Prioritized(alpha=0.3)
        ),
    )
    assert cli("--config_file=first/config.gin", "--output_dir=second")[0] == 0
    assert metrics("second") == metrics("first")


def test_a_stored_run_is_finished_extended_or_protected(cli):
    cli(*RUN)
    before = contents("out")
    status, out, _ = cli(*RUN)
    assert status == 0 and "is finished" in out
    status, _, err = cli(
        *RUN, "--seed=1", "--config=PPO.hidden_sizes = [8]", "--config=PPO.ent_coef = 0.1"
    )
    assert status == 2 and "ent_coef" not in err
    assert "train_rl.seed = 1 (was 0)" in err and "PPO.hidden_sizes = [8] (was [64, 64])" in err
    assert "@A2C (was @PPO)" in cli(*RUN, "--config=train_rl.algorithm = @A2C")[2]
    with locked(Path("out")):
        assert "another trainer is running" in cli(*RUN, "--config=train_rl.n_epochs = 3")[2]
    assert contents("out") == before

    changes = [
        "--config=train_rl.n_epochs = 3",
        "--config=PPO.learning_rate = 1e-4",
        "--vec_env_class=ThreadedVecEnv",
    ]
    status, _, err = cli(*RUN, *changes)
    assert (
        status == 0
        and "PPO.learning_rate = 0.0001 (was 0.0003)" in err
        and "new episodes" not in err
    )
    assert [row["epoch"] for row in metrics("out")] == [1, 2, 3]


@pytest.mark.parametrize("name", ["config.gin", "metrics.jsonl", "events.out.tfevents.1.host"])
def test_someone_elses_files_are_never_overwritten(name, cli):
    Path("out").mkdir()
    Path("out", name).write_text("theirs")
    status, _, err = cli(*RUN)
    assert status == 2 and name in err and os.listdir("out") == [name]


def test_evaluate_prints_one_json_object_and_films(cli):
    pytest.importorskip("pygame")
    cli(*RUN)
    before = contents("out")
    result = json.loads(
        cli(
            "evaluate", "--output_dir=out", "--episodes=5", "--checkpoint=best", "--video=a b/v.gif"
        )[1]
    )
    assert list(result) == ["mean_return", "std_return", "mean_length", "returns", "info"]
    assert len(result["returns"]) == 5 and result["mean_return"] == pytest.approx(
        np.mean(result["returns"])
    )
    assert Image.open("a b/v.gif").size == (600, 400) and contents("out") == before
    shorter = "--config=train_rl.eval_env_kwargs = {'max_episode_steps': 3}"
    assert (
        json.loads(cli("evaluate", "--output_dir=out", shorter, "--video=v.mp4")[1])["mean_length"]
        == 3
    )
    assert b"ftyp" in Path("v.mp4").read_bytes()[:12]


def test_export_includes_normalisation_and_scaling_and_lists_wrappers(cli):
    bindings = [
        "env_name = 'Pendulum-v1'",
        "normalize_observations = True",
        "wrappers = [@FrameStack]",
        "algorithm = @SAC",
    ]
    cli(*RUN, *(f"--config=train_rl.{line}" for line in bindings))
    status, _, err = cli("export", "--output_dir=out", "--to=p.onnx")
    assert status == 0 and "apply them yourself: FrameStack" in err
    session, policy = session_of("p.onnx"), trainer.load_policy("out")
    observations = np.random.default_rng(0).normal(0, 3, (7, 4, 3)).astype("f")
    (actions,) = session.run(["action"], {"observation": observations})
    np.testing.assert_allclose(actions, [policy.act(obs) for obs in observations], atol=1e-5)
    assert session.get_modelmeta().custom_metadata_map["wrappers_not_included"] == '["FrameStack"]'
    assert b"site-packages" not in Path("p.onnx").read_bytes()


def test_an_environment_named_by_id_keeps_its_bindings(cli):
    registration = "\nimport gymnasium\ngymnasium.register('Maze2-v0', 'mine2:Maze2')"
    Path("mine2.py").write_text(USERS_MODULE.format(n=2) + registration)
    chosen = (*RUN, "--config=import mine2\ntrain_rl.env_name = 'Maze2-v0'")
    assert cli(*chosen)[0] == 0
    assert "Maze2.size = 9 (was 3)" in cli(*chosen, "--config=Maze2.size = 9")[2]
    overridden = "--config=Maze2.size = 9\ntrain_rl.env_kwargs = {'size': 4}"
    assert "no effect on this run: Maze2.size" in cli("check", RUN[0], chosen[2], overridden)[2]


def test_what_config_gin_cannot_hold_is_never_silently_dropped(cli):
    train("out", wrappers=[lambda env: env])
    status, _, err = cli("evaluate", "--output_dir=out")
    assert status == 2 and "train_rl.wrappers = [<" in err
    assert cli("evaluate", "--output_dir=out", "--config=train_rl.wrappers = []")[0] == 0
    status, _, err = cli("export", "--output_dir=out", "--to=p.onnx")
    assert status == 0 and "<lambda>" in err


def test_a_function_that_gin_names_is_stored_by_that_name(cli):
    Path("making.py").write_text(
        "import gymnasium\ndef pole(): return gymnasium.make('CartPole-v1')"
    )
    named = "--config=train_rl.env_name = None\ntrain_rl.env_class = 'making:pole'"
    assert cli(*RUN, named)[0] == 0
    assert cli("evaluate", "--output_dir=out", "--episodes=1")[0] == 0
    now = {"train_rl.env_class": "'making:pole'"}
    assert not setting_changes({"train_rl.env_class": "<pole>"}, now, bool)
    assert setting_changes({"train_rl.env_class": "<cart>"}, now, bool)
    assert setting_changes({"train_rl.env_class": "'other:pole'"}, now, bool)


def test_a_metric_that_never_comes_and_a_stretched_epsilon_are_announced(cli):
    dqn = "--config=train_rl.algorithm = @DQN\ntrain_rl.best_metric = 'los/q'"
    assert "no metric 'los/q' so far. Did you mean 'loss/q'?" in cli(*RUN, dqn)[2]
    assert "stretch" in cli(*RUN, dqn, "--config=train_rl.n_epochs = 3")[2]


def test_slips_in_python_are_config_errors(tmp_path):
    with pytest.raises(trainer.ConfigError, match="Did you mean 'total_steps'"):
        train(tmp_path, total_step=4)
    with pytest.raises(trainer.ConfigError, match=r"a function of \(step, total_steps\)"):
        train(tmp_path, algorithm=small("PPO", learning_rate=lambda progress: progress))


def test_gin_can_be_parsed_straight_after_importing_the_package():
    script = """import gin, sys, trainer
assert "torch" not in sys.modules
gin.parse_config("include 'sac_pendulum.gin'")
print(gin.query_parameter("SAC.learning_rate"), gin.query_parameter("train_rl.env_name"))"""
    out = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert out == "0.001 Pendulum-v1\n"
