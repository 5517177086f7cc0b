"""`report`, on folders written here with known numbers, and its page in a browser."""

import base64
import csv
import hashlib
import html
import html.parser
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.runs import metrics, train
from trainer.experiments.report.comparison import compare
from trainer.experiments.report.plots import COLOURS

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</title></svg><img src=x onerror=alert(1)><script>document.title='ran'</script>$\\frac$"


def write_run(folder, values, seed=0, length=None, seconds=1.0, **settings):
    """An epoch is 100 steps. Keys of `settings` have __ for the dot."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    usual = {"env_name": "'Task-v0'", "seed": seed, "total_steps": 100 * (length or len(values))}
    usual |= {"best_metric": "'eval/episode_return'", "best_mode": "'max'"}
    settings = {f"train_rl__{name}": value for name, value in usual.items()} | settings
    lines = (f"{name.replace('__', '.')} = {value}\n" for name, value in settings.items())
    (folder / "config.gin").write_text("import nothing_of_this_name\n" + "".join(lines), "utf-8")
    rows = (
        {"epoch": n, "env_steps": 100 * n, "eval/episode_return": value, "train/episode_return": -n}
        | {"timing/epoch_time": seconds, "timing/eval_time": 0.5}
        for n, value in enumerate(values, 1)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def table(path="t.csv"):
    """Cells without quotes are read as numbers."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def test_groups_curves_and_scores(tmp_path):
    for seed, last in enumerate([100, 1, 2, 4]):
        write_run(tmp_path / f"a{seed}", [seed, last], seed, seconds=seed, PPO__gamma=0.9)
        write_run(tmp_path / f"deep/b{seed}", [0, 50], seed, PPO__gamma=0.99)
    (task,), notes = compare([str(tmp_path)])
    best, other = task.groups
    assert task.columns == ["PPO.gamma"] and task.label(best) == "PPO.gamma = 0.99" and not notes
    assert (best.iqm, best.interval, other.iqm, other.interval) == (50, (50, 50), 3, (1, 100))
    curve = other.curves["eval/episode_return"]
    assert [list(part) for part in (*curve[:2], curve.values.centre)] == [
        [100, 200],
        [2, 4],
        [1.5, 3],
    ]


