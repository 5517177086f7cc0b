"""Environments spread over a Ray cluster, several to an actor."""

import contextlib
import math
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gin
import numpy as np
from absl import logging

from trainer.config import parcels
from trainer.config.setting_types import Count, Positive, checked
from trainer.envs.factory import EnvFactory
from trainer.envs.spec import Obs
from trainer.envs.vector import isolation, ray_cluster, ray_worker, remote, share
from trainer.envs.vector.base import Step
from trainer.envs.vector.buffers import Buffers, LastInfos
from trainer.envs.vector.group import EnvError, Group, GroupTask
from trainer.envs.vector.grouped import CLOSE_SECONDS
from trainer.envs.vector.ray_code import own_modules
from trainer.envs.vector.ray_worker import Rows, Worker
from trainer.envs.vector.remote_backend import RemoteVecEnv
from trainer.envs.vector.stretch import SHORTEST_STRETCH, Orders, Piece, PortablePolicy
from trainer.errors import ConfigError

# Past 100 kB, as with a few images, Ray would send a reply through its object store, which is
# several times slower than in the reply itself.
_INLINE = dict.fromkeys(
    ["RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"], str(256 << 20)
)
_OPTIONS = {
    "scheduling_strategy": "SPREAD",
    "enable_task_events": False,
    "runtime_env": {"env_vars": _INLINE},
}
_QUIET_SECONDS = 30.0  # of waiting for workers, before saying so


