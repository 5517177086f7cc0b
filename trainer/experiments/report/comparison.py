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
    """One tag of one group, over training."""

    steps: np.ndarray
    seconds: np.ndarray  # the runs' mean wall time at those steps
    values: Estimate


class Group(NamedTuple):
    """The runs that differ only in their seed, with their scores."""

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
        if self.diverged:
            return "diverged"
        return "" if self.finished else "unfinished"

    @property
    def seeds(self) -> list[str]:
        return [run.settings.get(SEED, "?") for run in self.runs]


class Task(NamedTuple):
    """The groups that share an environment, and so can be ranked."""

    name: str
    unit: str  # of steps
    tags: list[str]  # the first is the one that ranks
    columns: list[str]  # the settings that differ
    groups: list[Group]  # best first, and flagged ones last

    @property
    def shared(self) -> dict[str, str]:
        """The settings that do not differ among its groups."""
        merged = {k: v for group in self.groups for k, v in group.settings.items()}
        return {k: v for k, v in merged.items() if k not in [*self.columns, seed_groups.FOLDER]}

    def heading(self, column: str) -> str:
        return column.removeprefix("train_rl.")

    def label(self, group: Group) -> str:
        """A group's name, made of the settings that tell it apart."""
        parts = (
            f"{self.heading(name)} = {shown(group.settings[name])}"
            for name in self.columns
            if name in group.settings
        )
        return ", ".join(parts) or shown(group.settings.get("train_rl.algorithm", "all runs"))


class Comparison(NamedTuple):
    """All that a report shows."""

    tasks: list[Task]
    notes: list[str]  # what was left out, and why


def compare(sources: Sequence[str], metric: str | None = None) -> Comparison:
    """Read the runs under these folders, and rank them by `metric` or by their own aim."""
    notes: list[str] = []
    runs = find_runs(sources, notes)
    tags = {tag for run in runs for row in run.metrics.rows for tag in row}
    if runs and metric and metric not in tags:
        raise ConfigError(f"--metric: no run has logged '{metric}'.{suggestion(metric, tags)}")
    tasks = [_task(some, metric, notes) for some in seed_groups.split(runs, _subject)]
    tasks = sorted((task for task in tasks if task.groups), key=lambda task: task.name)
    if not tasks:
        raise ConfigError("\n  ".join(["There is nothing to report.", *map(plain, notes[:10])]))
    return Comparison(tasks, [plain(note) for note in notes])


def plain(text: str) -> str:
    """The text without what no page, table or terminal should get, such as control characters."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def shown(setting: str) -> str:
    """A setting's value for display.

    Text loses its quotes, unless it would then pass for a number, a date or another value.
    """
    value = literal(setting)
    is_word = isinstance(value, str) and value[:1].isalpha() and literal(value) is None
    return plain(value if is_word and value.lower() not in ("none", "true", "false") else setting)


def _subject(run: StoredRun) -> tuple[str, str]:
    """A run's environment and its kind of steps. Only runs that share both can be compared."""
    names = (run.settings.get(f"train_rl.{key}") for key in ("env_class", "env_name", "dataset"))
    name = next((name for name in names if name not in (None, "None")), None)
    unit = "environment steps" if run.metrics.rows[-1].get("env_steps") else "gradient steps"
    return shown(name or "Runs").lstrip("@"), unit


def _task(runs: list[StoredRun], metric: str | None, notes: list[str]) -> Task:
    """The runs of one environment, in groups, ranked."""
    aim, mode = _usual_aim(runs)
    tags = _tags_to_show(runs, metric, aim)
    lower_is_better = mode == "'min'" if tags[0] == aim else "loss/" in tags[0]

    def rank(group: Group) -> tuple[bool, bool, float]:
        return group.diverged, not group.finished, group.iqm if lower_is_better else -group.iqm

    groups = [_group(seeds, tags, notes) for seeds in seed_groups.group(runs, notes)]
    ranked = sorted(filter(None, groups), key=rank)
    columns = seed_groups.differing([group.settings for group in ranked])
    name, unit = _subject(runs[0])
    return Task(name, unit, tags, columns, ranked)


def _usual_aim(runs: list[StoredRun]) -> tuple[str, str | None]:
    """The `best_metric` and `best_mode` that most of the runs have."""
    aims = collections.Counter[tuple[str, str | None]]()
    for run in runs:
        tag = shown(run.settings.get("train_rl.best_metric", ""))
        aims[tag, run.settings.get("train_rl.best_mode")] += 1
    return aims.most_common(1)[0][0]


