"""The docs' examples run, and their reference is complete."""

import configparser
import re
from pathlib import Path

import pytest
from absl import flags

import rl_trainer
import trainer
from support.runs import ROOT, metrics
from trainer.run.config import registry

DOCS = "\n".join(path.read_text("utf-8") for path in sorted((ROOT / "docs").glob("*.md")))


@pytest.mark.parametrize(
    ("name", "tag", "least"),
    [
        ("corridor", "eval/info/is_success", 1),
        ("curriculum", "curriculum/distance", 3),
        ("munchausen", "eval/episode_return", 60),
        ("encoder", "eval/episode_return", 60),
    ],
)
def test_an_example_learns_on_the_fast_path(name, tag, least, cli, monkeypatch):
    monkeypatch.setattr("gin.config._INTERACTIVE_MODE", True)  # two examples import one module anew
    for file, text in re.findall(r"```\w+\n# (\w+\.(?:py|gin))\n(.*?)```", DOCS, re.DOTALL):
        Path(file).write_text(text, "utf-8")
    status, _, err = cli(f"--config_file={name}.gin", "--output_dir=out")
    assert status == 0 and "warning" not in err.lower()
    assert max(row.get(tag, 0) for row in metrics("out")) >= least


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(import functools.*?)```", DOCS, re.DOTALL)[1], names := {})
    assert names["action"] in names["policy"].action_space


def test_every_flag_public_name_and_setting_is_documented():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", DOCS))))
    expected = {flag.name for flag in flags.FLAGS.get_flags_for_module(rl_trainer)}
    for name in trainer.__all__:
        expected.add(name)
        if configurable := registry.configurable_of(getattr(trainer, name)):
            expected.update(registry.parameters(configurable))
    assert expected - words == set()


def test_the_wheel_lists_every_package_and_the_pins_cover_its_needs():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for path in ROOT.glob("trainer/**/__init__.py")
    }
    assert set(setup["options"]["packages"].split()) == found | {"trainer.configs"}
    needs, pins = setup["options"]["install_requires"], (ROOT / "requirements.txt").read_text()
    assert set(re.findall(r"(?m)^[\w-]+", needs)) == set(re.findall(r"(?m)^[\w-]+", pins))
