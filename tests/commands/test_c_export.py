"""`export --to=policy.h`, and the C that a graph is written as."""

import functools
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from accelerate.test_rules import CASES
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import trainer
from support.envs import Spaces
from support.runs import small, train
from trainer.accelerate.c_source.function import as_c
from trainer.accelerate.graph import UnsupportedError
from trainer.deploy import c_export

COMPILER = c_export.c_compiler()
pytestmark = pytest.mark.skipif(COMPILER is None, reason="there is no C compiler")
BRIEF = {"n_epochs": 1, "eval_every": 0, "accelerate": False}


def output_of(program, folder, optimization="-O2"):
    """The numbers that a program prints. It must compile without a single warning."""
    (folder / "main.c").write_text(program)
    flags = f"-std=c99 {optimization} -Wall -Wextra -pedantic -Werror main.c -o main.exe"
    subprocess.run([*COMPILER, *flags.split(), *c_export.LINKING], cwd=folder, check=True)
    return np.array(subprocess.check_output([folder / "main.exe"]).split(), float)


def listed(values):
    return "{" + ", ".join(map(repr, np.ravel(values).astype(float).tolist())) + "}"


def spaces(observations, actions, masks=None):
    kwargs = {"observation_space": observations, "action_space": actions, "masks": masks}
    return {"env_class": Spaces, "env_kwargs": kwargs}


VECTOR, PICTURE = Box(-9, 9, (5,), np.float64), Box(0, 255, (6, 6, 3), np.uint8)
NESTED = Dict({"*/ a ??/\n": Discrete(3, start=2), "b": MultiBinary(2), "c": Box(0, 1, (2, 2))})
POLICIES = {
    "PPO": (small("PPO"), spaces(VECTOR, Box(10, 30, (2,)))),
    "SAC": (small("SAC"), spaces(VECTOR, Box(np.float32([-2, 0]), np.float32([2, np.inf])))),
    "masked DQN": (
        small("DQN", dueling=True, noisy=True),
        spaces(VECTOR, Discrete(6, start=-1), "info"),
    ),
    "LSTM": (
        small("PPO", recurrent=True, recurrent_size=8),
        spaces(NESTED, Box(-1, 1, (2,), np.float64)),
    ),
    "GRU": (small("PQN", recurrent="gru"), spaces(VECTOR, MultiDiscrete([2, 3]), "method")),
    "TD7": (small("TD7"), spaces(VECTOR, Box(-1, 1, (2,)))),
    "CrossQ": (small("CrossQ"), spaces(VECTOR, Box(-1, 1, (2,)))),
    "pixels": (
        small("A2C", encoder=functools.partial(trainer.NatureCNN, features_dim=4)),
        spaces(PICTURE, Discrete(3)),
    ),
}


@pytest.mark.parametrize("name", POLICIES)
def test_the_header_gives_the_policys_actions(name, tmp_path, monkeypatch):
    algorithm, task = POLICIES[name]
    train(tmp_path, algorithm=algorithm, normalize_observations=True, **task, **BRIEF)
    monkeypatch.setattr(c_export, "c_compiler", lambda: None)  # This test compiles it.
    trainer.export(tmp_path, tmp_path / "policy.h")

    env, policy = Spaces(**task["env_kwargs"]), trainer.load_policy(tmp_path)
    obs, _ = env.reset(seed=0)
    calls, expected = [], []
    for _ in range(12):
        parts = obs.values() if isinstance(obs, dict) else [obs]
        given = f"(float[]){listed(np.concatenate([np.ravel(x) for x in parts]))}"
        if is_masked := task["env_kwargs"]["masks"]:
            state = "policy_state, " * (name == "GRU")
            calls.append(f"policy_step({given}, (uint8_t[]){listed(env.mask)}, {state}action);")
        else:
            calls.append(f"policy_act({given}, action);")
        expected.append(policy.act(obs, env.mask if is_masked else None))
        obs = env.reset()[0]
    show = 'for (int i = 0; i < POLICY_ACTION_SIZE; i++) printf("%.9g ", action[i]);'
    body = "".join(f"{call}\n{show}\n" for call in calls)
    program = '#include <stdio.h>\n#include "policy.h"\n'
    program += f"int main(void) {{\nfloat action[POLICY_ACTION_SIZE];\n{body}return 0;\n}}\n"
    np.testing.assert_allclose(output_of(program, tmp_path), np.ravel(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "task",
    [
        {"env_name": "Pendulum-v1", "wrappers": [gym.wrappers.NormalizeObservation]},
        {"env_name": "classic/tictactoe", "algorithm": small("PPO", recurrent="gru")},
        {"env_class": "support.games:Shifts"},
    ],
)
def test_the_command_tries_the_header(task, cli, tmp_path):
    train(tmp_path / "run", **task, **BRIEF)
    agent = {"classic/tictactoe": ["--agent=player_2"], None: ["--agent=worker_1"]}
    status, out, _ = cli(
        "export", "--output_dir=run", "--to=a.h", *agent.get(task.get("env_name"), [])
    )
    assert status == 0 and "checked against the policy" in out
    assert "malloc" not in Path("a.h").read_text()


def test_a_header_that_differs_is_not_written(tmp_path, monkeypatch):
    train(tmp_path, env_kwargs={"discrete": False}, **BRIEF)
    monkeypatch.setenv("CC", f"{COMPILER[0]} -Dtanhf=expf")
    with pytest.raises(trainer.RunError, match="C header's 'action' differs"):
        trainer.export(tmp_path, tmp_path / "policy.h")
    assert not (tmp_path / "policy.h").exists()


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: x + torch.rand(3), "draws random numbers"),
        (lambda x: x if x.sum() > 0 else -x, "an `if`"),
        (lambda x: x.digamma(), "digamma"),
    ],
)
def test_what_c_cannot_do_is_refused(fn, words):
    with pytest.raises(UnsupportedError, match=words):
        as_c(lambda x: [fn(x)], {"x": np.ones(3, np.float32)}, ["out"], "data")


def test_every_rule_of_the_compiler_is_right_in_c(tmp_path):
    """Each case is recorded on one pair of inputs, and run on another."""
    first, second = np.random.default_rng(0).normal(size=(2, 2, 4, 6)).astype(np.float32)
    program, calls, expected = (
        "#include <math.h>\n#include <stdint.h>\n#include <stdio.h>\n",
        "",
        {},
    )
    for name, case in CASES.items():

        def flat(x, y, case=case):
            return [case(x, y).float().flatten()]

        try:
            function = as_c(flat, dict(zip("xy", first, strict=True)), ["out"], f"{name}_data")
        except UnsupportedError:
            continue
        expected[name] = flat(*map(torch.tensor, second))[0].detach().numpy()
        size = len(expected[name])
        show = f'for (int i = 0; i < {size}; i++) printf("%.9g ", out[i]);'
        lines = [*function.constants, f"static void {name}_case(const float *x, const float *y) {{"]
        lines += [f"float out[{size}];", *function.temporaries, *function.statements, show, "}\n"]
        program += "\n".join(lines)
        calls += f"{name}_case(x, y);\n"
    inputs = f"float x[] = {listed(second[0])}, y[] = {listed(second[1])};"
    results = output_of(f"{program}int main(void) {{\n{inputs}\n{calls}}}\n", tmp_path, "-O0")
    for name, wanted in expected.items():
        got, results = np.split(results, [len(wanted)])
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5, err_msg=name)
    assert len(expected) > 0.85 * len(CASES), set(CASES) - set(expected)
