"""Search for hyperparameters, run the best again on fresh seeds, and write the winner down."""

import contextlib
import re
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trainer.config.statements import Statements
from trainer.envs.suites import explaining_missing_extras
from trainer.errors import ConfigError, RunError, suggestion
from trainer.experiments.jobs.display import Display, cause, failures, figure
from trainer.experiments.jobs.job import DONE, FAILED, REFUSED, STOPPED, Job, Outcome
from trainer.experiments.machines import Machines
from trainer.experiments.records import SEED, Metrics, essentials, literal
from trainer.experiments.sweep import grid, validation
from trainer.experiments.sweep.grid import Point
from trainer.experiments.sweep.runner import PlannedRun, train_all
from trainer.experiments.tune import search_space
from trainer.experiments.tune.default_spaces import NORMALIZATION, default_space
from trainer.storage.archives import write_atomically
from trainer.storage.folder import CONFIG_FILE, CONFIG_HEADER, locked
from trainer.system.progress import say

if TYPE_CHECKING:  # Optuna is an extra.
    from optuna.trial import FrozenTrial

BEST_FILE = "best.gin"
_THREADS = "train_rl.num_threads"


def tune(machines: Machines, statements: Statements, folder: Path, trials: int) -> None:
    """Run or resume the study in `folder`. `trials` includes those that it has already."""
    if not 1 <= trials <= grid.MAX_RUNS:
        raise ConfigError(f"--trials must be from 1 to {grid.MAX_RUNS:,}, not {trials:,}.")
    with explaining_missing_extras():
        import optuna  # noqa: F401
    tuner = _Tuner(machines, statements, folder)
    with locked(folder):
        tuner.open_study()
        tuner.search(trials)
        tuner.choose()


class _Score(NamedTuple):
    """A config's result on the fresh seeds. It compares by `last`, and then by `overall`."""

    last: float  # the mean of the runs' last values
    overall: float  # the mean of all their values, which favours the faster learner


