"""The docs' examples run, and their tables agree with the code.

A table is known by its header:

- `flag | commands`: every flag, its aliases, and the commands that take it.
- `OWNERS | default`: settings. The owners are names in backticks, or `GROUPS`; under `setting`,
  each row names its own. A default reads `1, 2; A2C and PPO 3, 4; not BC`: a value for each setting
  of the row (or one for all), then the owners that differ, and those that lack the row's settings.
- `tag`: what a run logs. A `logged by` column lists the algorithms, by name or by group.
- `extra | for`: the extras of setup.cfg.
"""

import ast
import configparser
import functools
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from absl import flags
from offline.making import played, saved, tiny, train_offline
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_trainer
import trainer
from support.envs import Costly, Walk
from support.runs import BOX_ONLY, ROOT, metrics, small, train
from trainer.commands import flag_table
from trainer.config import registry
from trainer.config.setting_types import FIXED, SCHEDULABLE, has_mark
from trainer.config.statements import Statements
from trainer.experiments.tune.search_space import TuneSettings

PAGES = {p: p.read_text("utf-8") for p in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
DOCS = "\n".join(PAGES.values())
FLAGS = {flag.name: flag for flag in flags.FLAGS.get_flags_for_module(rl_trainer)}
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")

PUBLIC = {name: getattr(trainer, name) for name in trainer.__all__}
PARAMETERS = {
    name: registry.parameters(configurable)
    for name, value in PUBLIC.items()
    if (configurable := registry.configurable_of(value))
} | {"tune": dict(inspect.signature(TuneSettings).parameters)}


def subclasses(base):
    classes = {name: PUBLIC[name] for name in PARAMETERS if inspect.isclass(PUBLIC.get(name))}
    return [name for name, value in classes.items() if issubclass(value, base)]


ON_POLICY, REPLAYING = subclasses(trainer.OnPolicy), subclasses(trainer.OffPolicy)
OFFLINE = [name for name in REPLAYING if PUBLIC[name].offline]
GROUPS = {
    "every algorithm": ON_POLICY + REPLAYING,
    "on-policy": ON_POLICY,
    "off-policy": [name for name in REPLAYING if name not in OFFLINE],
    "offline": OFFLINE,
    "every bonus": subclasses(trainer.Curiosity),
}


class Row(NamedTuple):
    header: list[str]
    cells: list[str]


def without_code(text):
    return re.sub(r"(?s)```.*?```", "", text)


def rows_of_tables():
    for text in PAGES.values():
        for table in re.findall(r"(?m)(?:^\|.*\n)+", without_code(text)):
            header, _, *body = (
                [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
                for line in table.splitlines()
            )
            yield from (Row(header, cells) for cells in body)


ROWS = list(rows_of_tables())


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def owners_in(text):
    names = quoted(text) or re.split(r", | and ", text)
    return [owner for name in names for owner in GROUPS.get(name, [name])]


def value_of(text):
    if text == "required":
        return inspect.Parameter.empty
    if (text := text.strip("`")).startswith("@"):
        return PUBLIC[text[1:]]
    value = ast.literal_eval(re.sub(r"(?<=\d),(?=\d)", "", text))
    return tuple(value) if isinstance(value, list) else value


def defaults_in(cell, owners):
    """The values of a row, for each owner that has its settings."""
    value = r"`[^`]+`|required|-?\d(?:[\d.e-]|,\d)*"
    found = {}
    for clause in cell.split("; "):
        if clause.startswith("not "):
            for owner in owners_in(clause.removeprefix("not ")):
                del found[owner]
            continue
        parts = re.fullmatch(rf"(?:(.+?) )??((?:{value})(?:, (?:{value}))*)", clause)
        assert parts, f"cannot read the default '{cell}'"
        values = [value_of(text) for text in re.findall(value, parts[2])]
        found |= dict.fromkeys(owners_in(parts[1]) if parts[1] else owners, values)
    return found


def documented_settings():
    """(owner, parameter, default, marks) of every row that states a default."""
    for header, cells in ROWS:
        if header[1:2] != ["default"]:
            continue
        names = re.findall(r"`(?:(\w+)\.)?(\w+)`([*~]*)", cells[0])
        owners = [names[0][0]] if header[0] == "setting" else owners_in(header[0])
        for owner, values in defaults_in(cells[1], owners).items():
            values = values * len(names) if len(values) == 1 else values
            for (_, name, marks), value in zip(names, values, strict=True):
                yield owner, name, value, marks


def test_every_setting_has_a_row_with_its_default():
    def entry(owner, name, default):
        return f"{owner}.{name}", default, isinstance(default, bool)  # as 0 == False

    in_code = {
        entry(owner, name, parameter.default)
        for owner, parameters in PARAMETERS.items()
        for name, parameter in parameters.items()
    }
    assert {entry(*setting[:3]) for setting in documented_settings()} == in_code


@pytest.mark.parametrize(
    ("sign", "mark", "owners"),
    [
        ("*", FIXED, ["train_rl", *GROUPS["every algorithm"]]),
        ("~", SCHEDULABLE, GROUPS["every algorithm"]),
    ],
    ids=["fixed", "schedulable"],
)
def test_settings_are_marked_as_in_the_code(sign, mark, owners):
    in_code = {
        (owner, name)
        for owner in owners
        for name, parameter in PARAMETERS[owner].items()
        if has_mark(parameter.annotation, mark)
    }
    in_code |= {("train_rl", "algorithm")} if mark == FIXED else set()  # but not all its settings
    marked = {(owner, name) for owner, name, _, marks in documented_settings() if sign in marks}
    assert {(owner, name) for owner, name in marked if owner in owners} == in_code


def test_every_flag_has_a_row_with_its_aliases_and_commands():
    documented = {}
    for header, cells in ROWS:
        if header[:2] == ["flag", "commands"]:
            listed = set(re.findall(r"\w+", cells[1])) - {"all", "but"}
            commands = set(flag_table.COMMANDS) - listed if cells[1].startswith("all") else listed
            names = re.findall(r"`--(\w+)", cells[0])
            for name in names:
                documented[name] = names[0] if "(or " in cells[0] else name, commands
    assert documented == {
        name: (flag.name, set(flag.commands))
        for flag in flag_table.FLAGS
        for name in (flag.name, *flag.aliases)
    }
    assert set(documented) == set(FLAGS)


def documented_tags():
    """Each tag, with the algorithms that log it, or `None` where that depends on something else."""
    tags = {}
    for header, cells in ROWS:
        if header[0].split()[:1] == ["tag"]:
            by = set(owners_in(cells[1])) if header[1] == "logged by" else None
            tags |= {"".join(quoted(header[0])) + name: by for name in quoted(cells[0])}
    return tags


def test_every_tag_has_a_row_with_the_algorithms_that_log_it(tmp_path):
    pytest.importorskip("pygame")
    short = {"accelerate": False, "n_epochs": 1, "eval_episodes": 1}
    own = functools.partial(train, **short, steps_per_epoch=32)

    def logged(result):
        return {tag for tag in metrics(result.output_dir, timing=True)[-1] if "/" in tag}

    by_algorithm, others = {}, set()
    data = saved(tmp_path / "data.npz", played(Walk(discrete=False)))
    for name in GROUPS["every algorithm"]:
        walk = {"env_class": Walk, "env_kwargs": {"discrete": name not in BOX_ONLY + OFFLINE}}
        if name in ("MAPPO", "VDN"):
            result = own(tmp_path / name, algorithm=small(name), env_class="support.games:Shifts")
        elif name in OFFLINE:
            result = train_offline(tmp_path / name, data, name, **short, **walk)
        else:
            changes = {"policy_delay": 1} if "policy_delay" in PARAMETERS[name] else {}
            result = own(tmp_path / name, algorithm=small(name, **changes), **walk)
        for tag in logged(result):
            by_algorithm.setdefault(tag, set()).add(name)

    others |= logged(train_offline(tmp_path / "held_out", data, algorithm=tiny("IQL"), **short))
    for name in GROUPS["every bonus"]:
        episodic = {"k": 1, "gap": 2, "train_every": 32, "gradient_steps": 1, "batch_size": 8}
        changes = episodic if name == "EpisodicCuriosity" else {}
        bonus = functools.partial(PUBLIC[name], warmup_steps=0, **changes)
        others |= logged(train(tmp_path / name, **short, curiosity=bonus, steps_per_epoch=320))
    others |= logged(own(tmp_path / "costly", env_class=Costly, info_keys=["cost"]))
    others |= logged(
        own(tmp_path / "self_play", env_class="support.games:Nim", self_play=trainer.OpponentPool)
    )
    schedule = trainer.linear(0.01)
    result = own(
        tmp_path / "optional",
        env_name="CartPole-v1",
        algorithm=small("PPO", learning_rate=schedule),
        curiosity=functools.partial(trainer.RND, learning_rate=schedule),
        async_mode=True,
        eval_video=True,
        eval_max_steps=2,
    )
    others |= logged(result)
    others |= set(EventAccumulator(str(result.output_dir)).Reload().Tags()["images"])

    def general(tag):
        tag = re.sub(r"/team/\w+/", "/team/<name>/", tag)
        return re.sub(r"(/info(?:_total)?)/.*", r"\1/<key>", tag).replace(
            "learning_rate", "<setting>"
        )

    documented = documented_tags()
    assert set(documented) == set(map(general, {*by_algorithm, *others}))
    stated = {tag: by for tag, by in documented.items() if by}
    varying = {tag for tag in by_algorithm if tag.startswith(("loss/", "diagnostics/"))}
    assert stated == {tag: by_algorithm[tag] for tag in varying}


def test_no_tag_is_named_in_the_code_or_the_docs_without_a_row():
    """For tags that only some setting brings out, and for those that a page mentions."""
    tag = r"(?:train|eval|timing|loss|diagnostics|curiosity|self_play)/\w+"
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("trainer/**/*.py"))
    named = re.findall(rf'(?<!startswith\()"({tag})"', source) + re.findall(rf"`'?({tag})'?`", DOCS)
    assert set(named) - set(documented_tags()) == {"eval/mean_reward"}  # Stable-Baselines3's


def test_what_the_pages_mention_exists():
    settings = re.findall(rf"(?<![\w.])({'|'.join(PARAMETERS)})\.(\w+)\b(?!\()", DOCS)
    assert [(owner, name) for owner, name in settings if name not in PARAMETERS[owner]] == []
    assert set(re.findall(r"(?<![\w.-])trainer\.(\w+)", DOCS)) - {"__all__"} <= set(PUBLIC)
    commands = re.findall(r"(?:rl_trainer\.py|rl-trainer) (.*)", DOCS.replace("\\\n", ""))
    assert set(re.findall(r" --(\w+)", " " + " ".join(commands))) <= set(flags.FLAGS)
    algorithms = "|".join(map(str.lower, GROUPS["every algorithm"]))
    shipped = {path.name for path in ROOT.glob("configs/**/*.gin")}
    assert set(re.findall(rf"\b(?:{algorithms})_\w+\.gin", DOCS)) <= shipped


def test_every_public_name_and_extra_is_documented():
    assert set(PUBLIC) <= set(re.findall(r"\w+", " ".join(quoted(without_code(DOCS)))))
    listed = [quoted(cells[0]) for header, cells in ROWS if header == ["extra", "for"]]
    assert sorted(name for names in listed for name in names) == sorted(
        SETUP["options.extras_require"]
    )


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", without_code(PAGES[page]))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken, reached = [], set()
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(text)):
            target = (page.parent / file).resolve() if file else page
            reached |= {target} if page.name == "README.md" else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    assert set(PAGES) - reached == {ROOT / "README.md"}


