"""From runs to what every form of the report shows: for each task, its groups in order."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.errors import ConfigError, suggestion
from trainer.experiments.records import SEED, literal
from trainer.experiments.report import seed_groups
from trainer.experiments.report.estimates import Estimate, estimate
from trainer.experiments.report.stored_runs import StoredRun, find_runs

_USUAL_TAGS = ("eval/episode_return", "train/episode_return", "eval/info/is_success")
_MAX_POINTS = 120


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray  # the runs' mean wall time at those steps
    values: Estimate


class Group(NamedTuple):
    settings: dict[str, str]
    runs: list[StoredRun]
    scores: list[float]  # each run's
    iqm: float
    interval: tuple[float, float] | None  # None for a single run
    steps: float  # these two are means over the runs
    seconds: float
    curves: dict[str, Curve]  # by tag
    finished: bool
    diverged: bool  # the ranking metric of one of its runs ended as NaN or infinity

    @property
    def flag(self) -> str:
        """Why its score is not to be taken as it stands, if there is a reason."""
        return "diverged" if self.diverged else "" if self.finished else "unfinished"

    @property
    def seeds(self) -> list[str]:
        return [run.settings.get(SEED, "?") for run in self.runs]


class Task(NamedTuple):
    name: str
    unit: str  # of steps
    tags: list[str]  # the first is the one that ranks
    columns: list[str]  # the settings that differ
    groups: list[Group]  # best first, and flagged ones last

    @property
    def shared(self) -> dict[str, str]:
        merged = {k: v for group in self.groups for k, v in group.settings.items()}
        return {k: v for k, v in merged.items() if k not in [*self.columns, seed_groups.FOLDER]}

    def heading(self, column: str) -> str:
        return column.removeprefix("train_rl.")

    def label(self, group: Group) -> str:
        parts = (
            f"{self.heading(name)} = {shown(group.settings[name])}"
            for name in self.columns
            if name in group.settings
        )
        return ", ".join(parts) or shown(group.settings.get("train_rl.algorithm", "all runs"))


class Comparison(NamedTuple):
    tasks: list[Task]
    notes: list[str]  # what was left out, and why


def compare(sources: Sequence[str], metric: str | None = None) -> Comparison:
    notes: list[str] = []
    runs = find_runs(sources, notes)
    tags = {tag for run in runs for row in run.metrics.rows for tag in row}
    if runs and metric and metric not in tags:
        raise ConfigError(f"--metric: no run has logged '{metric}'.{suggestion(metric, tags)}")
    tasks = [_task(some, metric, notes) for some in seed_groups.split(runs, _subject)]
    if not (tasks := sorted((task for task in tasks if task.groups), key=lambda task: task.name)):
        raise ConfigError("\n  ".join(["There is nothing to report.", *map(plain, notes[:10])]))
    return Comparison(tasks, [plain(note) for note in notes])


def plain(text: str) -> str:
    """Without what no page, table or terminal should be handed, such as control characters."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def shown(setting: str) -> str:
    """Text loses its quotes, unless it would then pass for a number, a date or another value."""
    value = literal(setting)
    is_word = isinstance(value, str) and value[:1].isalpha() and literal(value) is None
    return plain(value if is_word and value.lower() not in ("none", "true", "false") else setting)


def _subject(run: StoredRun) -> tuple[str, str]:
    """Scores of different environments do not compare, and nor do the two kinds of steps."""
    names = (run.settings.get(f"train_rl.{key}") for key in ("env_class", "env_name", "dataset"))
    name = next((name for name in names if name not in (None, "None")), None)
    unit = "environment steps" if run.metrics.rows[-1].get("env_steps") else "gradient steps"
    return shown(name or "Runs").lstrip("@"), unit


