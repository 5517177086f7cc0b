"""The report's ranking as text, for the terminal."""

from trainer.experiments.jobs.display import figure
from trainer.experiments.report.comparison import Comparison, Group, Task, plain

_MOST_ROWS = 20


def render(comparison: Comparison) -> str:
    """A table for each task, with its best groups first."""
    return "\n\n".join(map(_table, comparison.tasks))


def _table(task: Task) -> str:
    rows = [["rank", "score", "95% interval", "runs", "settings"]]
    rows += [_row(rank, task, group) for rank, group in enumerate(task.groups[:_MOST_ROWS], 1)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [plain(f"{task.name}, by {task.tags[0]} (the interquartile mean of the seeds)")]
    for *figures, label in rows:
        lines.append("  ".join([*map(str.rjust, figures, widths), label]))
    if (more := len(task.groups) - _MOST_ROWS) > 0:
        lines.append(f"and {more:,} more, which a report's file lists")
    return "\n".join(lines)


def _row(rank: int, task: Task, group: Group) -> list[str]:
    interval = " to ".join(map(figure, group.interval)) if group.interval else "-"
    label = plain(task.label(group)) + (f" ({group.flag})" if group.flag else "")
    return [str(rank), figure(group.iqm), interval, str(len(group.runs)), label]