@pytest.mark.parametrize(
    ("name", "tag", "least"),
    [
        ("corridor", "eval/info/is_success", 1),
        ("curriculum", "curriculum/distance", 3),
        ("munchausen", "eval/episode_return", 60),
        ("auxiliary", "eval/info/is_success", 1),
        ("encoder", "eval/info/is_success", 1),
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


def test_the_example_of_a_held_run_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        re.search(
            r"```python\n(import trainer\n\nwith trainer.Run..runs/held.*?)```", DOCS, re.DOTALL
        )[1],
        names := {},
    )
    assert names["score"]["mean_return"] > names["metrics"]["train/episode_return"]


def test_the_wheel_lists_every_package_and_the_pins_cover_its_needs():
    found = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for path in ROOT.glob("trainer/**/__init__.py")
    }
    assert set(SETUP["options"]["packages"].split()) == found | {"trainer.configs"}
    assert SETUP["options.package_data"]["trainer"] == "py.typed, __init__.pyi"
    needs, pins = SETUP["options"]["install_requires"], (ROOT / "requirements.txt").read_text()
    assert set(re.findall(r"(?m)^[\w-]+", needs)) == set(re.findall(r"(?m)^[\w-]+", pins))


def test_every_gin_file_is_in_the_wheel_and_passes_through_check():
    """tests/envs and tests/offline run `check` on the whole configs, which include the others."""
    folder, patterns = ROOT / "configs", SETUP["options.package_data"]["trainer.configs"]
    files = set(folder.rglob("*.gin"))
    assert {path for pattern in patterns.split(", ") for path in folder.glob(pattern)} == files

    checked = {*folder.glob("*.gin"), *folder.glob("offline/*.gin")}
    checked -= set(folder.glob("offline/*_data.gin"))
    statements = Statements()
    for path in checked:
        statements.add_file(str(path))
    read = {Path(binding.where.rpartition(":")[0]) for binding in statements.bindings}
    assert checked | read == files


def test_the_files_that_the_architecture_names_exist():
    tables = [row for row in ROWS if any("under `trainer/`" in cell for cell in row.header)]
    names = [name for row in tables for name in quoted(" ".join(row.cells))]
    paths = [name for name in names if name.endswith(("/", ".py", ".pyi")) and name != "core/"]
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / "trainer" / path).exists()] == []