def test_environments_stand_apart_and_lower_can_be_better(tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        write_run(tmp_path / name, [value], A__x=value)
        other = {"train_rl__env_name": "'Other-v0'", "train_rl__best_mode": "'min'"}
        write_run(tmp_path / f"other_{name}", [value], A__x=value, **other)
    found = {task.name: [g.iqm for g in task.groups] for task in compare([str(tmp_path)]).tasks}
    assert found == {"Other-v0": [1, 2], "Task-v0": [2, 1]}


def test_only_what_tells_groups_apart_is_a_column(tmp_path):
    write_run(tmp_path / "a", [3], train_rl__algorithm="@PPO", PPO__gamma=0.9, PPO__n_steps=8)
    write_run(tmp_path / "b", [2], train_rl__algorithm="@SAC", SAC__tau=0.1)
    write_run(tmp_path / "c", [1], train_rl__algorithm="@SAC", SAC__tau=0.1, Mine__size=2)
    assert compare([str(tmp_path)]).tasks[0].columns == ["train_rl.algorithm", "Mine.size"]


def test_a_seed_never_counts_twice(tmp_path):
    def sizes(*folders):
        (task,), notes = compare([str(tmp_path / folder) for folder in folders])
        return [len(group.runs) for group in task.groups], task.columns, len(notes)

    for seed, backend in enumerate(["@DummyVecEnv", "@SubprocVecEnv"]):
        write_run(tmp_path / f"old/{seed}", [1], seed, train_rl__vec_env_class=backend)
    assert sizes("old") == sizes("old", "old/0", "old") == ([2], [], 0)
    write_run(tmp_path / "new/0", [1], train_rl__vec_env_class="@ThreadedVecEnv")
    assert sizes("old", "new") == ([1, 1, 1], ["train_rl.vec_env_class"], 1)
    shutil.copytree(tmp_path / "new", tmp_path / "pair/one")
    shutil.copytree(tmp_path / "new", tmp_path / "pair/two")
    assert sizes("pair/one", "pair/two") == ([1, 1], ["folder"], 0)
    assert sizes("pair") == ([1], [], 1)


def test_runs_named_one_by_one_stay_a_group_beside_a_repeated_seed(tmp_path):
    folders = [write_run(tmp_path / f"s/{seed}", [2], seed) for seed in range(3)]
    (task,), (note,) = compare([*map(str, folders), str(write_run(tmp_path / "alone", [1]))])
    assert [len(group.runs) for group in task.groups] == [3, 1] and "divided by folder" in note


def test_a_search_seed_stays_apart_from_the_fresh_ones(tmp_path):
    write_run(tmp_path / "trials/trial=0000,seed=0", [100])
    for seed in (1, 2):
        write_run(tmp_path / f"finals/trial=0000,seed={seed}", [seed], seed)
    (task,), _ = compare([str(tmp_path)])
    assert {task.label(group): group.iqm for group in task.groups} == {
        "tune stage = search": 100,
        "tune stage = fresh seeds": 1.5,
    }


@pytest.mark.parametrize("bad", [None, float("inf")])
def test_a_run_that_diverged_is_flagged(bad, cli):
    write_run("r/a", [9, bad, bad], A__x=1)
    write_run("r/b", [1, bad, 2], A__x=2)
    err = cli("report", "r", "--to=t.csv")[2]
    assert "r/a diverged" in err and "from step 200" in err and "r/b" not in err
    assert [(row["iqm"], row["finished"]) for row in table()] == [(2, "yes"), (9, "diverged")]
    assert cli("report", "r")[0] == 0 and ">diverged<" in Path("report.html").read_text("utf-8")


def test_it_says_what_it_left_out(cli):
    write_run("r/whole", [1, 2, 3])
    write_run("r/cut", [50], seed=1, length=3)
    write_run("r/empty", [], seed=2, length=3)
    write_run("r/unscored", [None, float("nan"), "x"], seed=3)
    (write_run("r/nameless", [1]) / "config.gin").unlink()
    with (write_run("r/torn", [3, 4, 5], seed=4) / "metrics.jsonl").open("a") as file:
        file.write('[1]\n\x00\n{"epoch": 4, "env_st')
    write_run("r/young0", [10, 20], length=9)
    write_run("r/young1", [30], seed=1, length=9)
    Path("none").mkdir()
    status, _, err = cli("report", "r", "none", "--to=t.csv")
    assert status == 0 and [(r["iqm"], r["runs"], r["finished"]) for r in table()] == [
        (20, 2, "no"),
        (4, 2, "diverged"),
    ]
    assert cli("report", "r", "none")[0] == 0
    for note in [
        "r/cut, which is unfinished at step 100",
        "r/empty: it has not logged an epoch",
        "r/unscored: it has no eval/episode_return",
        "r/unscored diverged",
        "r/nameless: it has no settings",
        "2 unreadable lines of r/torn",
        "finished: r/young0",
        "no run in none",
    ]:
        assert note in err and note in Path("report.html").read_text("utf-8")


def test_real_runs_of_which_one_was_stopped_early(cli):
    def stop(run):
        if run.epoch == 2 and run.output_dir.name == "1":
            run.stop()

    for seed in (0, 1):
        train(f"r/{seed}", seed=seed, eval_every=1, callbacks=[stop])
    status, _, err = cli("report", "r", "--to=t.csv", "--metric=eval/episode_length")
    assert status == 0 and "steps from 128 to 192" in err and "unfinished" not in err
    lasts = [metrics(f"r/{seed}")[-1]["eval/episode_length"] for seed in (0, 1)]
    assert table()[0]["iqm"] == pytest.approx(np.mean(lasts))


def test_files_as_an_editor_saves_them(tmp_path):
    folder = write_run(tmp_path / "a", [1, 2], A__x="'é'")
    expected = compare([str(folder)]).tasks[0].groups[0]
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8").strip(), "utf-8-sig", newline="\r\n")
    (task,), notes = compare([str(folder)])
    assert (task.groups[0].settings, task.groups[0].iqm, notes) == (expected.settings, 2, [])


def test_a_spreadsheet_gets_text_as_text_and_numbers_as_numbers(cli):
    cells = {
        "'=1+1'": "'=1+1'",
        "=cmd|' /C calc'!A0": "'=cmd|' /C calc'!A0",
        "@PPO": "'@PPO",
        "-2+3": "'-2+3",
        "'007'": "'007'",
        "'a,\"b\"'": 'a,"b"',
        "-0.5": -0.5,
        "1e-05": 1e-5,
    }
    for number, text in enumerate(cells):
        write_run(f"r/{number}", [-1 - number], **{"+A__x": text, "train_rl__env_name": "-Env"})
    assert cli("report", "r", "--to=t.csv")[0] == 0
    assert [row["'+A.x"] for row in table()] == list(cells.values())
    assert (table()[0]["iqm"], table()[0]["task"]) == (-1, "'-Env")


def test_the_picture_shows_each_group(cli, monkeypatch):
    for number in range(3):
        write_run(f"r/{number}", [number, 9], A__x=repr(MARKUP * number))
    assert cli("report", "r", "--to=p.png")[0] == 0
    charts = np.array(Image.open("p.png").convert("RGB"))[:400].reshape(-1, 3)
    drawn = [(charts == list(bytes.fromhex(c[1:]))).all(1).sum() > 100 for c in COLOURS[:4]]
    assert drawn == [True, True, True, False]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "rl-trainer[report]" in cli("report", "r", "--to=p.png")[2]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "Name the folders"),
        (["missing"], "is not a folder"),
        (["empty"], "nothing to report"),
        (["r", "--to=x.pdf"], ".html or .png or .csv"),
        (["r", "--metric=eval/episode_retrun"], "Did you mean 'eval/episode_return'"),
    ],
)
def test_mistakes(arguments, says, cli):
    write_run("r", [1])
    Path("empty").mkdir()
    status, _, err = cli("report", *arguments)
    assert status == 2 and says in err and not Path("report.html").exists()