def _tags_to_show(runs: list[StoredRun], metric: str | None, aim: str) -> list[str]:
    """The tags that get curves. The first one ranks."""
    logged = {tag for run in runs for row in run.metrics.rows for tag in row}
    usual = [tag for tag in (aim, *_USUAL_TAGS) if tag and tag in logged]
    tags = list(dict.fromkeys([metric, *usual] if metric else usual))
    losses = sorted(tag for tag in logged if "loss/" in tag)  # all that an offline run may have
    return tags or losses or [aim]


def _group(seeds: seed_groups.Seeds, tags: list[str], notes: list[str]) -> Group | None:
    """The scores and curves of one config's seeds, or None if none of them can be scored."""
    tag = tags[0]
    runs = _runs_that_count(seeds.runs, tag, notes)
    if not runs:
        return None
    series = [np.array(run.metrics.series(tag)).T for run in runs]
    ends = _steps_to_score(runs, [steps[-1] for steps, _ in series], notes)
    scores = [float(np.interp(end, *points)) for end, points in zip(ends, series, strict=True)]
    iqm, low, high = (float(part[0]) for part in estimate(np.array(scores)[:, None]))
    return Group(
        settings=seeds.settings,
        runs=runs,
        scores=scores,
        iqm=iqm,
        interval=(low, high) if len(runs) > 1 else None,
        steps=float(np.mean(ends)),
        seconds=np.mean([run.seconds_at(end) for run, end in zip(runs, ends, strict=True)]),
        curves={name: curve for name in tags if (curve := _curve(runs, name))},
        finished=runs[0].finished,
        diverged=any(tag in run.metrics.diverged for run in seeds.runs),
    )


def _runs_that_count(seeds: list[StoredRun], tag: str, notes: list[str]) -> list[StoredRun]:
    """The finished runs that logged `tag`, or else the unfinished ones, in the order of seeds."""
    runs = [run for run in seeds if run.metrics.series(tag)]
    notes += [f"Left out {run.name}: it has no {tag}." for run in seeds if run not in runs]
    if any(run.finished for run in runs):
        notes += [f"Left out {_unfinished(run)}." for run in runs if not run.finished]
        runs = [run for run in runs if run.finished]
    for run in seeds:
        if tag in run.metrics.diverged:
            step = run.metrics.diverged[tag]
            note = f"{run.name} diverged: its {tag} is not finite from step {step:,.0f} on."
            if run in runs:
                note += " It counts with its last finite value."
            notes.append(note)
    return sorted(runs, key=lambda run: run.settings.get(SEED, "").zfill(20))


def _steps_to_score(runs: list[StoredRun], ends: list[float], notes: list[str]) -> list[float]:
    """The step at which each run is scored: its end, or if unfinished, the shortest one's end."""
    if not runs[0].finished:
        for run in runs:
            notes.append(f"Shown in part, as none of its seeds has finished: {_unfinished(run)}.")
        return [min(ends)] * len(runs)
    if min(ends) < max(ends):
        shortest = runs[int(np.argmin(ends))].name
        notes.append(
            f"Left out of the curves the steps from {min(ends):,.0f} to {max(ends):,.0f} of the "
            f"group of {shortest}, which ended first. The table has each run's last value."
        )
    return ends


def _unfinished(run: StoredRun) -> str:
    return f"{run.name}, which is unfinished at step {run.metrics.steps:,.0f}"


def _curve(runs: list[StoredRun], tag: str) -> Curve | None:
    """A tag's curve over the steps that all the runs cover, so each point has the same seeds."""
    series = [np.array(run.metrics.series(tag)).T for run in runs]
    if not all(points.size for points in series):
        return None
    first = max(steps[0] for steps, _ in series)
    last = min(steps[-1] for steps, _ in series)
    steps = np.unique(np.concatenate([steps for steps, _ in series]))
    steps = steps[(steps >= first) & (steps <= last)]
    if not len(steps):
        return None
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MAX_POINTS)).round().astype(int)]
    values = np.array([np.interp(steps, *points) for points in series])
    return Curve(steps, np.mean([run.seconds_at(steps) for run in runs], axis=0), estimate(values))
