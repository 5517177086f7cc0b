"""The Optuna study of `tune`, kept in a journal file. Only one process may have it open."""

import itertools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import JournalStorage, journal
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from trainer.config.setting_changes import setting_changes, with_later_settings
from trainer.config.statements import as_text
from trainer.errors import ConfigError
from trainer.experiments.tune.search_space import Dimension, TuneSettings
from trainer.system.seeds import derive_seed

FORMAT_VERSION = 1
STUDY_FILE = "study.log"
RUNGS = 20  # the shares of a run at which trials are compared
_FIRST_PRUNING_RUNG = 5
_DRAWS = 10  # from each sampler, in search of parameters that are new


class Study:
    """The trials of one search. `identity` is what must not change while it lasts."""

    def __init__(
        self,
        folder: Path,
        space: Sequence[Dimension],
        settings: TuneSettings,
        identity: dict[str, str],
        seed: int,
        maximize: bool,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._settings = settings
        self._seed = seed
        self._distributions = {d.setting.name: _distribution(d) for d in space}
        self._direction = StudyDirection.MAXIMIZE if maximize else StudyDirection.MINIMIZE
        if not (folder / STUDY_FILE).exists() and any(folder.glob("*/trial=*")):
            raise ConfigError(f"{folder} holds trials but no {STUDY_FILE}. Choose another folder.")
        self._storage = _open_journal(folder / STUDY_FILE)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name="tune",
            direction=self._direction,
            pruner=optuna.pruners.MedianPruner(settings.startup_trials, _FIRST_PRUNING_RUNG),
            load_if_exists=True,
        )
        self._id = self._storage.get_study_id_from_name("tune")
        if not self.trials():
            self._study.set_user_attr("tune", {"format_version": FORMAT_VERSION, "for": identity})
        _check_fit(self._study.user_attrs.get("tune", {}), identity, folder)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def latest(self) -> list[FrozenTrial]:
        """The last try of each set of parameters."""
        return list({frozenset(trial.params.items()): trial for trial in self.trials()}.values())

    def reopen(self) -> list[FrozenTrial]:
        """The interrupted trials, and a new one for each that failed, as Optuna revives none."""
        for trial in self.latest():
            if trial.state == TrialState.FAIL:
                self._add(trial.params)
        return self.trials(TrialState.RUNNING)

    def ranked(self) -> list[FrozenTrial]:
        """The complete trials, best first. Of two that end level, the faster learner is better."""
        sign = -1 if self._direction == StudyDirection.MAXIMIZE else 1
        return sorted(
            self.trials(TrialState.COMPLETE),
            key=lambda t: (sign * t.values[0], sign * _mean(list(t.intermediate_values.values()))),
        )

    def ask(self) -> FrozenTrial | None:
        """A new trial, stored in one write with its parameters. None once all have been tried."""
        tried = [trial.params for trial in self.trials()]
        for params in self._proposals():
            if params not in tried:
                return self._add(params)
        return None

    def _add(self, params: dict[str, Any]) -> FrozenTrial:
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING, params=params, distributions=self._distributions
            )
        )
        return self.trials()[-1]

    def report(self, number: int, points: Sequence[tuple[float, float]]) -> bool:
        """Take all of a trial's (share of the run, value) so far. Returns whether to prune it."""
        key = self._storage.get_trial_id_from_study_id_trial_number(self._id, number)
        done = self._storage.get_trial(key).last_step or 0
        trial = optuna.trial.Trial(self._study, key)
        prune = False
        for share, value in points:
            # By rungs, because trials with other rollouts evaluate at slightly other steps.
            for rung in range(done + 1, min(int(share * RUNGS + 1e-9), RUNGS) + 1):
                trial.report(value, rung)
                done = rung
                prune = self._settings.prune and rung < RUNGS and trial.should_prune()
        return prune

    def complete(self, number: int, value: float) -> None:
        self._study.tell(number, value)

    def prune(self, number: int) -> None:
        self._study.tell(number, state=TrialState.PRUNED)

    def fail(self, number: int) -> None:
        self._study.tell(number, state=TrialState.FAIL)

    def counts(self) -> str:
        states = {
            "complete": TrialState.COMPLETE,
            "pruned": TrialState.PRUNED,
            "failed": TrialState.FAIL,
        }
        found = [trial.state for trial in self.latest()]
        return ", ".join(f"{found.count(state)} {word}" for word, state in states.items())

    def _proposals(self) -> Iterator[dict[str, Any]]:
        """Parameters to try: the sampler's, then random ones, then every combination in turn.

        A study does not store its sampler, so each draw has a seed of its own.
        """
        trials = self.trials()
        for draw in range(2 * _DRAWS):
            seed = derive_seed(self._seed, len(trials), draw)
            startup = self._settings.startup_trials if draw < _DRAWS else len(trials) + 1
            with warnings.catch_warnings(action="ignore"):  # older releases: "experimental"
                sampler = optuna.samplers.TPESampler(
                    n_startup_trials=startup, seed=seed, constant_liar=True
                )
            scratch = optuna.create_study(sampler=sampler, direction=self._direction)
            scratch.add_trials(trials)
            drawn = scratch.ask(self._distributions).params
            yield {name: _rounded(drawn[name], d) for name, d in self._distributions.items()}
        options = [_options(d, len(trials) + 1) for d in self._distributions.values()]
        for values in itertools.product(*options):
            yield dict(zip(self._distributions, values, strict=True))


