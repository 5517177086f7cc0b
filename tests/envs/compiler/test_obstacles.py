"""What the user is told: obstacles before the run, failures during it, and `check`'s verdict."""

import dataclasses
import textwrap
from pathlib import Path

import numpy as np
import pytest

import trainer
from support.compiled import factory_of, module_from, play_both
from trainer.envs.compiler import checking
from trainer.envs.compiler.translator import numbers
from trainer.envs.vector.group import EnvError

pytestmark = pytest.mark.usefixtures("unoptimized")

SOURCE = """\
import functools, math, random, time
import gymnasium as gym
import numpy as np
SHARED, RATE, zeros = [0], 1, functools.cache(lambda n: np.zeros(n))
MAP = np.array([['.', '#'], ['#', '.']])
class Env(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.big, self.table = 0, 1, np.ones(3)
        {reset}
        return [0.0], {{}}

    def step(self, action):
        self.t += 1
        x = 0.0
{step}
        return [x], 1.0, self.t == {length}, False, {{}}
"""
RESET_LINE, STEP_LINE = 13, 19


def source_with(step, reset="pass", length=5):
    return SOURCE.format(step=textwrap.indent(step, " " * 8), reset=reset, length=length)


def started(folder, *parts, **named):
    module = module_from(folder, source_with(*parts, **named))
    envs = trainer.NativeVecEnv(factory_of(module.Env), 2)
    envs.reset(0)
    return envs, module


def play(envs, steps):
    for _ in range(steps):
        envs.step(np.zeros(envs.n_envs, int))


OBSTACLES = {
    "x += random.random()": "Draw from self.np_random",
    "x += np.random.default_rng().random()": "a generator that has no seed",
    "x += np.random.normal()": "`np.random.normal` is not compiled. Draw from self.np_random",
    "self.now = time.time()": "Count steps instead",
    "open('log').write('a')": "Read files in __init__",
    "SHARED[0] += 1": "not the environment's own",
    "Env.count = self.t": "not the environment's own",
    "x += np.fft.fft(self.table)[0].real": "`np.fft.fft` is not compiled",
    "x += self.np_random.zipf(2)": "Build it from",
    "zeros(1)[0] += 1": "Take the decorator off",
    "self.name = f'step {self.t}'": "Keep the numbers",
    "x += np.any(MAP[action] == '#')": "take them one at a time",
    "x += MAP[[0, action]].size": "take them one at a time",
    "x += [lambda: i for i in range(2)][0]()": "Make their results",
    "self.half = self.table.astype(np.float16)": "float16",
}


def test_every_obstacle_is_listed_with_its_line_and_a_remedy(cli):
    Path("blocked.py").write_text(source_with("\n".join(OBSTACLES)))
    config = "--config=train_rl.env_class = 'blocked:Env'", "--config=train_rl.eval_every = 0"
    status, _, err = cli(*config, "--vec_env_class=NativeVecEnv", "--output_dir=out")
    assert status == 2 and "Traceback" not in err and "SubprocVecEnv" in err
    lines = err.splitlines()
    for number, (code, remedy) in enumerate(OBSTACLES.items(), STEP_LINE):
        (place,) = (i for i, x in enumerate(lines) if x.endswith(f"blocked.py:{number}: {code}"))
        assert remedy in lines[place + 1]


@pytest.mark.parametrize(
    ("backend", "step", "expected"),
    [
        ("SubprocVecEnv", "pass", "step and reset would compile"),
        ("DummyVecEnv", "x = random.random()", f"checked.py:{STEP_LINE}: x = random.random()"),
        ("NativeVecEnv", "pass", "step and reset compiled"),
    ],
)
def test_check_says_whether_it_compiles(backend, step, expected, cli):
    Path("checked.py").write_text(source_with(step))
    settings = "env_class = 'checked:Env'", "accelerate = False", "eval_every = 0", "n_envs = 1"
    config = [f"--config=train_rl.{x}" for x in settings] + ["--config=PPO.n_steps = 64"]
    status, out, _ = cli("check", *config, f"--vec_env_class={backend}")
    assert status == 0 and expected in out