class _Tuner:
    """One `tune` command. The constructor checks everything, and writes nothing."""

    def __init__(self, machines: Machines, statements: Statements, folder: Path) -> None:
        self._folder = folder
        self._options = search_space.read_settings(statements.tuning)
        self._here = machines.here
        self._given = statements
        given = self._options.space
        if given:
            where = [b.where for b in statements.tuning if b.parameter == "space"][-1]
            self._space = search_space.read_space(given, where)
            statements = grid.with_references_of([d.samples() for d in self._space], statements)
        (self._base,) = validation.describe(machines.here, statements, [Point(())])
        settings = self._base.description.settings
        self._seed = int(settings[SEED])
        self._metric = literal(settings["train_rl.best_metric"])
        self._maximize = literal(settings["train_rl.best_mode"]) == "max"
        if self._metric.startswith("eval/") and settings.get("train_rl.eval_every") == "0":
            raise ConfigError(
                f"tune compares trials by {self._metric}, but train_rl.eval_every = 0 turns "
                "evaluation off."
            )
        points = []
        if given:
            points = [Point((one,)) for dimension in self._space for one in dimension.samples()]
        recipes = validation.describe(machines.here, self._base.statements, points)
        self._scheduler = machines.for_runs([self._base, *recipes])
        found, *others = validation.rehearse(self._scheduler, [self._base, *recipes], folder)
        self._base = self._base._replace(prefers_gpu=found.prefers_gpu)
        self._length = found.total_steps or 1
        self._settings = found.description.settings
        if given:
            self._check_each_matters([other.description.settings for other in others])
        else:
            pinned = {b.name for b in statements.bindings if b.where == "--config"}
            default = default_space(found.description, self._length, pinned)
            self._space = search_space.read_space(default, "the default tune.space")
        self._threads = literal(settings[_THREADS]) or 1
        self._failed: list[tuple[Job, Outcome]] = []
        self._n_reported: dict[str, int] = {}  # by job, the values that the study has seen
        self._pruned: set[str] = set()

    def open_study(self) -> None:
        from trainer.experiments.tune.study import Study, stored_identity

        if not self._options.space and (stored := stored_identity(self._folder)):
            # A study keeps the default space that it began with.
            searched = stored.get("tune.space", "")
            if not any(f"{name}: " in searched for name in NORMALIZATION):
                self._space = [d for d in self._space if d.setting.name not in NORMALIZATION]
        identity = essentials(self._settings) | {
            "tune.space": ", ".join(sorted(f"{d.setting.name}: {d.text}" for d in self._space)),
            "the user's settings": ", ".join(sorted(self._base.description.users)),
        }
        self._study = Study(
            self._folder, self._space, self._options, identity, self._seed, self._maximize
        )

    def search(self, count: int) -> None:
        """Run trials until the study has `count`, the interrupted and the failed ones first."""
        study = self._study
        scheduler = self._scheduler
        reopened = study.reopen()
        earlier = len(study.latest())
        n_new = max(count - earlier, 0)
        goal = f"{'highest' if self._maximize else 'lowest'} {self._metric}"
        resumed = f" The study has {earlier} trials already." if earlier else ""
        say(f"Tuning for the {goal} in {self._folder}.{resumed}")
        say(search_space.space_text(self._space))

        running: dict[str, FrozenTrial] = {}  # by their jobs' names
        lengths = [self._length] * (len(reopened) + n_new)
        with contextlib.closing(Display(lengths, "trials")) as display:
            while reopened or n_new or scheduler.is_busy:
                # A trial is drawn only when it can start, so that it learns from all before it.
                while (reopened or n_new) and scheduler.has_room(self._threads):
                    if reopened:
                        trial = reopened.pop(0)
                    elif new_trial := study.ask():
                        trial = new_trial
                        n_new -= 1
                    else:
                        say("Every combination in the space has been tried.")
                        n_new = 0
                        break
                    job = self._job(trial, self._seed, self._folder / "trials")
                    running[job.name] = trial
                    scheduler.submit(job)
                for job, outcome in scheduler.step():
                    result = self._conclude(running.pop(job.name), job, outcome)
                    display.end(job, self._length, outcome, result)
                for name, job in scheduler.running.items():
                    self._prune_if_behind(running[name], job, display.follow(job, self._length))
                display.refresh()
        say(f"Trials: {study.counts()}.")
        if not study.ranked():
            told = failures(self._failed, len(lengths), "trials") if self._failed else ""
            raise RunError(
                f"No trial is complete, so there is no {BEST_FILE}. The same command tries the "
                f"failed ones again, and a higher --trials adds more.\n{told}"
            )

    def choose(self) -> None:
        """Train the best trials on fresh seeds, and write the winner's config.

        The best of many noisy scores is partly luck, so only the fresh seeds decide.
        """
        finalists = self._study.ranked()[: self._options.finalists]
        seeds = range(self._seed + 1, self._seed + 1 + self._options.final_seeds)
        say(f"Running the best {len(finalists)} again on seeds {', '.join(map(str, seeds))}.")
        repeats = [
            [self._job(t, seed, self._folder / "finals") for seed in seeds] for t in finalists
        ]
        start = self._starting_jobs(seeds)
        runs = [PlannedRun(job, None, self._length) for group in (*repeats, start) for job in group]
        failed = train_all(self._scheduler, runs)
        lost = {job.name for job, _ in failed}
        scored = []
        for trial, group in zip(finalists, repeats, strict=True):
            heading = f"trial {trial.number}: {figure(trial.values[0])} in the search"
            score = self._score(group, lost)
            if score is None:
                say(f"{heading}, and left out because it failed on a fresh seed")
                continue
            say(f"{heading}, {figure(score.last)} on the fresh seeds")
            scored.append((score, trial, group[0].folder))
        if not scored:
            told = failures(failed, len(runs)) if failed else ""
            raise RunError(f"No finalist finished every fresh seed. {told}")
        best_of = max if self._maximize else min
        score, trial, folder = best_of(scored, key=lambda entry: entry[0])
        note = f"{self._metric} {figure(score.last)}, the mean of {len(seeds)} fresh seeds"
        verdict = self._verdict(score.last, self._score(start, lost))
        heading = f"# Chosen by `tune`: trial {trial.number}, with {note}.\n# {verdict}\n"
        self._write_best(folder, heading)
        path = shlex.quote(str(self._folder / BEST_FILE))
        say(f"The best is trial {trial.number}: {self._point(trial).text}")
        say(verdict)
        say(f"Train it with: rl-trainer --config_file={path}")

    def _starting_jobs(self, seeds: Sequence[int]) -> list[Job]:
        """The jobs of the user's own config, without the references that the space adds."""
        try:
            (start,) = validation.describe(self._here, self._given, [Point(())])
        except ConfigError:  # It binds a scope that only the space uses.
            return []
        start = start._replace(prefers_gpu=self._base.prefers_gpu)
        finals = self._folder / "finals"
        threads = validation.on_threads(self._threads)
        return [
            start.job(self._folder, finals / f"start,seed={s}", s, self._threads, threads)
            for s in seeds
        ]

    def _score(self, group: list[Job], lost: set[str]) -> _Score | None:
        """The score of one config's jobs, or None if any of them failed."""
        logs = [Metrics(job.folder).read() for job in group if job.name not in lost]
        series = [log.series(self._metric) for log in logs if self._metric not in log.diverged]
        if not group or len(series) < len(group) or not all(series):
            return None
        return _Score(
            last=statistics.fmean(points[-1][1] for points in series),
            overall=statistics.fmean(value for points in series for _, value in points),
        )

    def _verdict(self, best: float, start: _Score | None) -> str:
        if not start:
            return "The starting config did not run on every fresh seed, so it is not compared."
        gain = best - start.last if self._maximize else start.last - best
        if gain > 0:
            word = "better than"
        elif gain < 0:
            word = "WORSE than"
        else:
            word = "level with"
        return f"That is {word} the starting config, which has {figure(start.last)} on those seeds."

    def _point(self, trial: "FrozenTrial") -> Point:
        return Point(tuple(d.bound_to(trial.params[d.setting.name]) for d in self._space))

    def _job(self, trial: "FrozenTrial", seed: int, parent: Path) -> Job:
        name = f"trial={trial.number:04d},seed={seed}"
        bindings = validation.on_threads(self._threads), *self._point(trial).bindings
        return self._base.job(self._folder, parent / name, seed, self._threads, *bindings)

    def _shares(self, metrics: Metrics) -> list[tuple[float, float]]:
        """Each value of the metric, after the share of the run at which it was logged."""
        return [(steps / self._length, value) for steps, value in metrics.series(self._metric)]

    def _prune_if_behind(self, trial: "FrozenTrial", job: Job, metrics: Metrics) -> None:
        """Show the study a running trial's new values, and stop the trial if it says so."""
        shares = self._shares(metrics)
        if job.name in self._pruned or len(shares) <= self._n_reported.get(job.name, 0):
            return
        self._n_reported[job.name] = len(shares)
        if self._study.report(trial.number, shares):
            self._pruned.add(job.name)
            self._scheduler.pool.stop(job.name)

    def _conclude(self, trial: "FrozenTrial", job: Job, outcome: Outcome) -> str:
        """Tell the study how a trial ended, and return that in words."""
        study = self._study
        metrics = Metrics(job.folder).read()
        shares = self._shares(metrics)
        tried = self._point(trial).text
        study.report(trial.number, shares)
        if job.name in self._pruned and outcome.status == STOPPED:
            study.prune(trial.number)
            return f"pruned after {metrics.steps:,.0f} steps, with {tried}"
        if outcome.status == DONE and self._metric in metrics.diverged:
            outcome = Outcome(FAILED, f"Its last {self._metric} is not finite.")
        if outcome.status == DONE and shares:
            study.complete(trial.number, shares[-1][1])
            return f"{figure(shares[-1][1])}, with {tried}"
        study.fail(trial.number)
        if outcome.status == DONE:
            tags = {tag for row in metrics.rows for tag in row if "/" in tag}
            outcome = Outcome(REFUSED, f"It never logged {self._metric}.")
            if not study.ranked() and not self._metric.startswith("train/episode"):
                raise ConfigError(
                    f"train_rl.best_metric: a whole trial logged no '{self._metric}'."
                    + suggestion(self._metric, tags)
                )
        self._failed.append((job, outcome))
        return f"FAILED with {tried}. {cause(outcome)}"

    def _write_best(self, run: Path, heading: str) -> None:
        """Write a finalist's config.gin, with the seed and the threads that the user gave."""
        text = (run / CONFIG_FILE).read_text("utf-8").removeprefix(CONFIG_HEADER)
        for name in {SEED, _THREADS} - {dimension.setting.name for dimension in self._space}:
            line = f"{name} = {self._settings[name]}"
            text = re.sub(rf"(?m)^{re.escape(name)} = .*", line, text)
        write_atomically(self._folder / BEST_FILE, (heading + text).encode())

    def _check_each_matters(self, configs: Sequence[dict[str, str]]) -> None:
        """Refuse a dimension without effect. `configs` has one for each sample, in order."""
        if any("@" in dimension.text for dimension in self._space):
            return  # A setting may matter under one of those references only.
        remaining = iter(configs)
        for dimension in self._space:
            distinct = {frozenset(next(remaining).items()) for _ in dimension.values}
            if len(distinct) == 1 < len(dimension.values):
                raise ConfigError(
                    f"{dimension.setting.where}: tune.space holds {dimension.setting.name}, which "
                    "has no effect here. `check` prints the settings that are in effect."
                )
