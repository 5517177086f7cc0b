"""`sweep`, through the command line."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from support.runs import contents, metrics, start, survivors
from support.systems import needs_posix
from trainer.experiments.jobs.job import ALL_THREADS
from trainer.experiments.jobs.local_pool import LocalPool
from trainer.experiments.report.comparison import compare
from trainer.storage.folder import written_settings
from trainer.system.machine import usable_cores


def runs(tmp_path):
    """By label."""
    return {path.name.rpartition("_")[0]: path for path in (tmp_path / "out").glob("*seed=*")}


def stored(folder):
    return {
        path: data
        for path, data in contents(folder).items()
        if "seed=" in str(path) and path.suffix != ".log"
    }


def test_each_run_equals_the_same_run_alone(command, cli, config, tmp_path):
    """The wide network takes several threads when it runs alone."""
    grid = "--grid=PPO.hidden_sizes=[[8], [400, 400]]", "--grid=PPO.activation=['relu']"
    status, out, err = command("sweep", config, "--seeds=0,5", *grid)
    assert status == 0 and "[4/4]" in out and ("several threads" in err) == (usable_cores() > 1)
    found = runs(tmp_path)
    assert len({str(metrics(path)) for path in found.values()}) == len(found) == 4
    alone = "--config=PPO.hidden_sizes=[400, 400]", "--config=PPO.activation='relu'", "--seed=5"
    assert cli(config, *alone, "--output_dir=alone")[0] == 0
    swept = found["hidden_sizes=400_400,activation=relu,seed=5"]
    assert metrics(swept) == metrics("alone")
    assert (swept / "config.gin").read_text() == (tmp_path / "alone/config.gin").read_text()


def test_a_sweep_compiles_each_runs_environment(command, config, tmp_path):
    flags = "--vec_env_class=NativeVecEnv", "--grid=Guess.score=[1, 2.5]", "--seeds=0"
    assert command("sweep", config, *flags, "--config=train_rl.eval_every = 0")[0] == 0
    scores = [metrics(path)[-1]["train/info/score"] for path in runs(tmp_path).values()]
    assert sorted(scores) == [1, 2.5]


def test_a_run_gives_up_threads_that_change_nothing(command, cli, config, _server, monkeypatch):
    monkeypatch.setattr(_server, "cores", 2)
    wide = "--config=PPO.hidden_sizes = [256, 256]"
    assert command("sweep", config, wide, "--seeds=0,1")[0] == 0
    assert cli(config, wide, "--output_dir=alone")[0] == 0
    (swept,) = Path("out").glob("seed=0*")
    assert written_settings(swept)["train_rl.num_threads"] == "1"
    assert metrics(swept) == metrics("alone")


def test_references_scopes_and_awkward_text(command, config, tmp_path):
    status, _, err = command(
        "sweep",
        config,
        "--grid=PPO.learning_rate=[1e-3, @fall/linear()]",
        "--config=fall/linear.start = 0.01",
        "--grid=Guess.note=['../../x', '..\\\\..\\\\x']",
    )
    assert status == 0 and "no effect" not in err
    settings = [written_settings(path) for path in (tmp_path / "out").glob("*seed=*")]
    assert len({(s["PPO.learning_rate"], s["Guess.note"]) for s in settings}) == 4
    assert {path.name for path in tmp_path.iterdir()} == {"out", "project"}


def test_a_changed_sweep_neither_mixes_nor_loses_runs(command, config, tmp_path):
    out = tmp_path / "out"
    assert command("sweep", config)[0] == 0
    first, before = runs(tmp_path)["seed=0"], stored(out)

    # The default gamma is the run that is there, on whatever backend.
    grid = "--grid=PPO.gamma=[0.5, 0.99]"
    said = command("sweep", config, grid, "--vec_env_class=ThreadedVecEnv")[1]
    assert "1 finished earlier" in said and set(runs(tmp_path)) == {"seed=0", "gamma=0.5,seed=0"}

    said = command("sweep", config, "--config=PPO.ent_coef = 0.1")[1]
    assert "no part of this sweep (2)" in said and len(list(out.glob("*seed=*"))) == 3
    assert before.items() <= stored(out).items()

    assert command("sweep", config, "--config=train_rl.total_steps = 128")[0] == 0
    assert len(metrics(first)) == 4 and len(list(out.glob("*seed=*"))) == 3
    assert command("sweep", config)[0] == 0  # whose name the longer run now has
    assert len(metrics(first)) == 4 and len(list(out.glob("*seed=*"))) == 4


def test_runs_from_before_a_setting_existed_count_as_having_its_default(command, config, tmp_path):
    assert command("sweep", config)[0] == 0
    path = runs(tmp_path)["seed=0"] / "config.gin"
    later = r".*\.(optimizer_class|optimizer_kwargs|head_class|info_keys|init_parts) = .*\n"
    path.write_text(re.sub(later, "", path.read_text()))

    said = command("sweep", config, "--seeds=0,1", "--grid=PPO.gamma=[0.99]")[1]
    assert "2 runs" in said and "1 finished earlier" in said
    (group,) = compare([str(tmp_path / "out")]).tasks[0].groups
    assert group.seeds == ["0", "1"]

    status, said, _ = command("sweep", config, "--config=PPO.optimizer_class = 'torch.optim:SGD'")
    assert status == 0 and "finished earlier" not in said


def test_a_run_with_a_schedule_is_not_stretched(command, config, tmp_path):
    schedule = "--config=PPO.learning_rate = @linear()", "--config=linear.start = 0.01"
    for steps in (32, 64):
        assert command("sweep", config, *schedule, f"--config=train_rl.total_steps={steps}")[0] == 0
    assert sorted(len(metrics(path)) for path in (tmp_path / "out").glob("*seed=*")) == [1, 2]


def test_a_network_that_only_building_calls_is_part_of_the_run(command, config, tmp_path):
    (tmp_path / "project/nets.py").write_text(
        "import gin, torch\n"
        "@gin.configurable\n"
        "class Inner(torch.nn.Linear):\n"
        "    def __init__(self, width=1): super().__init__(2, width)\n"
        "def encoder(space): return Inner()\n"
        "gin.external_configurable(encoder)\n"
    )
    flags = "--config=import nets", "--config=PPO.encoder = @encoder", "--grid=Inner.width=[2, 3]"
    assert command("sweep", config, *flags)[0] == 0
    assert "2 finished earlier" in command("sweep", config, *flags)[1]


@needs_posix
def test_failed_runs_are_reported_and_stop_no_other(command, config, tmp_path):
    status, out, err = command("sweep", config, "--grid=Guess.fault=['raise', 'die', None]")
    assert status == 1 and "2 of 3 runs failed" in err and "SIGKILL" in err
    assert "FAILED. KeyError: 'the gripper fell off'" in out and "lab.py" in err
    assert "gripper" in (runs(tmp_path)["fault=raise,seed=0"] / "train.log").read_text()
    assert len(metrics(runs(tmp_path)["fault=None,seed=0"])) == 3


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--grid=PPO.gamma=[0.9, 7]"], "That is with PPO.gamma = 7"),
        (["--grid=PPO.gamma=[0.9, 7]", "--index=0"], "That is with PPO.gamma = 7"),
        (["--grid=PPO.gama=[0.9]"], "Did you mean 'gamma'"),
        (["--grid=train_rl.algorithm=[@PPO, @TD3]"], "That is with train_rl.algorithm = @TD3"),
        (["--grid=SAC.tau=[0.1, 0.2]"], "SAC.tau has no effect"),
        (["--grid=SAC.tau=[0.1, 0.2]", "--index=1"], "SAC.tau has no effect"),
        (["--seeds=0,1", "--index=2"], "0 to 1"),
        (["--seeds=0,1", "--seed=2"], "not both"),
        (["--jobs=0"], "at least 1"),
        (["--output_dir="], "Give the folder"),
    ],
)
def test_a_mistake_anywhere_starts_no_run(flags, says, command, config, tmp_path):
    status, _, err = command("sweep", config, *flags)
    assert status == 2 and says in err and not (tmp_path / "out").exists()


def test_what_a_callback_leaves_to_the_end_of_the_process_is_done(command, config, tmp_path):
    (tmp_path / "project/notes.py").write_text(
        "import atexit\n"
        "files = []\n"
        "def write(run):\n"
        "    files.append(open(run.output_dir / 'notes', 'a'))\n"
        "    files[-1].write('x')\n"
        "    atexit.register((run.output_dir / 'closed').touch)\n"
    )
    assert command("sweep", config, "--config=train_rl.callbacks = ['notes:write']")[0] == 0
    folder = runs(tmp_path)["seed=0"]
    assert (folder / "notes").read_text() == "xxx" and (folder / "closed").exists()


def test_recordings_are_refused_because_runs_would_share_them(command, config, tmp_path):
    status, _, err = command(
        "sweep", config, f"--config=train_rl.trajectory_dump_dir='{tmp_path}/d'"
    )
    assert status == 2 and "cannot share" in err


def test_one_job_of_an_array_leaves_a_plan_and_a_folder_that_training_refuses(command, cli, config):
    """The second grid has an effect only beside the other algorithm."""
    grid = "--grid=train_rl.algorithm=[@PPO, @A2C]", "--grid=A2C.gamma=[0.5, 0.6]"
    assert command("sweep", config, *grid, "--index=1")[0] == 0
    err = cli("report", "out", "--to=t.csv")[2]
    assert "3 of the runs planned" in err and "algorithm=PPO,gamma=0.5,seed=0" in err
    assert "algorithm=PPO,gamma=0.6" not in err
    status, _, err = cli(config, "--output_dir=out")
    assert status == 2 and "of a sweep or a study" in err and not Path("out/config.gin").exists()


def test_runs_share_the_cores_by_their_threads():
    pool = LocalPool.__new__(LocalPool)
    pool.limit, pool.cores, pool._running = None, 12, {"other": 8}
    fits = [pool.has_room(n) for n in (1, 4, 5, ALL_THREADS)]
    assert fits == [True, True, False, False]
    pool._running = {}
    assert pool.has_room(64)


@needs_posix
def test_array_jobs_signals_and_a_rerun_add_up_to_the_same_runs(command, config, tmp_path):
    gate, out = tmp_path / "gate", tmp_path / "out"
    flags = config, "--seeds=0-3", f"--config=Guess.gate = '{gate}'"
    assert command("sweep", *flags)[0] == 0
    expected = {path.name: metrics(path) for path in out.glob("*seed=*")}
    shutil.rmtree(out)

    gate.touch()
    flags += ("--vec_env_class=SubprocVecEnv", "--config=SubprocVecEnv.n_workers = 1")
    slow = *flags, "--config=train_rl.checkpoint_every = 100", f"--output_dir={out}"

    def interrupt(processes, waiting):
        """Signal each while `waiting` runs stand at the gate, in their third epoch."""
        while len(list(tmp_path.glob("gate-*"))) < waiting:
            assert all(process.poll() is None for process, _, _ in processes)
            time.sleep(0.05)
        for process, send, number in processes:
            send(process.pid, number)
        time.sleep(1)
        for path in tmp_path.glob("gate*"):
            path.unlink()
        for process, _, number in processes:
            said, err = process.communicate(timeout=60)
            assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
            assert ("Stopped and saved" in said) == (number != signal.SIGKILL) and err == ""
            assert survivors(process) == []

    processes = [
        (start("sweep", *slow, "--jobs=2"), os.killpg, signal.SIGINT),
        (start("sweep", *slow, "--index=2"), os.kill, signal.SIGTERM),
        (start("sweep", *slow, "--index=3"), os.kill, signal.SIGKILL),
    ]
    interrupt(processes, waiting=4)
    assert len(list(out.glob("*/checkpoints/epoch-000002+*"))) == 4
    assert command("sweep", *flags[:3])[0] == 0
    assert {path.name: metrics(path) for path in out.glob("*seed=*")} == expected
