"""Gin files as people save them."""

import random
import re

import pytest

from trainer import ConfigError
from trainer.config.statements import Statements, shipped_configs

CLEAN = """# café
import os
rate = 1e-3
a/PPO.hidden_sizes = [
    64,  # first
    64,
]
PPO:
  gamma = 0.9
  learning_rate = %rate
train_rl.env_name = 'é x'
"""


def read(path, data):
    path.write_bytes(data)
    statements = Statements()
    statements.add_file(str(path))
    return statements.bindings


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    path = tmp_path / "a file, with ~.gin"
    assert read(path, CLEAN.rstrip().replace("\n", newline).encode(encoding)) == read(
        path, CLEAN.encode()
    )


@pytest.mark.parametrize("word", ["γ=0.99, λ→1", "迷宫/实验１", "données/été", "€5 ±2 °C", "🚀"])
def test_utf_8_is_never_taken_for_another_encoding(word, tmp_path):
    for config in shipped_configs().glob("tasks/*.gin"):
        text = re.sub(r"include .*", "", config.read_text()) + f"x = '{word}'\n"
        assert read(tmp_path / "a.gin", text.encode())[-1].value == word


def test_a_file_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="a.gin"):
        read(tmp_path / "a.gin", b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(999))


@pytest.mark.parametrize("seed", range(20))
def test_stray_indentation(seed, tmp_path):
    rng, spaces = random.Random(seed), ["", " ", "\t", "    ", "\xa0"]
    untidy = "".join(
        rng.choice(spaces) + line + rng.choice(spaces) + "\n" for line in CLEAN.splitlines()
    )
    assert read(tmp_path / "a.gin", untidy.encode()) == read(tmp_path / "a.gin", CLEAN.encode())


@pytest.mark.parametrize("seed", range(300))
def test_a_mangled_file_is_read_or_refused_with_a_line(seed, tmp_path):
    rng, text = random.Random(seed), list(CLEAN)
    for _ in range(rng.randint(1, 3)):
        text[rng.randrange(len(text))] = rng.choice([*"'\"[](){}=,:@%/\\.-$\n", "", "'''"])
    try:
        assert all(
            b.where.split(":")[-1].isdigit()
            for b in read(tmp_path / "a.gin", "".join(text).encode())
        )
    except ConfigError as error:
        assert error.message.removeprefix(f"{tmp_path}/a.gin:")[0].isdigit()


def test_includes_are_found_beside_the_file_then_here_then_among_the_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "sub").mkdir()
    for name, text in {
        "sub/b.gin": "x = 'beside'",
        "b.gin": "x = 'no'",
        "c.gin": "y = 'here'",
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "sub/ppo_cartpole.gin").write_text(
        "include 'b.gin'\ninclude 'c.gin'\ninclude 'ppo_cartpole.gin'"
    )
    statements = Statements()
    statements.add_file("~/sub/ppo_cartpole.gin")
    assert [binding.value for binding in statements.bindings[:3]] == [
        "beside",
        "here",
        "CartPole-v1",
    ]