def _task(runs: list[StoredRun], metric: str | None, notes: list[str]) -> Task:
    logged = {tag for run in runs for row in run.metrics.rows for tag in row}
    aims = collections.Counter(
        (
            shown(run.settings.get("train_rl.best_metric", "")),
            run.settings.get("train_rl.best_mode"),
        )
        for run in runs
    )
    aim, mode = aims.most_common(1)[0][0]
    tags = list(dict.fromkeys(t for t in (metric, aim, *_USUAL_TAGS) if t and t in logged))
    losses = sorted(tag for tag in logged if "loss/" in tag)  # all that an offline run may have
    tags = list(dict.fromkeys([metric, *tags])) if metric else tags or losses or [aim]
    sign = 1 if (mode == "'min'" if tags[0] == aim else "loss/" in tags[0]) else -1
    groups = [_group(seeds, tags, notes) for seeds in seed_groups.group(runs, notes)]
    ranked = sorted(filter(None, groups), key=lambda g: (g.diverged, not g.finished, sign * g.iqm))
    name, unit = _subject(runs[0])
    return Task(name, unit, tags, seed_groups.differing([g.settings for g in ranked]), ranked)


def _group(seeds: seed_groups.Seeds, tags: list[str], notes: list[str]) -> Group | None:
    runs = [run for run in seeds.runs if run.metrics.series(tags[0])]
    notes += [f"Left out {r.name}: it has no {tags[0]}." for r in seeds.runs if r not in runs]
    if finished := any(run.finished for run in runs):
        notes += [f"Left out {_unfinished(run)}." for run in runs if not run.finished]
        runs = [run for run in runs if run.finished]
    diverged = [run for run in seeds.runs if tags[0] in run.metrics.diverged]
    notes += [
        f"{run.name} diverged: its {tags[0]} is not finite from step "
        f"{run.metrics.diverged[tags[0]]:,.0f} on."
        + " It counts with its last finite value."
        * (run in runs)
        for run in diverged
    ]
    if not runs:
        return None
    runs.sort(key=lambda run: run.settings.get(SEED, "").zfill(20))
    series = [np.array(run.metrics.series(tags[0])).T for run in runs]
    ends = [steps[-1] for steps, _ in series]
    if not finished:  # They are compared where the shortest stands.
        notes += [
            f"Shown in part, as none of its seeds has finished: {_unfinished(r)}." for r in runs
        ]
        ends = [min(ends)] * len(runs)
    elif min(ends) < max(ends):
        shortest = runs[int(np.argmin(ends))].name
        notes.append(
            f"Left out of the curves the steps from {min(ends):,.0f} to {max(ends):,.0f} of the "
            f"group of {shortest}, which ended first. The table has each run's last value."
        )
    scores = [float(np.interp(end, *points)) for end, points in zip(ends, series, strict=True)]
    iqm, low, high = (float(part[0]) for part in estimate(np.array(scores)[:, None]))
    seconds = np.mean([run.seconds_at(end) for run, end in zip(runs, ends, strict=True)])
    curves = {tag: curve for tag in tags if (curve := _curve(runs, tag))}
    interval, steps = (low, high) if len(runs) > 1 else None, float(np.mean(ends))
    return Group(
        seeds.settings,
        runs,
        scores,
        iqm,
        interval,
        steps,
        seconds,
        curves,
        finished,
        bool(diverged),
    )


def _unfinished(run: StoredRun) -> str:
    return f"{run.name}, which is unfinished at step {run.metrics.steps:,.0f}"


def _curve(runs: list[StoredRun], tag: str) -> Curve | None:
    """Over the steps that all the runs cover, so that every point has the same seeds."""
    series = [np.array(run.metrics.series(tag)).T for run in runs]
    if not all(points.size for points in series):
        return None
    first, last = max(steps[0] for steps, _ in series), min(steps[-1] for steps, _ in series)
    steps = np.unique(np.concatenate([steps for steps, _ in series]))
    if not len(steps := steps[(steps >= first) & (steps <= last)]):
        return None
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MAX_POINTS)).round().astype(int)]
    values = np.array([np.interp(steps, *points) for points in series])
    return Curve(steps, np.mean([run.seconds_at(steps) for run in runs], axis=0), estimate(values))
