"""The report's table as CSV: a row for each group."""

import csv
import io
import math
from typing import Any

from trainer.experiments.records import literal
from trainer.experiments.report.comparison import Comparison, plain, shown

_RESULTS = ("metric", "iqm", "low", "high", "runs", "seeds", "steps", "seconds", "finished")


def render(comparison: Comparison) -> bytes:
    """The table, as the bytes of a CSV file."""
    columns = list(dict.fromkeys(name for task in comparison.tasks for name in task.columns))
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_text, ["task", *columns, *_RESULTS]))
    for task in comparison.tasks:
        for group in task.groups:
            writer.writerow(
                [
                    _text(task.name),
                    *(_setting(group.settings.get(name, "")) for name in columns),
                    _text(task.tags[0]),
                    group.iqm,
                    *(group.interval or ("", "")),
                    len(group.runs),
                    _text(f"[{', '.join(group.seeds)}]"),
                    round(group.steps),
                    round(float(group.seconds), 3),
                    {"": "yes", "unfinished": "no"}.get(group.flag, group.flag),
                ]
            )
    return file.getvalue().encode("utf-8-sig")  # without the mark, Excel guesses another encoding


def _setting(text: str) -> Any:
    """A setting's cell: a number, or else text."""
    value = literal(text)
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return value if is_number else _text(shown(text))


def _text(text: str) -> str:
    """A cell of text, with an apostrophe before what a spreadsheet would take for a formula."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