def stored_identity(folder: Path) -> dict[str, str] | None:
    """The `identity` of the study in a folder, if it has one with trials."""
    if not (folder / STUDY_FILE).exists():
        return None
    storage = _open_journal(folder / STUDY_FILE)
    for study in storage.get_all_studies():
        if storage.get_n_trials(storage.get_study_id_from_name(study.study_name)):
            return study.user_attrs.get("tune", {}).get("for")
    return None


def _distribution(dimension: Dimension) -> BaseDistribution:
    kinds = optuna.distributions
    log = "log" in dimension.kind
    if dimension.kind == "choice":
        return kinds.CategoricalDistribution([as_text(value) for value in dimension.values])
    low, high = dimension.values
    if "int" in dimension.kind:
        return kinds.IntDistribution(low, high, log)
    return kinds.FloatDistribution(low, high, log)


def _rounded(value: Any, distribution: BaseDistribution) -> Any:
    """A float in three digits, or more in a narrow range, so that people can quote it."""
    if not isinstance(distribution, optuna.distributions.FloatDistribution):
        return value
    low, high = distribution.low, distribution.high
    digits = 3 + max(round(math.log10(max(-low, high) / (high - low))), 0)
    return min(max(float(f"{value:.{digits}g}"), low), high)


def _options(distribution: BaseDistribution, most: int) -> Sequence[Any]:
    """The values of a distribution that can be listed, and of integers at most `most`."""
    if isinstance(distribution, optuna.distributions.IntDistribution):
        return range(distribution.low, distribution.high + 1)[:most]
    return getattr(distribution, "choices", ())


def _mean(values: list[float]) -> float:
    return math.fsum(values) / max(len(values), 1)


def _open_journal(path: Path) -> JournalStorage:
    """The study's storage, rid of what a kill may have left: Optuna's lock, or half a line."""
    Path(f"{path}.lock").unlink(missing_ok=True)
    try:
        data = path.read_bytes() if path.exists() else b""
        if not b'{"op_code"'.startswith(data[:10]):
            raise ValueError("it is no Optuna journal")
        if data:
            os.truncate(path, data.rfind(b"\n") + 1)
        lock = journal.JournalFileOpenLock(str(path))
        return JournalStorage(journal.JournalFileBackend(str(path), lock))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"Cannot read the study in {path}: {error}.") from None


def _check_fit(stored: dict[str, Any], identity: dict[str, str], folder: Path) -> None:
    """Refuse a stored study that was made for other settings."""
    if stored.get("format_version") != FORMAT_VERSION:
        raise ConfigError(f"The study in {folder} is not one that this release can resume.")
    old = with_later_settings(stored["for"])
    differences = setting_changes(old, identity, lambda name: name in old)  # Others may be new.
    if differences:
        raise ConfigError(
            f"{folder} holds a study that this config does not fit. Nothing was changed.\n  "
            + "\n  ".join(differences.values())
            + "\nChoose another --output_dir."
        )
