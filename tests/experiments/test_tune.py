"""`tune`, through the command line, on objectives whose answers are known."""

import signal
import sys
import time

import numpy as np
import optuna
import pytest
from optuna.storages import JournalStorage, journal

import trainer
from support.runs import metrics, start, survivors
from support.systems import needs_posix
from trainer.config import registry
from trainer.config.setting_types import convert
from trainer.experiments.jobs.job import Description
from trainer.experiments.report.comparison import compare
from trainer.experiments.tune import search_space
from trainer.experiments.tune.default_spaces import NORMALIZATION, default_space
from trainer.experiments.tune.study import Study
from trainer.storage.folder import written_settings

SCORE = "--config=train_rl.best_metric = 'eval/info/score'", "--config=train_rl.total_steps = 32"
QUICK = "--config=tune.finalists = 1", "--config=tune.final_seeds = 1"


def trials(folder):
    storage = JournalStorage(journal.JournalFileBackend(str(folder / "study.log")))
    return optuna.load_study(study_name=None, storage=storage).trials


def space(text):
    return f"--config=tune.space = {text}"


@pytest.mark.parametrize(("mode", "best"), [("max", "3"), ("min", "-1")])
def test_it_follows_the_metric_and_the_mode(mode, best, command, config, tmp_path):
    flags = space("{'Guess.score': [2, -1, 3]}"), f"--config=train_rl.best_mode = '{mode}'"
    status, out, _ = command("tune", config, *SCORE, *QUICK, *flags, "--trials=9")
    assert status == 0 and "Every combination" in out and len(trials(tmp_path / "out")) == 3
    assert f"\nGuess.score = {best}\n" in (tmp_path / "out/best.gin").read_text()


def test_fresh_seeds_overrule_a_lucky_trial_and_best_gin_runs_alone(command, cli, config, tmp_path):
    (tmp_path / "project/luck.py").write_text(
        "import gin\n"
        "@gin.configurable\n"
        "def judge(run, skill=0):\n"
        "    lucky = skill == 1 and gin.query_parameter('train_rl.seed') == 7\n"
        "    run.log('my/score', skill + 10 * lucky)\n"
    )
    flags = [
        "import luck",
        "train_rl.callbacks = [@judge]",
        "train_rl.best_metric = 'my/score'",
        "tune.space = {'judge.skill': ('int', 1, 2), 'PPO.hidden_sizes': [[4, 4]]}",
        "tune.final_seeds = 2",
    ]
    status, out, _ = command("tune", config, "--seed=7", *(f"--config={f}" for f in flags))
    assert status == 0 and "11 in the search, 1 on the fresh seeds" in out
    seeds = sorted(written_settings(p)["train_rl.seed"] for p in tmp_path.glob("out/finals/trial*"))
    assert seeds == ["8", "8", "9", "9"]

    assert cli("--config_file=out/best.gin", "--output_dir=alone")[0] == 0
    alone = written_settings(tmp_path / "alone")
    assert (alone["train_rl.seed"], alone["train_rl.num_threads"]) == ("7", "None")
    assert metrics("alone") in [metrics(path) for path in tmp_path.glob("out/trials/*")]
    assert metrics("alone")[-1]["my/score"] == 2


@needs_posix
def test_a_poor_trial_is_stopped_after_its_evaluations(command, config, tmp_path):
    """The second trial scores lower, and waits in its third epoch for a signal."""
    (tmp_path / "project/fading.py").write_text(
        "import signal, time\n"
        "def judge(run):\n"
        "    is_second = 'trial=0001' in run.output_dir.name\n"
        "    run.log('eval/mine', -is_second)\n"
        "    for _ in range(3000 * (is_second and run.epoch == 3)):\n"
        "        time.sleep(0 if signal.getsignal(signal.SIGTERM).__self__.number else 0.01)\n"
    )
    flags = [
        "train_rl.callbacks = ['fading:judge']",
        "train_rl.best_metric = 'eval/mine'",
        "train_rl.total_steps = 160",
        "tune.startup_trials = 1",
    ]
    flags = [*(f"--config={flag}" for flag in flags), *QUICK, "--trials=3", "--jobs=1"]
    assert command("tune", config, *flags)[0] == 0
    states = [trial.state.name for trial in trials(tmp_path / "out")]
    assert states == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert len(metrics(tmp_path / "out/trials/trial=0001,seed=0")) < 5


@pytest.mark.parametrize(
    ("maximize", "prune", "share", "pruned"),
    [
        (True, True, 0.26, True),
        (False, True, 0.26, False),
        (True, False, 0.26, False),
        (True, True, 0.2, False),
    ],
)
def test_pruning_compares_evaluations_at_nearly_equal_steps(
    maximize, prune, share, pruned, tmp_path
):
    options = search_space.TuneSettings(prune=prune, startup_trials=1)
    study = Study(tmp_path, search_space.read_space({"A.x": [1, 2]}, ""), options, {}, 0, maximize)
    study.report(study.ask().number, [(0.1, 5.0), (0.25, 5.0), (1.0, 9.0)])
    study.complete(0, 9.0)
    assert study.report(study.ask().number, [(0.11, 4.0), (share, 4.0)]) == pruned