class Parsed(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts, self.labels = [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.labels.append(dict(attrs).get("aria-label"))

    def handle_data(self, data):
        self.texts.append(data)


def test_text_from_runs_stays_text_on_the_page(cli):
    text = f'a"{MARKUP}&amp;{{{{ 7 * 7 }}}}'
    for number in range(2):
        settings = {"A__x": repr(f"{text}{number}\a"), "train_rl__env_name": repr(text)}
        write_run(f"r/<b>{number}", [number, 9], **settings, **{"<i>__y": number, "A__z": "<u>\a"})
    write_run("r/<img src=y>", [], length=1)
    assert cli("report", "r")[0] == 0
    page = Parsed(Path("report.html").read_text("utf-8"))
    assert page.tags.count("script") == 1 and not {"img", "b", "i", "u"} & set(page.tags)
    assert {text, f"{text}0\ufffd", "r/<b>0: 9", "<i>.", "A.z = <u>\ufffd"} <= set(page.texts)
    assert f"A.x = {text}1\ufffd, <i>.y = 1" in page.labels


PROBE = """
const all = (selector) => [...document.querySelectorAll(selector)];
const drawn = (selector) => all(selector).filter((e) => e.getBoundingClientRect().width > 50);
const seen = {lines: drawn("g .line").length, bands: [drawn(".band").length]};
const rises = () => {
  const line = drawn("g[data-group='0'] .line")[0];
  return line.getPointAtLength(0).y > line.getPointAtLength(line.getTotalLength()).y;
};
seen.rises = [rises()];
all("tbody input")[11].click();
seen.bands.push(drawn(".band").length);
all("tbody tr")[7].dispatchEvent(new MouseEvent("mouseover", {bubbles: true}));
seen.lit = drawn("g.lit").map((g) => g.dataset.group);
all("nav button")[1].click();
seen.rises.push(rises());
seen.text = document.body.innerText;
seen.overflows = document.documentElement.scrollWidth > innerWidth;
seen.others = [document.images.length, document.scripts.length, document.title];
seen.requests = performance.getEntriesByType("resource").length;
document.body.textContent = JSON.stringify(seen);
"""


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_in_a_browser(cli, tmp_path):
    for number in range(12):
        for seed in range(2):
            values = [0, seed, 20 - number]
            write_run(f"r/{number}-{seed}", values, seed, A__x=repr(f"a{number}{MARKUP}"))
    write_run("r/<img src=y>", [], length=1)
    assert cli("report", "r", "--to=page.html")[0] == 0
    page = Path("page.html").read_text("utf-8")
    assert not re.search(r"https?:|url\(|@import", page)
    # The page allows only its own script, so the probe is let in by name.
    digest = base64.b64encode(hashlib.sha256(PROBE.encode()).digest()).decode()
    page = page.replace("script-src ", f"script-src 'sha256-{digest}' ")
    Path("page.html").write_text(page.replace("</body>", f"<script>{PROBE}</script>"), "utf-8")
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    browser = subprocess.run(
        [
            CHROMIUM,
            *options.split(),
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--window-size=1200,900",
            f"--user-data-dir={tmp_path / 'profile'}",
            (tmp_path / "page.html").as_uri(),
        ],
        capture_output=True,
        text=True,
        timeout=120,
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", browser.stdout, re.S)[1]))
    text = seen.pop("text")
    assert f"a11{MARKUP}" in text and "r/<img src=y>" in text and "wall time, seconds" in text
    assert seen == {
        "lines": 24,
        "bands": [10, 12],
        "rises": [True, False],
        "lit": ["7", "7"],
        "overflows": False,
        "others": [0, 2, "Report: Task-v0"],
        "requests": 0,
    }