def test_a_branch_that_a_constant_rules_out_need_not_compile(tmp_path):
    envs, _ = started(tmp_path, "if self.render_mode == 'human': time.sleep(1)")
    assert envs.program.module.notes == []


def test_a_print_is_left_out_and_named(tmp_path, caplog):
    started(tmp_path, "print(self.t)")
    assert f".py:{STEP_LINE}: compiled code prints and logs nothing" in caplog.text


def test_a_reset_that_cannot_compile_stays_in_python(tmp_path, caplog):
    reset = "self.table = np.fft.fft(self.np_random.random(5)).real"
    module = module_from(tmp_path, source_with("x = self.table[self.t - 1]", reset))
    assert play_both(factory_of(module.Env), 200).program.module.subject == "step"
    assert "reset stays in Python" in caplog.text and f".py:{RESET_LINE}" in caplog.text


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("x = self.table[self.t]", "IndexError: index 3 is out of"),
        ("x = [1, 2, 3][-self.t - 1]", "IndexError"),
        ("x = {1: 1, 2: 2}[self.t]", "KeyError"),
        ("x = 1 / (3 - self.t)", "ZeroDivisionError"),
        ("assert self.t < 3, 'too late'", "AssertionError: too late"),
        ("if self.t == 3: raise ValueError('empty tank')", "ValueError: empty tank"),
        ("self.big *= 2**30", "more than 64 bits"),
    ],
)
def test_a_failure_names_the_users_line(step, message, tmp_path):
    envs, module = started(tmp_path, step)
    play(envs, 2)
    with pytest.raises(EnvError) as raised:
        play(envs, 1)
    assert f'File "{module.__file__}", line {STEP_LINE}\n    {step}' in str(raised.value)
    assert message in str(raised.value) and "after 2 steps of its episode 1" in str(raised.value)


def test_an_observation_that_is_not_finite_ends_the_run(tmp_path):
    envs, _ = started(tmp_path, "x = math.nan if self.t == 2 else 0")
    with pytest.raises(EnvError, match="bad value .* not finite"):
        play(envs, 2)


def test_a_fault_of_the_compiler_is_caught_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(numbers._EXACT, np.floor, "ceil")
    envs, _ = started(tmp_path, "self.hidden = np.floor(self.t / 2)")
    with pytest.raises(EnvError, match="hidden is .*1.0.* compiled, and .*0.0.* in Python"):
        play(envs, 1)


@pytest.mark.parametrize(
    ("step", "reset"),
    [("x = RATE", "pass"), ("pass", "self.big = RATE")],
    ids=["step", "reset"],
)
def test_checks_go_on_all_through_the_run(step, reset, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "MAX_GAP", 512)
    envs, module = started(tmp_path, step, reset, length=37)
    play(envs, 5000)
    assert envs.schedule.checked_steps < 200
    module.RATE = 2
    with pytest.raises(EnvError, match="`RATE` was taken to be constant"):
        play(envs, 2 * 512 + 37)


def test_a_reset_in_python_may_not_change_what_all_share(tmp_path):
    envs, _ = started(tmp_path, "x = SHARED[0]", "SHARED[0] += 1")
    with pytest.raises(trainer.ConfigError, match="`SHARED` has changed, in a reset perhaps"):
        play(envs, 6)


def test_nor_run_beside_others_if_it_needs_a_process(tmp_path):
    kind = module_from(tmp_path, source_with("pass", "self.big = random.random()")).Env
    factory = dataclasses.replace(factory_of(kind), one_per_process=True)
    with pytest.raises(trainer.ConfigError, match="Use SubprocVecEnv"):
        trainer.NativeVecEnv(factory, 2).reset(0)


def test_one_object_cannot_be_several_environments(tmp_path):
    env = module_from(tmp_path, source_with("pass")).Env()
    with pytest.raises(trainer.ConfigError, match="one object for all environments"):
        trainer.NativeVecEnv(factory_of(lambda: env), 2).reset(0)
