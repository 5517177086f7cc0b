"""What `SubprocVecEnv` and `RayVecEnv` share: workers that go on without the trainer."""

import abc
import collections
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.envs.vector.base import Step
from trainer.envs.vector.group import EnvError
from trainer.envs.vector.grouped import GroupedVecEnv
from trainer.envs.vector.stretch import Orders, Piece, PortablePolicy, Stretch

_LONGEST_PIECE_SECONDS = 1.0
_POLL_SECONDS = 0.1
_BYTES_FOR_A_STEP = 250_000  # of weights, which cost about as much to send as one meeting does


class _Order(NamedTuple):
    worker: int
    request: Any
    due: float  # when the worker should reply, unless it is in the middle of a step


class RemoteVecEnv(GroupedVecEnv):
    """A backend whose groups are in workers, which are numbered in the order of their shares."""

    _timeout: float | None
    _least_steps: int  # of a stretch, with small weights
    _installed: PortablePolicy | None = None  # in the workers, for their present buffers
    _is_stepping = False

    @property
    @abc.abstractmethod
    def _shares(self) -> Sequence[range]:
        """Each worker's environments."""

    @property
    def n_workers(self) -> int:
        return len(self._shares)

    @property
    def _has_own_step(self) -> bool:
        """Whether a user's subclass overrides `step`, which must then take every step."""
        return type(self).step is not RemoteVecEnv.step

    # One step

    @abc.abstractmethod
    def _send(self, action: np.ndarray) -> None:
        """Ask every worker to step."""

    @abc.abstractmethod
    def _receive(self) -> Step:
        """Wait for all their replies."""

    def step(self, action: np.ndarray) -> Step:
        self._send(action)
        return self._receive()

    @property
    def steps_meanwhile(self) -> bool:
        return not self._has_own_step

    def start_step(self, action: np.ndarray) -> None:
        self._send(action)
        self._is_stepping = True

    def finish_step(self) -> Step:
        self._wait_for_step()
        return self._finished

    def _wait_for_step(self) -> None:
        """Called before any task, which must not take a step's reply for its own."""
        if self._is_stepping:
            self._is_stepping = False
            self._finished = self._receive()

    # A stretch

    @abc.abstractmethod
    def _install(self, policy: PortablePolicy) -> None:
        """Give every worker a policy. Compiling it is no step, and has no time limit."""

    @abc.abstractmethod
    def _order(self, worker: int, orders: Orders) -> Any:
        """Have a worker act. Returns what `_piece` needs to find the reply."""

    @abc.abstractmethod
    def _piece(self, worker: int, request: Any, seconds: float, is_late: bool) -> Piece | None:
        """The reply, if it comes within `seconds`. If not, and it `is_late`, an EnvError."""

    def _spend_restart(self, error: EnvError) -> None:
        """Raise a worker's error, unless it may be restarted."""
        raise error from None

    def _restart(self, workers: Sequence[int]) -> object:
        """Replace these workers. Their environments begin new episodes, in the buffers."""
        raise NotImplementedError

    def shortest_stretch(self, policy: PortablePolicy) -> float:
        if self._has_own_step:
            return math.inf
        return max(self._least_steps, sum(policy.code.shared) * self.n_workers / _BYTES_FOR_A_STEP)

    def act(self, stretch: Stretch) -> None:
        stretch.divide(self._shares, self._buffers.arrays)
        while behind := stretch.behind():
            if self._installed is not stretch.policy:
                self._install(stretch.policy)
                self._installed = stretch.policy
            if failed := self._gather_pieces(stretch, behind):
                self._restart(failed)
            for worker in failed:
                stretch.skip(worker, self._buffers.obs)

    def _gather_pieces(self, stretch: Stretch, workers: Sequence[int]) -> list[int]:
        """Keep these workers acting until the end, a signal or a failure. Returns any that failed.

        A worker replies after `seconds` at the latest, so a hung step is noticed. It then goes on
        at once, because another's environment may be waiting for its own, as in a game for two.
        For that reason too, a worker that is overdue after a signal gets the others one more step.
        """
        timeout = self._timeout or math.inf
        seconds = min(_LONGEST_PIECE_SECONDS, timeout / 10)
        acting: collections.deque[_Order] = collections.deque()
        resting: set[int] = set()
        helped: set[int] = set()
        failed = []

        def order(worker: int, seconds: float) -> None:
            request = self._order(worker, stretch.orders(worker, seconds))
            acting.append(_Order(worker, request, due=time.monotonic() + seconds))

        for worker in workers:
            order(worker, seconds)
        while acting:
            worker, request, due = waiting = acting.popleft()
            overdue = time.monotonic() - due
            try:
                patience = _POLL_SECONDS / (len(acting) + 1)
                piece = self._piece(worker, request, patience, is_late=overdue > timeout)
                if piece:
                    stretch.take(worker, piece)
            except EnvError as error:
                self._spend_restart(error)
                failed.append(worker)
                continue
            if not piece:
                acting.append(waiting)
                while overdue > _POLL_SECONDS and resting - helped:
                    helped.add(other := min(resting - helped))
                    order(other, seconds=0)
            elif stretch.goes_on(worker) and not failed:
                order(worker, seconds)
            elif stretch.taken[worker] < stretch.steps:
                resting.add(worker)
        return failed
