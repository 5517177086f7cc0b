"""Jobs on a Ray cluster.

Each run's folder is mirrored here as it grows, so a run whose node is lost starts again from its
last checkpoint.
"""

import contextlib
import dataclasses
import time
from collections.abc import Generator
from typing import Any, NamedTuple

from absl import logging

from trainer.errors import ConfigError, RunError
from trainer.experiments.cluster import mirror
from trainer.experiments.cluster.host import Host
from trainer.experiments.jobs.job import FAILED, KILLED, REFUSED, STOPPED, Job, Outcome, cores_for
from trainer.storage.folder import holds_a_run, locked

_MAX_LOSSES = 5  # of one job, or of hosts in a row before they are ready
_IDLE_SECONDS = 10.0  # that a host keeps its CPUs for a next job
_QUIET_SECONDS = 30.0  # of waiting for room, before saying so
_STOPPED = Outcome(STOPPED, "It was stopped by a signal.")


class _Size(NamedTuple):
    """What a host reserves, in the names of Ray's options."""

    num_cpus: int
    num_gpus: int


@dataclasses.dataclass(eq=False)
class _Task:
    """A job that has not ended, whether it is waiting for a host or has one."""

    job: Job
    size: _Size
    stop: bool = False
    losses: int = 0


@dataclasses.dataclass(eq=False)
class _Lease:
    """A host that we hold.

    It is starting, then idle (with no `reply`), or working through a task's `steps`.
    """

    actor: Any
    size: _Size
    reply: Any
    task: _Task | None = None
    steps: Any = None
    since: float = dataclasses.field(default_factory=time.monotonic)

    def become_idle(self) -> None:
        self.reply = None
        self.task = None
        self.since = time.monotonic()


