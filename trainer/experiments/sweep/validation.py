"""Try configs before any run starts: first apply each, then build it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from absl import logging

from trainer.config.statements import Binding, Statements
from trainer.errors import ConfigError, RunError
from trainer.experiments.jobs.job import DONE, REFUSED, Description, Job, Rehearsal
from trainer.experiments.jobs.scheduler import Scheduler
from trainer.experiments.sweep.grid import Point
from trainer.system.progress import say

_MANY_POINTS = 20  # which take a while to check
_DUMP = "train_rl.trajectory_dump_dir"


def on_threads(count: int) -> Binding:
    """The binding that gives a run this many threads."""
    return Binding("", "train_rl", "num_threads", count, "--num_threads")


class Recipe(NamedTuple):
    """A config that applies without error."""

    point: Point
    statements: Statements
    description: Description
    prefers_gpu: bool = False  # which only a rehearsal shows

    def job(self, root: Path, folder: Path, seed: int, threads: int, *bindings: Binding) -> Job:
        """The job that trains one seed into `folder`, for the sweep or study in `root`.

        `threads` is an expectation, and sets nothing.
        """
        seeding = Binding("", "train_rl", "seed", seed, "--seeds")
        statements = self.statements.followed_by(*bindings, seeding)
        job = Job(folder.name, "train", statements, folder, threads, self.prefers_gpu)
        return job._replace(experiment=root.resolve().name)


def describe(scheduler: Scheduler, base: Statements, points: Sequence[Point]) -> list[Recipe]:
    """Apply the config of each point, in a process of its own. A mistake in any is raised."""
    if len(points) >= _MANY_POINTS:
        say(f"Checking {len(points):,} configs.")
    configs = [base.followed_by(*point.bindings) for point in points]
    descriptions = _try(scheduler, "describe", configs, points, Path())
    recipes = []
    for point, statements, found in zip(points, configs, descriptions, strict=True):
        if found.settings.get(_DUMP, "None") != "None":
            raise ConfigError(
                f"Runs cannot share one {_DUMP}. Record each afterwards with `evaluate`."
            )
        # So that config.gin names this machine's folders, wherever the run trains.
        paths = Binding("", "train_rl", "import_paths", found.import_paths, "--config_file")
        recipes.append(Recipe(point, statements.followed_by(paths), found))
    return recipes


def rehearse(
    scheduler: Scheduler, recipes: Sequence[Recipe], folder: Path, warn: bool = True
) -> list[Rehearsal]:
    """Build each recipe's run, without training it. `warn` is about bindings without effect."""
    configs = [recipe.statements for recipe in recipes]
    points = [recipe.point for recipe in recipes]
    found = _try(scheduler, "rehearse", configs, points, folder)
    if warn:
        _warn_of_unused([rehearsal for rehearsal in found if rehearsal])
    return [
        rehearsal or Rehearsal(recipe.description)
        for rehearsal, recipe in zip(found, recipes, strict=True)
    ]


def _warn_of_unused(rehearsals: list[Rehearsal]) -> None:
    if not rehearsals:
        return
    unused = [
        name
        for name in rehearsals[0].unused
        if all(name in rehearsal.unused for rehearsal in rehearsals)
        and name != "RayVecEnv.address"  # which --ray_address binds
    ]
    if unused:
        logging.warning("These bindings have no effect on these runs: %s.", ", ".join(unused))


def _try(
    scheduler: Scheduler,
    task: Literal["describe", "rehearse"],
    configs: Sequence[Statements],
    points: Sequence[Point],
    folder: Path,
) -> list[Any]:
    """Perform a task on each config, and return the results in order.

    A run that crashes while it is built gives None. That is no mistake in the config, so the run is
    left to fail in its turn.
    """
    found: list[Any] = [None] * len(configs)
    trying = (Job(str(number), task, config, folder) for number, config in enumerate(configs))
    for job, outcome in scheduler.each(trying):
        if outcome.status == REFUSED or (outcome.status != DONE and task == "describe"):
            scheduler.stop_all()
            message = outcome.message
            if text := points[int(job.name)].text:
                message += f"\nThat is with {text}. No run was started."
            raise ConfigError(message) if outcome.status == REFUSED else RunError(message)
        found[int(job.name)] = outcome.value
    return found
