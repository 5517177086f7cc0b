"""Train every combination of seeds and settings."""

import collections
import contextlib
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import logging

from trainer.config.statements import Statements
from trainer.errors import ConfigError, RunError
from trainer.experiments.jobs.display import Display, cause, failures, figure
from trainer.experiments.jobs.job import ALL_THREADS, DONE, Job, Outcome, Rehearsal, cores_for
from trainer.experiments.jobs.scheduler import Scheduler
from trainer.experiments.machines import Machines
from trainer.experiments.records import SEED, Metrics, is_finished, literal
from trainer.experiments.report import ranking
from trainer.experiments.report.comparison import compare
from trainer.experiments.sweep import grid, plans, validation
from trainer.experiments.sweep.folder_allocator import FolderAllocator
from trainer.experiments.sweep.grid import Axis, Point
from trainer.experiments.sweep.validation import Recipe
from trainer.storage.folder import written_settings
from trainer.system.progress import say
from trainer.trackers.tracker import incomplete_records


class PlannedRun(NamedTuple):
    """A run that a sweep or a study means to train."""

    job: Job
    settings: dict[str, str] | None  # None: those in its folder
    length: int  # in steps


def sweep(
    machines: Machines,
    statements: Statements,
    folder: Path,
    axes: Sequence[Axis],
    seeds: Sequence[int] | None,
    index: int | None = None,
) -> None:
    """Check every config, give each run a folder, and train the runs that are unfinished.

    Without `seeds`, the config's one seed is used. With `index`, only that run is trained, as one
    job of an array; it counts through the seeds fastest.
    """
    n_seeds = len(seeds) if seeds else 1
    points = grid.points_of(axes, n_seeds)
    count = len(points) * n_seeds
    if index is not None and not 0 <= index < count:
        raise ConfigError(f"--index is {index}, and this sweep's runs are 0 to {count - 1}.")
    own = None if index is None else points[index // n_seeds]
    base = grid.with_references_of(axes, statements)
    recipes = validation.describe(machines.here, base, _near(own, points) if own else points)
    varied = _varied_settings(recipes)
    seeds = seeds or [int(recipes[0].description.settings[SEED])]
    labels = [point.label(seed) for point in points for seed in seeds]
    folders = FolderAllocator(folder, set(labels), varied)
    scheduler = machines.for_runs(recipes)

    def built(some: list[Point]) -> list[dict[str, str]]:
        described = validation.describe(machines.here, base, some)
        rehearsed = validation.rehearse(scheduler, described, folder, warn=False)
        return [rehearsal.description.settings for rehearsal in rehearsed]

    if index is None:
        rehearsals = validation.rehearse(scheduler, recipes, folder)
        _check_each_matters(axes, points, [found.description.settings for found in rehearsals])
    else:
        _check_each_matters_near(points[index // n_seeds], points, recipes, built)
        recipes = [recipe for recipe in recipes if recipe.point is own]
        seeds = [seeds[index % n_seeds]]
        rehearsals = validation.rehearse(scheduler, recipes, folder)

    cores = scheduler.pool.cores
    is_crowded = len(recipes) * len(seeds) * cores_for(ALL_THREADS, cores) > cores
    spare_threads = is_crowded and "train_rl.num_threads" not in varied
    runs = [
        _plan(recipe, rehearsal, seed, folders, spare_threads)
        for recipe, rehearsal in zip(recipes, rehearsals, strict=True)
        for seed in seeds
    ]
    others = len(folders.stored.keys() - folders.taken)
    if index is None and others:
        say(f"{folder} also holds runs that are no part of this sweep ({others}). They are kept.")
    plans.record(folder, labels, [run.job.name for run in runs], index)
    _train(scheduler, runs, folder)
    if index is None:
        with contextlib.suppress(ConfigError):  # No run has logged anything to rank by.
            say(f"\n{ranking.render(compare([str(run.job.folder) for run in runs]))}\n")
        say(f"Compare them with: rl-trainer report {shlex.quote(str(folder))} --to=report.html")


def _plan(
    recipe: Recipe, rehearsal: Rehearsal, seed: int, folders: FolderAllocator, spare_threads: bool
) -> PlannedRun:
    """One run, in its folder. With `spare_threads` it takes one thread if that changes nothing."""
    folder = folders.allocate(
        recipe.point.label(seed),
        rehearsal.description,
        seed,
        may_extend=not rehearsal.depends_on_length,
    )
    recipe = recipe._replace(prefers_gpu=rehearsal.prefers_gpu)
    if spare_threads and rehearsal.same_on_one_thread:
        job = recipe.job(folder.parent, folder, seed, 1, validation.on_threads(1))
    else:
        job = recipe.job(folder.parent, folder, seed, rehearsal.threads)
    return PlannedRun(job, rehearsal.description.settings, rehearsal.total_steps)


def train_all(scheduler: Scheduler, runs: Sequence[PlannedRun]) -> list[tuple[Job, Outcome]]:
    """Train the runs that are unfinished, and return the jobs that failed.

    A finished run is started too if its tracker lacks something, which it then sends.
    """
    waiting = {
        run.job.name: run
        for run in runs
        if not is_finished(run.job.folder, run.settings) or incomplete_records(run.job.folder)
    }
    failed = []
    with contextlib.closing(Display(run.length for run in waiting.values())) as display:
        for run in waiting.values():
            scheduler.submit(run.job)
        while scheduler.is_busy:
            for job, outcome in scheduler.step():
                run = waiting[job.name]
                if outcome.status == DONE:
                    result = _score(run)
                else:
                    result = f"FAILED. {cause(outcome)}"
                    failed.append((job, outcome))
                display.end(job, run.length, outcome, result)
            for name, job in scheduler.running.items():
                display.follow(job, waiting[name].length)
            display.refresh()
    return failed


def _train(scheduler: Scheduler, runs: list[PlannedRun], folder: Path) -> None:
    finished = sum(is_finished(run.job.folder, run.settings) for run in runs)
    what = f"{len(runs):,} runs in {folder}" if len(runs) > 1 else f"1 run in {runs[0].job.folder}"
    if finished:
        what += f", of which {finished:,} finished earlier"
    say(f"Sweeping {what}")
    if len(runs) - finished > 1 and any(run.job.threads == ALL_THREADS for run in runs):
        logging.info(
            "These networks are large enough to take several threads, as they would alone. With "
            "--num_threads=1 more runs go at once, which is usually faster."
        )
    if failed := train_all(scheduler, runs):
        raise RunError(failures(failed, len(runs)) + "\nThe same command tries them again.")


def _score(run: PlannedRun) -> str:
    """What to say of a finished run: its last score."""
    metrics = Metrics(run.job.folder).read()
    settings = written_settings(run.job.folder)
    for tag in (literal(settings.get("train_rl.best_metric")), "train/episode_return"):
        if tag in metrics.diverged:
            return f"finished, but {tag} is not finite"
        if series := metrics.series(tag):
            return f"finished, {tag} {figure(series[-1][1])}"
    return "finished"


def _near(own: Point, points: list[Point]) -> list[Point]:
    """The points within one step of `own`, which between them hold every value.

    If each job of an array tried every point, the work would be quadratic.
    """
    return [point for point in points if _distance(point, own) <= 1]


def _distance(one: Point, other: Point) -> int:
    """The number of axes on which two points differ."""
    return sum(a is not b for a, b in zip(one.bindings, other.bindings, strict=True))


def _varied_settings(recipes: list[Recipe]) -> set[str]:
    first, *others = (recipe.description.settings for recipe in recipes)
    return {
        name for other in others for name in first | other if first.get(name) != other.get(name)
    }


def _without(point: Point, place: int) -> str:
    """A point's text without one axis. It is equal for the points of a line along that axis."""
    return Point(point.bindings[:place] + point.bindings[place + 1 :]).text


def _no_effect(name: str) -> ConfigError:
    return ConfigError(
        f"--grid: {name} has no effect here, so its values would all give the same run. `check` "
        "prints the settings that are in effect."
    )


def _check_each_matters_near(
    own: Point,
    points: list[Point],
    near: list[Recipe],
    built: Callable[[list[Point]], list[dict[str, str]]],
) -> None:
    """Refuse an axis without effect, for one job of an array.

    Other points are built only for an axis that shows no effect, and only until it shows one.
    """

    def differ(configs: list[dict[str, str]]) -> bool:
        return any(config != configs[0] for config in configs)

    for place, binding in enumerate(own.bindings):
        line = [r for r in near if _without(r.point, place) == _without(own, place)]
        if len(line) == 1 or differ([recipe.description.settings for recipe in line]):
            continue
        lines = collections.defaultdict(list)
        for point in sorted(points, key=lambda point: _distance(point, own)):
            lines[_without(point, place)].append(point)
        if not any(differ(built(some)) for some in lines.values()):
            raise _no_effect(binding.name)


def _check_each_matters(
    axes: Sequence[Axis], points: list[Point], settings: list[dict[str, str]]
) -> None:
    """Refuse an axis whose values all give the same run. `settings` are those of each point."""
    configs = [frozenset(each.items()) for each in settings]
    for place, axis in enumerate(axes):
        others = [_without(p, place) for p in points]
        if len(axis) > 1 and len(set(zip(others, configs, strict=True))) == len(set(others)):
            raise _no_effect(axis[0].name)
    if repeats := len(configs) - len(set(configs)):
        logging.warning(
            "%d of the %d grid points repeat another, because a setting has no effect on them.",
            repeats,
            len(configs),
        )
