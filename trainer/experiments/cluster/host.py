"""The Ray actor that runs jobs, one after another, in a folder of its own node."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainer.experiments.cluster import mirror
from trainer.experiments.cluster.mirror import Change
from trainer.experiments.jobs.job import Job, Outcome
from trainer.experiments.jobs.local_pool import LocalPool

_SECONDS_BETWEEN_REPORTS = 0.5


class Host:
    """The actor. For each job it gets `prepare`, `receive`, `begin`, and then `report`s."""

    def __init__(self) -> None:
        import ray

        if not ray.get_gpu_ids():  # Ray leaves all of them visible to an actor that reserves none.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._pool = LocalPool(limit=1)
        self._folder: Path | None = None

    def prepare(self, name: str) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="rl-trainer-"), name)

    def receive(self, changes: list[Change]) -> None:
        assert self._folder
        mirror.receive(self._folder, changes)

    def begin(self, job: Job) -> None:
        assert self._folder
        self._name = job.name
        self._is_stopping = False
        self._reports = self._follow(mirror.Sender(self._folder, is_copied=True))
        self._pool.start(job._replace(folder=self._folder))

    def report(self, stop: bool) -> tuple[list[Change], Outcome | None]:
        """What the job has written. The outcome comes only after the last of that."""
        if stop and not self._is_stopping:
            self._is_stopping = True
            self._pool.stop(self._name)
        return next(self._reports)

    def clean(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder.parent, ignore_errors=True)

    def _follow(self, sender: mirror.Sender) -> Iterator[tuple[list[Change], Outcome | None]]:
        while True:
            ended = self._pool.wait(_SECONDS_BETWEEN_REPORTS)
            for batch in sender.batches():
                yield batch, None
            outcome = None
            if ended:
                _, outcome = ended[0]
                self.clean()
            yield [], outcome
