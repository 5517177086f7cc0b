"""Environments in worker processes, several to a worker, behind shared memory."""

import math
import multiprocessing.util
import os
import time
from collections.abc import Sequence
from typing import Any, Literal

import gin
import numpy as np
from absl import logging

from trainer.config import parcels
from trainer.config.setting_types import Count, CountOrZero, Positive, checked
from trainer.envs.factory import EnvFactory
from trainer.envs.vector import isolation, processes, remote, share, shared_memory
from trainer.envs.vector import worker as worker_tasks
from trainer.envs.vector.base import Step
from trainer.envs.vector.buffers import Buffers, LastInfos
from trainer.envs.vector.group import EnvError, Group, GroupTask
from trainer.envs.vector.grouped import CLOSE_SECONDS
from trainer.envs.vector.remote_backend import RemoteVecEnv
from trainer.envs.vector.stretch import Orders, Piece, PortablePolicy
from trainer.envs.vector.worker_handle import (
    WorkerHandle,
    WorkerLostError,
    require_room_for_workers,
    room_for_workers,
)
from trainer.errors import ConfigError
from trainer.system.machine import current_core, usable_cores

_SLOW_BUILD_SECONDS = 0.5
_PROBE_SECONDS = 1.0
_SHARING_TRIAL_SECONDS = 10.0  # after which each environment simply gets a worker
_WAITING_STEP_SECONDS = 3e-4  # a shorter wait is not worth a process
_LEAST_SHARE_SECONDS = 1.5e-5  # of a vector step; a smaller share is not worth a worker
_PINNED_SHARE_SECONDS = 2e-4  # a longer share gives the system time to spread the workers
_MAX_WAITING_WORKERS = 128


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
class SubprocVecEnv(RemoteVecEnv):
    """The default vector backend: environments in worker processes, behind shared memory.

    The constructor starts building the environments, and `reset` waits for them.

    Args:
        n_workers: The number of processes. None times a spare copy of environment 0, and takes
            one for each core if it computes, and one for each environment if it waits or if
            environments in one process disturb each other.
        timeout: The seconds allowed for one step, or None for no limit.
        max_restarts: How often a worker that raises, dies or times out is rebuilt.
        start_method: How workers start. None is 'forkserver' on Linux, and 'spawn' elsewhere.
    """

    _least_steps = 16

    @checked
    def __init__(
        self,
        factory: EnvFactory,
        n_envs: int,
        n_workers: Count | None = None,
        timeout: Positive | None = 600.0,
        max_restarts: CountOrZero = 0,
        start_method: Literal["forkserver", "spawn"] | None = None,
    ) -> None:
        super().__init__(factory, n_envs)
        self._timeout = timeout
        self._restarts_left = max_restarts
        self._start_method = start_method or processes.DEFAULT_START_METHOD
        self._parcel = _pack(factory)
        self._workers: list[WorkerHandle] = []
        self._slow: WorkerHandle | None = None  # the first, if it is still building environment 0
        self._work = math.inf  # the seconds of a vector step, if they have been measured
        self._paths: list[str] = []
        self._attached: dict[str, Any] | None = None  # the description of the block's spec
        self._keeps_a_core_free = False
        self._trainers_core: int | None = None  # which the workers are kept off
        self._close = multiprocessing.util.Finalize(
            self, _close, (self._workers, self._paths), exitpriority=10
        )
        try:
            # Half of the room is left, for evaluation's workers.
            most = max(room_for_workers() // 2, 1)
            count = min(n_workers or min(self._choose_worker_count(), most), n_envs)
            if self.one_per_process is None:
                count = self._try_sharing(count, is_chosen=n_workers is None)
            if self.one_per_process and count < n_envs:
                count = remote.require_one_each(factory, n_envs, n_workers, "SubprocVecEnv")
            self._launch_up_to(count)
            for worker, indices in zip(
                self._workers, remote.split_envs(n_envs, count), strict=True
            ):
                worker.indices = indices
            for worker in reversed(self._workers):
                if worker is not self._slow or len(worker.indices) > 1:
                    self._finish(worker)
                    worker.request(Group.build, worker.indices)
        except BaseException:
            self.close()
            raise

    @property
    def _shares(self) -> list[range]:
        return [worker.indices for worker in self._workers]

    @property
    def steps_meanwhile(self) -> bool:
        return super().steps_meanwhile and not self._restarts_left

    def start_step(self, action: np.ndarray) -> None:
        if self._keeps_a_core_free and (core := current_core()) != self._trainers_core:
            self._trainers_core = core
            for worker in self._workers:
                worker.pin(os.sched_getaffinity(0) - {core})
        super().start_step(action)

    def _send(self, action: np.ndarray) -> None:
        self._buffers.action[...] = action
        for worker in self._workers:
            worker.request_step()

    def _receive(self) -> Step:
        infos: LastInfos | None = None
        failed = []
        for number, worker in enumerate(self._workers):
            try:
                if (ended := worker.result(self._timeout)) is not None:
                    infos = ended if infos is None else infos | ended
            except (EnvError, WorkerLostError) as error:
                self._spend_restart(self._explained(error, worker))
                failed.append(number)
        if failed:
            skipped = self._restart(failed)
            return self._buffers.step_with_ends(infos or {}, skipped)
        return self._buffers.plain_step if infos is None else self._buffers.step_with_ends(infos)

    def close(self) -> None:
        self._close()

    def _install(self, policy: PortablePolicy) -> None:
        for workers in (self._workers[:1], self._workers[1:]):  # The first fills the cache.
            for worker in workers:
                worker.request(share.install, policy)
            for worker in workers:
                self._finish(worker)

    def _order(self, worker: int, orders: Orders) -> None:
        self._workers[worker].request(share.act, orders)

    def _piece(self, worker: int, request: None, seconds: float, is_late: bool) -> Piece | None:
        handle = self._workers[worker]
        try:
            if handle.wait(seconds):
                return handle.read()
            handle.require_alive()
            if is_late:
                raise WorkerLostError.after(self._timeout)
        except WorkerLostError as error:
            raise self._explained(error, handle) from None
        return None

    def _choose_worker_count(self) -> int:
        """One for each core if environments compute, one each if they wait or are slow to build."""
        if self.n_envs == 1 or self.one_per_process:
            return self.n_envs
        many = _most_workers()
        first = self._launch()
        self._workers.append(first)
        first.indices = range(1)
        self._finish(first)
        first.request(Group.build, range(1))
        try:
            if not first.wait(_SLOW_BUILD_SECONDS):
                self._slow = first
                return many
            first.read()
        except WorkerLostError as error:
            raise self._explained(error, first) from None
        first.request(worker_tasks.probe)
        try:
            if first.wait(_PROBE_SECONDS):
                wall, cpu = first.read()
                if wall > _WAITING_STEP_SECONDS and cpu < wall / 2:
                    return many
                self._work = wall * self.n_envs
                return max(1, min(usable_cores(), int(self._work / _LEAST_SHARE_SECONDS)))
            count = many
        except (EnvError, WorkerLostError):  # If it is more than chance, training will meet it.
            count = usable_cores()
        self._workers.pop().kill()
        return count

    def _try_sharing(self, count: int, is_chosen: bool) -> int:
        """Find out whether environments may share a worker, and return the count to go on with.

        A worker is replaced unless its spare environments are known to have left no trace.
        """
        is_used = bool(self._workers) and self._slow is None
        if count < self.n_envs:
            self._launch_up_to(count)
            first = self._workers[0]
            self._finish(first)
            self._slow = None
            can_give_up = is_chosen and self.n_envs <= _most_workers()
            first.request(isolation.in_worker)
            timeout = _SHARING_TRIAL_SECONDS if can_give_up else self._timeout
            try:
                self.one_per_process = first.result(timeout)
            except (EnvError, WorkerLostError) as error:
                if not can_give_up:
                    logging.warning(
                        "A spare %s, tried for a shared simulator, %s. Restarting its worker, "
                        "without knowing whether environments may share one (%s).",
                        self._factory.name,
                        error if isinstance(error, WorkerLostError) else "failed",
                        isolation.SETTING,
                    )
            is_used = self.one_per_process is not False
            if self.one_per_process is None and can_give_up:
                count = self.n_envs
        if is_used:
            self._workers.pop(0).kill()
        return count

    def _launch_up_to(self, count: int) -> None:
        require_room_for_workers(count - len(self._workers))
        while len(self._workers) < count:
            self._workers.append(self._launch())

    def _launch(self) -> WorkerHandle:
        worker = WorkerHandle(self._parcel, self._start_method)
        worker.request(Group.load)
        return worker

    def _finish(self, worker: WorkerHandle, timeout: float | None = None) -> Any:
        """The result of the worker's current request, if it has one."""
        try:
            return worker.result(timeout) if worker.is_busy else None
        except WorkerLostError as error:
            raise self._explained(error, worker) from None

    def _on_groups(self, task: GroupTask, *args: Any) -> list[Any]:
        self._wait_for_step()
        for worker in self._workers:
            self._finish(worker)
        for worker in self._workers:
            worker.request(task, *args)
        timeout = remote.time_allowed(task, self._timeout)
        return [self._finish(worker, timeout) for worker in self._workers]

    def _attach(self) -> Buffers:
        """Attach the workers to a block of shared memory.

        Later resets keep the block: a new one has a name for a moment, which a kill would leave
        behind.
        """
        if self._attached != self.spec.description:
            return self._move_to_new_block()
        self._buffers.clear()
        self._on_groups(worker_tasks.attach_again)
        return self._buffers

    def _move_to_new_block(self, old: Buffers | None = None) -> Buffers:
        self._attached = self._installed = None
        path = shared_memory.create(Buffers.size(self.spec, self.n_envs, self.info_keys))
        self._paths.append(path)
        buffers = Buffers(self.spec, self.n_envs, self.info_keys, shared_memory.attach(path))
        if old is not None:
            buffers.copy_from(old)
        self._on_groups(
            worker_tasks.attach, path, self.spec.description, self.n_envs, self.info_keys
        )
        self._paths[:] = [path for path in self._paths if not shared_memory.unlink(path)]
        self._buffers = buffers
        self._attached = self.spec.description
        self._spread_workers()
        return buffers

    def _spread_workers(self) -> None:
        """Hold each worker to a core, if they fill the cores and their steps are short.

        The trainer is then one process too many. All of them spin between short steps, so the
        system sees no reason to part two workers that share a core.

        This comes after the first reset, so that what the environments have started is left free.
        """
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        if len(cores) == self.n_workers and self._work < _PINNED_SHARE_SECONDS * len(cores):
            for worker, core in zip(self._workers, cores, strict=True):
                worker.pin({core})
        # For the same reason, a worker that steps while the trainer learns may stay on its core.
        self._keeps_a_core_free = len(cores) == self.n_workers + 1
        self._trainers_core = None

    def _explained(self, error: Exception, worker: WorkerHandle) -> EnvError:
        if isinstance(error, EnvError):
            return error
        suspects: Sequence[int] = worker.indices or [0]
        if self._attached is not None:
            suspects = [index for index in suspects if self._buffers.busy[index]] or suspects
        who = remote.name_suspects(suspects)
        return EnvError(f"{who} ({self._factory.name}) {error}.")

    def _spend_restart(self, error: EnvError) -> None:
        if not self._restarts_left:
            raise error from None
        self._restarts_left -= 1
        logging.warning(
            "%s\nRestarting its worker (%d restarts left). Its environments begin new episodes, so "
            "this run can no longer be repeated exactly.",
            error.message.rstrip(),
            self._restarts_left,
        )

    def _restart(self, workers: Sequence[int]) -> list[int]:
        """Replace these workers, and return their environments, which have begun new episodes."""
        failed = [self._workers[number] for number in workers]
        old = self._buffers
        skipped = [index for worker in failed for index in worker.indices]
        for worker in failed:
            self._replace(worker, (old.episode_number + 1).tolist())
        for array in (old.reward, old.terminated, old.truncated, old.busy, *old.info.values()):
            array[skipped] = 0
        # The block's name is gone, so the new workers cannot attach to it: all move to a new one.
        self._move_to_new_block(old)
        return skipped

    def _replace(self, worker: WorkerHandle, episodes: list[int]) -> None:
        place = self._workers.index(worker)
        indices = worker.indices
        while True:
            _close([self._workers[place]], [])
            worker = self._workers[place] = self._launch()
            worker.indices = indices
            try:
                self._finish(worker)
                worker.request(Group.build, indices)
                self._finish(worker)
                worker.request(Group.begin, self._seed, episodes)
                self._finish(worker, self._timeout)
                return
            except EnvError as error:
                self._spend_restart(error)


def _most_workers() -> int:
    """The limit on workers that only speed asks for."""
    return max(_MAX_WAITING_WORKERS, usable_cores())


def _pack(factory: EnvFactory) -> parcels.Parcel:
    try:
        return parcels.pack(factory)
    except Exception as error:  # pickling runs the user's code, which may raise anything
        raise ConfigError(
            f"{factory.name} or its arguments cannot be sent to a worker process ({error}). Pass "
            "plain values, or use --vec_env_class=DummyVecEnv or ThreadedVecEnv."
        ) from None


def _close(workers: list[WorkerHandle], paths: list[str]) -> None:
    for worker in workers:
        worker.ask_to_close()
    deadline = time.monotonic() + CLOSE_SECONDS
    for worker in workers:
        worker.join(deadline)
    for path in paths:
        shared_memory.unlink(path)