@needs_posix
def test_a_killed_study_resumes_without_repeats(command, config, tmp_path):
    out, gate = tmp_path / "out", tmp_path / "gate"
    flags = config, SCORE[0], *QUICK, space("{'Guess.score': ('uniform', 0, 1)}")
    flags += (f"--config=Guess.gate = '{gate}'",)
    gate.touch()
    process = start("tune", *flags, f"--output_dir={out}", "--trials=4", "--jobs=2")
    while len(list(tmp_path.glob("gate-*"))) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    assert "another trainer" in command("tune", *flags)[2]
    process.send_signal(signal.SIGKILL)
    process.wait()
    gate.unlink()
    process.communicate(timeout=60)
    assert survivors(process) == []
    before = [trial.params for trial in trials(out)]
    with (out / "study.log").open("a") as file:
        file.write('{"op_code": 4, "wor')
    (out / "study.log.lock").touch()

    for count in (3, 4):
        assert command("tune", *flags, f"--trials={count}")[0] == 0
        assert [trial.state.name for trial in trials(out)] == ["COMPLETE"] * count
    assert [trial.params for trial in trials(out)][:2] == before
    assert len({trial.value for trial in trials(out)}) == 4

    status, _, err = command("tune", *flags, "--config=PPO.gamma = 0.5")
    assert status == 2 and "PPO.gamma = 0.5 (was 0.99)" in err
    (out / "study.log").unlink()  # New trials would take the old ones' folders for their own.
    assert "no study.log" in command("tune", *flags)[2]


def test_failed_trials_do_not_end_the_search(command, config):
    flags = config, *SCORE, *QUICK, space("{'Guess.fault': ['raise', None]}")
    status, out, _ = command("tune", *flags)
    assert status == 0 and "1 complete, 0 pruned, 1 failed" in out and "gripper" in out


def test_a_failed_trial_is_tried_again_and_a_loss_to_the_start_is_told(
    command, cli, config, tmp_path
):
    (tmp_path / "project/flaky.py").write_text(
        "import gin, pathlib\n"
        "@gin.configurable\n"
        "def judge(run, skill=5):\n"
        f"    broken = skill == 2 and not pathlib.Path('{tmp_path}/mended').exists()\n"
        "    run.log('my/score', float('nan') if broken and run.epoch == 3 else skill)\n"
    )
    flags = "import flaky", "train_rl.callbacks = [@judge]", "train_rl.best_metric = 'my/score'"
    flags = config, *(f"--config={f}" for f in flags), *QUICK, space("{'judge.skill': [1, 2]}")
    assert "1 complete, 0 pruned, 1 failed" in command("tune", *flags, "--trials=2")[1]
    (tmp_path / "mended").touch()
    out = command("tune", *flags, "--trials=2")[1]
    best = (tmp_path / "out/best.gin").read_text()
    assert "2 complete, 0 pruned, 0 failed" in out and "judge.skill = 2\n" in best
    assert all("WORSE than the starting config, which has 5" in text for text in (out, best))
    assert "of a sweep or a study" in cli(config, "--output_dir=out")[2]


def test_an_algorithm_of_the_users_has_the_default_space_of_its_base(command, config, tmp_path):
    (tmp_path / "project/mine.py").write_text(
        "import gin, trainer\n@gin.configurable\nclass Mine(trainer.A2C): pass\n"
    )
    (tmp_path / "more.gin").write_text(
        "import mine\ntrain_rl.algorithm = @Mine\n"
        "Mine.learning_rate = @linear()\nlinear.start = 0.1"
    )
    flags = "--config_file=more.gin", "--config=Mine.gamma = 0.5"
    assert command("tune", config, *flags, *QUICK, "--trials=1")[0] == 0
    expected = {"linear.start", "Mine.n_steps", "Mine.ent_coef", "Mine.gae_lambda"}
    expected |= set(NORMALIZATION)
    assert set(trials(tmp_path / "out")[0].params) == expected


def test_offline_with_no_environment_through_to_a_report(command, cli, tmp_path):
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(400, 2))
    ends = np.arange(400) % 10 == 9
    np.savez("d.npz", observations=seen, actions=np.tanh(seen), rewards=seen[:, 0], terminals=ends)
    flags = [f"dataset = '{tmp_path}/d.npz'", "algorithm = @BC", "total_steps = 20"]
    flags = [f"--config=train_rl.{flag}" for flag in (*flags, "steps_per_epoch = 10")]
    status, out, _ = command("tune", *flags, "--config=BC.hidden_sizes=[8]", *QUICK, "--trials=2")
    found = trials(tmp_path / "out")
    assert status == 0 and "lowest loss/held_out" in out
    assert f"The best is trial {min(found, key=lambda trial: trial.value).number}" in out
    assert set(found[0].params) == {"BC.learning_rate", "BC.batch_size", NORMALIZATION[0]}
    (task,), notes = compare([str(tmp_path / "out/trials")])
    assert (task.name.endswith("d.npz'"), task.unit, notes) == (True, "gradient steps", [])
    assert [group.iqm for group in task.groups] == sorted(trial.value for trial in found)


