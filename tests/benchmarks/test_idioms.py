"""The idioms benchmark's arithmetic and bookkeeping. Nothing here is timed."""

import argparse

from benchmarks import idioms
from benchmarks.results import Results


def row(fallback=None):
    return {
        "ours": {"rates": [400, 100, 200], "megabytes": 360, "fallback": fallback},
        "eager": {"rates": [100, 25, 100], "megabytes": 300, "fallback": None},
    }


def test_a_row_has_the_ratio_of_paired_turns_and_says_why_it_fell_back():
    lines = idioms.report({"a": row(), "b": row("it reads a value")}).splitlines()
    assert lines[2] == "| a | 5.00 | 10.0 | 0.25 | 360 | 300 | 1.20 | no |"
    assert lines[3].endswith("| it reads a value |")


def test_resuming_measures_only_what_the_file_lacks(tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(idioms, "measure_one", lambda name, *_: measured.append(name) or row())
    for names in (["lstm"], ["lstm", "gru"]):
        saved = Results("idioms", tmp_path / "idioms.json")
        saved.begin()
        idioms.measure(names, argparse.Namespace(resume=True, seconds=1, repeats=1), saved)
    assert measured == ["lstm", "gru"]
