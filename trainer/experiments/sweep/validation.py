"""Try configs before any run starts: first apply each, then build it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from absl import logging

from trainer.config.statements import Binding, Statements
from trainer.errors import ConfigError, RunError
from trainer.experiments.jobs.job import REFUSED, Description, Job, Rehearsal
from trainer.experiments.jobs.scheduler import Scheduler
from trainer.experiments.sweep.grid import Point
from trainer.system.progress import say

_MANY_POINTS = 20  # which take a while to check
_DUMP = "train_rl.trajectory_dump_dir"


def on_threads(count: int) -> Binding:
    return Binding("", "train_rl", "num_threads", count, "--num_threads")


class Recipe(NamedTuple):
    """A config that applies without error."""

    point: Point
    statements: Statements
    description: Description

    def job(self, folder: Path, seed: int, threads: int, *bindings: Binding) -> Job:
        """`threads` is what the run is expected to take, and sets nothing."""
        seeding = Binding("", "train_rl", "seed", seed, "--seeds")
        statements = self.statements.followed_by(*bindings, seeding)
        return Job(folder.name, "train", statements, folder, threads)


def describe(scheduler: Scheduler, base: Statements, points: Sequence[Point]) -> list[Recipe]:
    if len(points) >= _MANY_POINTS:
        say(f"Checking {len(points):,} configs.")
    configs = [base.followed_by(*point.bindings) for point in points]
    recipes = []
    for point, statements, found in zip(
        points, configs, _try(scheduler, "describe", configs, points, Path()), strict=True
    ):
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
    configs, points = [r.statements for r in recipes], [r.point for r in recipes]
    found = _try(scheduler, "rehearse", configs, points, folder)
    if warn and (built := [rehearsal for rehearsal in found if rehearsal]):
        unused = [name for name in built[0].unused if all(name in one.unused for one in built)]
        if unused := [name for name in unused if name != "RayVecEnv.address"]:  # --ray_address
            logging.warning("These bindings have no effect on these runs: %s.", ", ".join(unused))
    return [one or Rehearsal(r.description) for one, r in zip(found, recipes, strict=True)]


def _try(
    scheduler: Scheduler,
    task: Literal["describe", "rehearse"],
    configs: Sequence[Statements],
    points: Sequence[Point],
    folder: Path,
) -> list[Any]:
    """An environment that crashes while it is built is no mistake in the config: its runs fail."""
    found: list[Any] = [None] * len(configs)
    trying = (Job(str(number), task, config, folder) for number, config in enumerate(configs))
    for job, outcome in scheduler.each(trying):
        if outcome.status == REFUSED or (outcome.status and task == "describe"):
            scheduler.stop_all()
            text = points[int(job.name)].text
            kind = ConfigError if outcome.status == REFUSED else RunError
            raise kind(outcome.message + f"\nThat is with {text}. No run was started." * bool(text))
        found[int(job.name)] = outcome.value
    return found
