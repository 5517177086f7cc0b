"""Saving, merging and comparing results, and the tables and the chart made from them."""

import contextlib
import json

import pytest

from benchmarks import chart, results, scaling, speed
from benchmarks.components import __main__ as components
from benchmarks.processes import Unavailable
from benchmarks.results import Results


def entry(*rates):
    return {"rates": rates, "variant": "v", "startup_seconds": 2.5, "peak_megabytes": 432.1}


def save(path, rows, benchmark="speed", run=None):
    saved = Results(benchmark, path)
    saved.run = run or saved.run
    saved.begin()
    for name, row in rows.items():
        saved.add(name, row)
    return path


@pytest.fixture
def measured(tmp_path):
    peers = {"sb3": entry(100, 90, 400), "sbx": entry(150), "rltools": {"note": "not installed"}}
    rows = {
        "ppo_acrobot": {"ours": entry(270, 300, 330), "limit": {"rates": [1200]}} | peers,
        "ppo_acrobot/native": {"ours": entry(1000), "rejax": entry(250), "sb3": peers["sb3"]},
    }
    return save(tmp_path / "new" / "speed.json", rows)


def test_the_report_gives_medians_spreads_ratios_and_reasons(measured, capsys):
    speed.main(["--show", f"--to={measured}"])
    like_for_like, native = capsys.readouterr().out.split("On compiled environments")
    assert "| 300 ±10% | 100 ±155% | 3.00× | 150 | 2.00× | – | – | 1,200 | 25% |" in like_for_like
    assert "/native" not in like_for_like and "rejax" not in like_for_like
    assert "| 1,000 | 250 | 4.00× | 100 ±155% | 10.0× |" in native
    assert "2.5 s, 432 MB" in native and "RLtools: not installed" in native


def test_a_row_starts_only_its_own_peers_and_each_once(tmp_path, monkeypatch):
    started = []

    def refuse(self, python, contender, name, variant):
        started.append((name, contender))
        raise Unavailable("not now")

    monkeypatch.setattr(speed._Trainer, "__init__", refuse)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    path = tmp_path / "speed.json"
    speed.main(["ppo_wide", "ppo_own", "trax_epoch", "--no-limits", f"--to={path}"])
    assert started[:4] == [
        ("ppo_wide", "ours"),
        ("ppo_wide", "rejax"),
        ("ppo_own", "ours"),
        ("ppo_own", "sb3"),
    ]
    assert [contender for _, contender in started[4:]] == ["ours", "ours", "sb3", "sbx", "rejax"]
    rows = results.load(path, "speed")["rows"]
    assert list(rows["trax_epoch"]) == ["ours", "sb3", "sbx", "rltools"]
    assert list(rows["trax_epoch/native"]) == ["ours", "rejax", "sb3"]


def test_sbx_starts_only_on_the_backend_that_was_best_for_sb3(monkeypatch):
    started = []

    class Trainer(contextlib.nullcontext):
        def __init__(self, python, contender, name, variant):
            super().__init__(self)
            started.append((contender, variant))
            self.variant, self.rates, self.first = variant, [], {"versions": {}}

        def turn(self, seconds):
            return 2 if self.variant == "SubprocVecEnv/1" else 1

        def entry(self):
            return entry(*self.rates)

        def close(self):
            pass

    monkeypatch.setattr(speed, "_Trainer", Trainer)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    speed.main(["ppo_hopper", "--no-limits", "--peers", "sb3", "sbx"])
    assert [variant for contender, variant in started if contender == "sbx"] == ["SubprocVecEnv"]


def test_a_merge_keeps_other_figures_and_marks_ratios_across_runs(measured):
    save(measured, {"ppo_acrobot": {"ours": entry(600), "sbx": {"note": "failed"}}}, run="later")
    rows = results.load(measured, "speed")["rows"]
    assert results.ratio_text(rows["ppo_acrobot"], "sbx") == "4.00×*"
    assert results.ratio_text(rows["ppo_acrobot/native"], "sb3") == "10.0×"
    assert [path.name for path in measured.parent.iterdir()] == ["speed.json"]