class ClusterPool:
    """The pool of a Ray cluster.

    A job is given only to a host that is ready, so none waits on a node that never comes.
    """

    def __init__(self, ray: Any, limit: int | None = None) -> None:
        self._ray = ray
        self._limit = limit
        self._host = ray.remote(Host)
        self._tasks: dict[str, _Task] = {}
        self._waiting: list[_Task] = []
        self._leases: list[_Lease] = []
        self._ended: list[tuple[str, Outcome]] = []
        self._nodes: list[int] = []
        self._counted_at = -_IDLE_SECONDS  # when `_nodes` was read
        self._false_starts = 0  # hosts in a row that were lost before they were ready
        self._has_told = False  # that it is waiting for room

    @property
    def cores(self) -> int:
        return sum(self._node_cores())

    def has_room(self, threads: int) -> bool:
        if self._limit:
            return len(self._tasks) < self._limit
        needed = self._cores(threads) + sum(task.size.num_cpus for task in self._tasks.values())
        return not self._tasks or needed <= self.cores

    def start(self, job: Job) -> None:
        device = job.device
        is_auto = device == "auto"
        gpus = int(device.startswith("cuda") or (is_auto and job.prefers_gpu and self._has_gpus()))
        task = _Task(job, _Size(self._cores(job.threads), gpus))
        self._tasks[job.name] = task
        if gpus and not is_auto and (reason := self._why_no_gpu(device)):
            self._end(task, Outcome(REFUSED, f"train_rl.device is '{device}', but {reason}"))
        else:
            self._waiting.append(task)

    def stop(self, name: str) -> None:
        if task := self._tasks.get(name):
            task.stop = True
            if task in self._waiting:
                self._waiting.remove(task)
                self._end(task, _STOPPED)

    def wait(self, seconds: float) -> list[tuple[str, Outcome]]:
        self._arrange()
        leases = {lease.reply: lease for lease in self._leases if lease.reply is not None}
        if leases and not self._ended:
            self._ray.wait(list(leases), timeout=seconds)
            ready, _ = self._ray.wait(list(leases), num_returns=len(leases), timeout=0)
            for reply in ready:
                self._take_reply(leases[reply])
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        cleaning = [lease.actor.clean.remote() for lease in self._leases if lease.task]
        if cleaning:
            self._ray.wait(cleaning, num_returns=len(cleaning), timeout=2)
        for lease in list(self._leases):
            self._drop(lease)

    def _why_no_gpu(self, device: str) -> str | None:
        if device not in ("cuda", "cuda:0"):
            return "a run on a cluster sees only the GPU that it is given. Use --device=cuda."
        if not self._limit and not self._has_gpus():
            return "the cluster has no GPU. If it adds them on demand, give --jobs to wait for one."
        return None

    def _has_gpus(self) -> bool:
        return any(node["Alive"] and node["Resources"].get("GPU") for node in self._ray.nodes())

    def _cores(self, threads: int) -> int:
        return cores_for(threads, max([1, *self._node_cores()]))

    def _node_cores(self) -> list[int]:
        if time.monotonic() - self._counted_at > 2:  # Nodes come and go.
            alive = (node for node in self._ray.nodes() if node["Alive"])
            self._nodes = [int(node["Resources"].get("CPU", 0)) for node in alive]
            self._counted_at = time.monotonic()
        return self._nodes

    def _arrange(self) -> None:
        """Give waiting tasks to idle hosts, ask for the hosts that are lacking, free the rest."""
        spare = [lease for lease in self._leases if not lease.task]
        spare.sort(key=lambda lease: lease.reply is not None)  # those that are ready first
        for task in list(self._waiting):
            task.size = task.size._replace(num_cpus=self._cores(task.job.threads))
            lease = next((lease for lease in spare if lease.size == task.size), None)
            if lease is None:
                actor = self._host.options(**task.size._asdict()).remote()
                self._leases.append(_Lease(actor, task.size, actor.clean.remote()))
                continue
            spare.remove(lease)
            if lease.reply is None:
                self._waiting.remove(task)
                lease.task = task
                lease.steps = self._conduct(lease.actor, task)
                self._advance(lease, None)
            elif not self._has_told and time.monotonic() - lease.since > _QUIET_SECONDS:
                self._has_told = True
                logging.info("Waiting for room on the cluster: %d CPUs, %d GPUs.", *task.size)
        for lease in spare:
            if self._waiting or time.monotonic() - lease.since > _IDLE_SECONDS:
                self._drop(lease)

    def _conduct(self, actor: Any, task: _Task) -> Generator[Any, Any, Outcome]:
        """The steps of one job: it yields each call to the host, and is sent that call's result."""
        job = task.job
        with contextlib.ExitStack() as held:
            if job.task == "train":
                holds_a_run(job.folder)
                held.enter_context(locked(job.folder))
            yield actor.prepare.remote(job.name)
            if job.task == "train":
                for batch in mirror.Sender(job.folder).batches():
                    yield actor.receive.remote(batch)
            yield actor.begin.remote(job)
            while True:
                changes, outcome = yield actor.report.remote(task.stop)
                if job.task == "train":
                    mirror.receive(job.folder, changes)
                if outcome:
                    return outcome

    def _take_reply(self, lease: _Lease) -> None:
        try:
            result = self._ray.get(lease.reply)
        except self._ray.exceptions.RayError as error:
            self._lose(lease, str(error))
            return
        if lease.task:
            self._advance(lease, result)
        else:
            lease.become_idle()
            self._false_starts = 0

    def _advance(self, lease: _Lease, result: Any) -> None:
        task = lease.task
        assert task
        try:
            lease.reply = lease.steps.send(result)
            return
        except StopIteration as end:
            outcome = end.value
        except ConfigError as error:
            outcome = Outcome(REFUSED, error.message)
        except OSError as error:
            raise RunError(f"Cannot keep a copy of {task.job.folder}: {error}.") from None
        if outcome.status in (STOPPED, KILLED) and not task.stop:  # as a node shuts down
            self._lose(lease, outcome.message)
            return
        lease.become_idle()
        self._end(task, outcome)

    def _lose(self, lease: _Lease, cause: str) -> None:
        """Drop a host that has failed. Its task waits for another, unless it has lost too many."""
        self._drop(lease)
        task = lease.task
        if task is None:
            self._false_starts += 1
            if self._false_starts >= _MAX_LOSSES + len(self._tasks):
                raise RunError(f"The cluster cannot start a worker:\n{cause}")
            return
        task.losses += 1
        if task.stop:
            self._end(task, _STOPPED)
        elif task.losses >= _MAX_LOSSES:
            self._end(task, Outcome(FAILED, f"It lost its worker {task.losses} times. {cause}"))
        else:
            if task.job.task == "train":
                logging.warning("%s lost its node or its worker, and starts again.", task.job.name)
            self._waiting.insert(0, task)

    def _drop(self, lease: _Lease) -> None:
        self._leases.remove(lease)
        if lease.steps:
            lease.steps.close()  # which lets go of the folder
        self._ray.kill(lease.actor)

    def _end(self, task: _Task, outcome: Outcome) -> None:
        del self._tasks[task.job.name]
        self._ended.append((task.job.name, outcome))