def test_a_curiosity_bonus_is_searched_beside_the_algorithm(command, config, tmp_path):
    flags = "--config=train_rl.curiosity = @RND", "--config=train_rl.total_steps = 32"
    assert command("tune", config, *flags, *QUICK, "--trials=1")[0] == 0
    (trial,) = trials(tmp_path / "out")
    assert {name for name in trial.params if name[:4] != "PPO."} == {
        *NORMALIZATION,
        "RND.scale",
        "RND.learning_rate",
    }
    assert f"RND.scale = {trial.params['RND.scale']}\n" in (tmp_path / "out/best.gin").read_text()


def test_a_study_that_began_without_normalisation_resumes(command, config, tmp_path, monkeypatch):
    flags = config, "--config=train_rl.total_steps = 32", *QUICK
    with monkeypatch.context() as patch:
        patch.setattr("trainer.experiments.tune.default_spaces._normalization", lambda _: [])
        assert command("tune", *flags, "--trials=1")[0] == 0
    assert command("tune", *flags, "--trials=2")[0] == 0
    first, second = trials(tmp_path / "out")
    assert set(first.params) == set(second.params) and not set(NORMALIZATION) & set(first.params)


def classes_of(base):
    found = (getattr(trainer, name) for name in trainer.__all__)
    return [
        one
        for one in found
        if isinstance(one, type)
        and base in (parent.__name__ for parent in one.__mro__)
        and registry.configurable_of(one)
    ]


@pytest.mark.parametrize("algorithm", classes_of("Algorithm"), ids=lambda one: one.__name__)
def test_every_default_space_holds_valid_values(algorithm):
    name, parameters = algorithm.__name__, registry.parameters(registry.configurable_of(algorithm))
    settings = {f"{name}.{parameter}": "0" for parameter in parameters}
    settings |= {"train_rl.algorithm": f"@{name}", "train_rl.n_envs": "8"}
    settings["train_rl.steps_per_epoch"] = "16000"
    found = Description(
        settings, [], [], [], {"algorithm": [c.__name__ for c in algorithm.__mro__]}
    )
    dimensions = search_space.read_space(default_space(found, 10**6, ()), "")
    assert len(dimensions) >= 2
    for dimension in dimensions:
        for value in dimension.values:
            convert(value, parameters[dimension.setting.parameter].annotation, name)


def test_the_sampler_learns_from_earlier_trials(tmp_path):
    """Random draws would lie 0.29 from the peak on average."""
    dimensions = search_space.read_space({"A.x": ("uniform", 0, 1)}, "")
    for _ in range(30):  # opened anew each time, as after a restart
        study = Study(tmp_path, dimensions, search_space.TuneSettings(), {}, 0, maximize=False)
        trial = study.ask()
        study.complete(trial.number, abs(trial.params["A.x"] - 0.3))
    assert sum(trial.value for trial in study.trials()[15:]) / 15 < 0.15
    assert len({trial.params["A.x"] for trial in study.trials()}) == 30


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        (space("{'PPO.gamma': (0.9, 0.99)}"), "a list of choices, or a range"),
        (space("{'PPO.gamma': ('log', 0, 1)}"), "above 0"),
        (space("{'PPO.gamma': ('uniform', 1, 0)}"), "the lower one first"),
        (space("{'PPO.gamma': ('uniform', 0, 2)}"), "at most 1"),
        (space("{'PPO.gama': [0.9]}"), "Did you mean 'gamma'"),
        (space("{'SAC.tau': [0.1, 0.2]}"), "no effect"),
        (space("{'a b': [1]}"), "is not a setting"),
        (space("[1]"), "--config: tune.space must be a dict"),
        ("--config=tune.finalist = 1", "Did you mean 'finalists'"),
        ("--config=train_rl.eval_every = 0", "turns evaluation off"),
        ("--trials=0", "--trials must be"),
    ],
)
def test_a_mistake_starts_no_trial(flag, says, command, config, tmp_path):
    status, _, err = command("tune", config, flag)
    assert status == 2 and says in err and not (tmp_path / "out").exists()


def test_a_metric_that_never_comes_ends_the_search(command, config):
    status, _, err = command("tune", config, "--config=train_rl.best_metric = 'eval/info/scor'")
    assert status == 2 and "Did you mean 'eval/info/score'" in err


def test_a_missing_extra_gives_its_install_command(command, config, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "rl-trainer[tune]" in command("tune", config)[2]