def test_compare_shows_the_change_in_speed_and_against_a_common_peer(measured, tmp_path, capsys):
    rows = {
        "ppo_acrobot": {"ours": entry(190, 200, 210), "sb3": entry(50)},
        "ppo_acrobot/native": {"ours": entry(900, 1250, 1300)},
    }
    speed.main(["--show", f"--to={measured}", f"--compare={save(tmp_path / 'old.json', rows)}"])
    out = capsys.readouterr().out
    assert "| ppo_acrobot | 200 ±5% | 300 ±10% | +50% | 4.00× to 3.00× SB3 |" in out
    assert "| -20% (ranges overlap) | – |" in out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: "{", "is not JSON"),
        (lambda data: "[1]", "holds no benchmark results"),
        (lambda data: json.dumps(data | {"format": 2}), "has format 2"),
        (lambda data: json.dumps(data | {"benchmark": "scaling"}), "results of 'scaling'"),
        (lambda data: json.dumps(data | {"machine": {}}), "another machine"),
    ],
)
def test_a_file_that_results_cannot_join_is_refused_and_kept(change, message, measured, capsys):
    measured.write_text(text := change(json.loads(measured.read_text())))
    with pytest.raises(SystemExit, match="2"):
        speed.main([f"--to={measured}"])
    assert message in capsys.readouterr().err and measured.read_text() == text


def test_a_file_with_a_byte_order_mark_loads(measured):
    before = results.load(measured, "speed")
    measured.write_text(measured.read_text(), "utf-8-sig")
    assert results.load(measured, "speed") == before


@pytest.mark.parametrize(
    "arguments", [["pong"], ["--seconds=0"], ["--seconds=nan"], ["--repeats=0"], ["--show"]]
)
@pytest.mark.parametrize("command", [speed, components, scaling])
def test_bad_arguments_stop_before_anything_is_measured(command, arguments):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)


@pytest.mark.parametrize(
    ("value", "text"), [(12345, "12,300"), (9.996, "10.0"), (0.04567, "0.0457"), (0, "0.00")]
)
def test_figures_have_three_digits(value, text):
    assert results.digits(value) == text


def test_components_are_set_against_the_fastest_peer(tmp_path, capsys):
    rows = {
        "polyak: 3×128": {"ours": entry(1e5), "sb3": entry(2e5), "torchrl": entry(1e4)},
        "polyak: 3×1024": {"ours": entry(1e3), "sb3": entry(250), "torchrl": entry(500)},
    }
    components.main(["polyak", "--show", f"--to={save(tmp_path / 'c.json', rows, 'components')}"])
    out = capsys.readouterr().out
    assert "| 10.0 | 100 | 5.00 | – | 0.500× | SB3 v |" in out and "| 2.00× | TorchRL v |" in out
    assert "Behind a peer: polyak: 3×128." in out


def test_scaling_gives_the_time_of_a_rollout(tmp_path, capsys):
    rows = {"32×128": {"ours": entry(4096)}, "32×1024": {"ours": entry(2048)}}
    scaling.main(["--show", f"--to={save(tmp_path / 's.json', rows, 'scaling')}"])
    assert "| 32 | 1024 | 2,050 | 16,000 | 0.50× |" in capsys.readouterr().out


def test_the_chart_keeps_native_rows_apart(measured, tmp_path):
    assert list(chart.panels(results.load(measured, "speed")["rows"]).values()) == [
        {"ppo_acrobot": {"ours": 3, "sbx": 1.5, "sb3": 1}},
        {"ppo_acrobot": {"ours": 4, "rejax": 1}},
        {"ppo_acrobot": {"ours": 10, "sb3": 1}},
    ]
    chart.main([str(measured), str(picture := tmp_path / "speed.png")])
    assert picture.read_bytes().startswith(b"\x89PNG")