@gin.configurable(module="trainer", denylist=["factory", "n_envs"])
class RayVecEnv(RemoteVecEnv):
    """The vector backend that spreads environments over a running Ray cluster.

    It suits environments whose steps cost more than a trip over the network.

    Args:
        address: The cluster's HOST:PORT. None uses an open connection, or else `RAY_ADDRESS`.
        n_workers: The number of actors. None is one for each free CPU, up to `n_envs`.
        timeout: The seconds allowed for one step, or None for no limit.
        worker_options: Ray's options for each actor, such as `{'num_gpus': 0.25}`.
    """

    _least_steps = SHORTEST_STRETCH

    @checked
    def __init__(
        self,
        factory: EnvFactory,
        n_envs: int,
        address: str | None = None,
        n_workers: Count | None = None,
        timeout: Positive | None = 600.0,
        worker_options: dict | None = None,
    ) -> None:
        super().__init__(factory, n_envs)
        self._timeout = timeout
        self._cleanup = contextlib.ExitStack()
        self._workers: list[Any] = []
        self._rows: list[Rows] = []
        parcel = _pack(factory)
        self._ray = self._cleanup.enter_context(_connection(address, factory))
        try:
            free = self._ray.available_resources().get("CPU", 0)
            count = min(n_workers or max(math.ceil(free), 1), n_envs)
            self._start_workers(count, free, parcel, worker_options)
            if self.one_per_process is None and count < n_envs:
                trial = _request(self._workers[0], isolation.in_worker)
                (self.one_per_process,) = self._results([trial], timeout)
            if self.one_per_process and count < n_envs:
                count = remote.require_one_each(factory, n_envs, n_workers, "RayVecEnv")
                for worker in self._workers:
                    self._ray.kill(worker)
                self._start_workers(count, free, parcel, worker_options)
            building = [
                _request(worker, Group.build, indices)
                for worker, indices in zip(self._workers, self._indices, strict=True)
            ]
            patience = min(_QUIET_SECONDS, timeout or _QUIET_SECONDS)
            _, late = self._ray.wait(building, num_returns=count, timeout=patience)
            if late:
                logging.info("Waiting for %d Ray workers to find room and build.", len(late))
            self._results(building, timeout)
        except BaseException:
            self.close()
            raise

    @property
    def _shares(self) -> list[range]:
        return self._indices

    def _send(self, action: np.ndarray) -> None:
        self._buffers.action[...] = action
        self._stepping = [
            _request(worker, ray_worker.step, rows.action.tobytes())
            for worker, rows in zip(self._workers, self._rows, strict=True)
        ]

    def _receive(self) -> Step:
        replies = self._results(self._stepping, self._timeout)
        infos: LastInfos = {}
        for rows, (parts, ended) in zip(self._rows, replies, strict=True):
            rows.write(parts)
            infos |= ended
        return self._buffers.step_with_ends(infos) if infos else self._buffers.plain_step

    def _install(self, policy: PortablePolicy) -> None:
        self._results([_request(worker, share.install, policy) for worker in self._workers], None)

    def _order(self, worker: int, orders: Orders) -> Any:
        return _request(self._workers[worker], share.act, orders)

    def _piece(self, worker: int, request: Any, seconds: float, is_late: bool) -> Piece | None:
        is_ready, _ = self._ray.wait([request], timeout=seconds)
        if not (is_ready or is_late):
            return None
        return self._results([request], None if is_ready else 0, first=worker)[0]

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        restored = super().restore(state, replay)
        self._fetch()
        return restored

    def close(self) -> None:
        workers, self._workers = self._workers, []
        with self._cleanup:
            if workers and self._ray.is_initialized():
                closing = [_request(worker, Group.close) for worker in workers]
                self._ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
                for worker in workers:
                    self._ray.kill(worker)

    def _start_workers(
        self, count: int, free_cpus: float, parcel: parcels.Parcel, options: dict | None
    ) -> None:
        # At most half of what is free: evaluation's workers take turns on the same cores.
        share = {"num_cpus": math.floor(min(free_cpus / count, 1) * 50) / 100}
        self._indices = remote.split_envs(self.n_envs, count)
        try:
            actor = self._ray.remote(**_OPTIONS | share | (options or {}))(Worker)
        except (TypeError, ValueError) as error:
            setting = "RayVecEnv.worker_options"
            raise ConfigError(f"{setting}: {error}", setting) from None
        self._workers = [actor.remote(parcel) for _ in range(count)]

    def _on_groups(self, task: GroupTask, *args: Any) -> list[Any]:
        self._wait_for_step()
        replies = [_request(worker, task, *args) for worker in self._workers]
        return self._results(replies, remote.time_allowed(task, self._timeout))

    def _attach(self) -> Buffers:
        buffers = Buffers(self.spec, self.n_envs, self.info_keys)
        self._installed = None
        self._rows = [Rows(buffers, indices) for indices in self._indices]
        self._on_groups(ray_worker.attach, self.spec.description, self.info_keys)
        self._fetch()
        return buffers

    def _fetch(self) -> None:
        for rows, parts in zip(self._rows, self._on_groups(ray_worker.read), strict=True):
            rows.write(parts)

    def _results(self, replies: list[Any], timeout: float | None, first: int = 0) -> list[Any]:
        """The replies of the workers from number `first` on."""
        try:
            results = [pickle.loads(data) for data in self._ray.get(replies, timeout=timeout)]
        except self._ray.exceptions.RayError as error:
            raise self._explained(replies, first, error) from None
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def _explained(self, replies: list[Any], first: int, error: Exception) -> EnvError:
        who = "An environment"
        what = f"was lost with its Ray worker:\n{error}"
        if isinstance(error, self._ray.exceptions.GetTimeoutError):
            what = f"did not answer within {self._timeout:g} s (RayVecEnv.timeout)."
        for number, reply in enumerate(replies, first):
            try:
                self._ray.get(reply, timeout=0)
            except self._ray.exceptions.RayError as own:
                if type(own) is type(error):
                    who = remote.name_suspects(self._indices[number])
                    break
        return EnvError(f"{who} ({self._factory.name}) {what}")


def _request(worker: Any, task: GroupTask, *args: Any) -> Any:
    """Ask an actor to perform a task. Returns Ray's reference to the reply."""
    return worker.handle.remote(cloudpickle.dumps((task, args)))


def _pack(factory: EnvFactory) -> parcels.Parcel:
    try:
        parcel = parcels.pack(factory)
        if not parcel.needs_main:
            return parcel
        reason = "a configurable is defined in the main script, and not in a module"
    except Exception as error:  # pickling runs the user's code, which may raise anything
        reason = str(error)
    raise ConfigError(f"{factory.name} or its arguments cannot be sent to a cluster: {reason}.")


@contextlib.contextmanager
def _connection(address: str | None, factory: EnvFactory) -> Iterator[Any]:
    """Ray, connected. An open connection is used: the training environments', or the caller's."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        yield ray
    elif address := address or os.environ.get("RAY_ADDRESS"):
        with ray_cluster.connected(address, own_modules(factory)) as ray:
            yield ray
    else:
        raise ConfigError(
            "RayVecEnv needs a running cluster: give --ray_address=HOST:PORT, or bind "
            "RayVecEnv.address. On one machine, SubprocVecEnv is faster.",
            "train_rl.vec_env_class",
        )
