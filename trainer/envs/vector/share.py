"""Some environments' share of a stretch: the policy acts for them, and their steps are recorded.

It runs in a worker or in one of the trainer's threads, and imports neither torch nor numba.
"""

import math
import time

import numpy as np

from trainer.accelerate.compiler.arena import aligned_bytes
from trainer.accelerate.compiler.repeating import Turns
from trainer.accelerate.compiler.tasks import Job, Lists
from trainer.accelerate.compiler.threads import runner, with_denormals
from trainer.envs.vector.buffers import LastInfos
from trainer.envs.vector.group import Group
from trainer.envs.vector.remote import portable_error
from trainer.envs.vector.stretch import (
    CHOICE,
    LAST_INFO,
    NOISE,
    PACKED,
    STATE,
    Arrays,
    Orders,
    Piece,
    PortablePolicy,
    is_column,
    is_for_ends,
)


class Share:
    """The compiled work around each step of `envs`, whose rows of the buffers are `buffers`.

    `acting` is the words of a list that fills in their actions, and `recording` of one that keeps
    what the step then left in the buffers.
    """

    def __init__(self, policy: PortablePolicy, envs: range, buffers: Arrays) -> None:
        self.lists = Lists()
        self.turns = turns = Turns()
        self._policy = policy  # which holds the code's constants and tables
        choosing, rows = self._place_policy(envs)

        def by_step(row: np.ndarray) -> np.ndarray:
            return np.zeros((policy.most_steps + 1, *row.shape), row.dtype)

        self._state = {name: x for name, x in rows.items() if name.startswith(STATE)}
        self._noise = {name: by_step(x) for name, x in rows.items() if name.startswith(NOISE)}
        latest = rows | buffers
        self._columns = {name: by_step(x) for name, x in latest.items() if is_column(name)}
        self._at_ends = {name: by_step(x) for name, x in buffers.items() if is_for_ends(name)}

        before: Job = [turns.copy(buffers[k], x) for k, x in rows.items() if k.startswith("obs/")]
        before += [turns.copy(x, rows[name]) for name, x in self._noise.items()]
        chosen = [
            turns.copy(rows[PACKED], buffers[PACKED]),
            turns.copy(rows[CHOICE], self._columns[CHOICE]),
        ]
        self.acting = self.lists.words(before) + choosing + self.lists.words(chosen)

        ended = buffers["terminated"], buffers["truncated"]
        after = [turns.copy(latest[name], x) for name, x in self._columns.items() if name != CHOICE]
        after += [turns.copy_flagged(buffers[name], x, ended) for name, x in self._at_ends.items()]
        after += [turns.copy_flagged(np.zeros_like(x), x, ended) for x in self._state.values()]
        self.recording = self.lists.words([*after, turns.advance()])

    def _place_policy(self, envs: range) -> tuple[list[int], Arrays]:
        """The words that run the policy, and these environments' rows of its arrays.

        It runs whole chunks, as the trainer does, so their other rows are computed from zeros.
        """
        policy, code = self._policy, self._policy.code
        size = policy.n_envs // code.chunks
        first = envs.start // size
        chunks = range(math.ceil(envs.stop / size) - first)
        self._batch = [
            _aligned_zeros((len(chunks) * size, *shape), dtype)
            for shape, dtype in policy.layout.values()
        ]
        self._shared = [*map(aligned_bytes, code.shared)]
        self._working = [*map(aligned_bytes, code.working)]
        fixed = [x.ctypes.data for x in (*self._shared, *code.constants, *self._working)]
        moving = [(self._batch[number].ctypes.data, step) for number, step in code.rows]
        starts = [[at + chunk * step for at, step in moving] + fixed for chunk in chunks]
        words = with_denormals(self.lists.keep(code.routine.words(starts)), flushed=True)
        own = slice(envs.start - first * size, envs.stop - first * size)
        return words, {name: x[own] for name, x in zip(policy.layout, self._batch, strict=True)}

    def start(self, orders: Orders) -> None:
        for own, given in zip(self._shared, orders.shared, strict=True):
            own[...] = given
        for name, given in orders.noise.items():
            self._noise[name][: orders.steps] = given
        for name, given in orders.state.items():
            self._state[name][...] = given
        self.turns.start(orders.steps)

    def piece(self) -> Piece:
        """The steps since `start`. The next `start` overwrites them."""
        steps = self.turns.taken
        columns = {name: x[:steps] for name, x in self._columns.items()}
        ends = (columns["terminated"] | columns["truncated"]).nonzero()
        at_ends = {name: x[ends] for name, x in self._at_ends.items()}
        choices = self._columns[CHOICE][: steps + 1]  # with that of a step that failed
        nans = np.isnan(choices).nonzero()[0].tolist() if choices.dtype.kind == "f" else []
        return Piece(steps, columns, at_ends, self._state, min(nans, default=None))


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


class GroupShare:
    """A worker's share, whose environments step in Python."""

    def __init__(self, group: Group, policy: PortablePolicy) -> None:
        self._group = group
        rows = slice(group.indices.start, group.indices.stop)
        buffers = {name: array[rows] for name, array in group.buffers.arrays.items()}
        self._share = share = Share(policy, group.indices, buffers)
        self._acting = share.lists.keep(share.acting)
        self._recording = share.lists.keep(share.recording)
        self._actions = buffers[PACKED].reshape(-1)

    def __call__(self, orders: Orders) -> Piece:
        self._share.start(orders)
        last_infos: list[dict[str, float]] = []
        error, met_nan = None, False
        try:
            met_nan = self._take_steps(orders, last_infos)
        except Exception as raised:
            error = portable_error(raised)
        piece = self._share.piece()
        for key in dict.fromkeys(key for info in last_infos for key in info):
            numbers = [info.get(key, math.nan) for info in last_infos]
            piece.at_ends[LAST_INFO + key] = np.array(numbers)
        return piece._replace(error=error, first_nan=piece.steps if met_nan else None)

    def _take_steps(self, orders: Orders, last_infos: list[dict[str, float]]) -> bool:
        """Returns whether it stopped at a NaN action, which must not reach an environment."""
        run, step, actions, clock = runner(), self._group.step, self._actions, time.perf_counter
        is_float = actions.dtype.kind == "f"
        deadline = clock() + orders.seconds
        for _ in range(orders.steps):
            run(self._acting)
            if is_float and math.isnan(sum(actions.tolist())):
                return True
            ended: LastInfos = step()
            run(self._recording)
            if ended:
                last_infos += ended.values()
            if clock() > deadline:
                break
        return False


def install(group: Group, policy: PortablePolicy) -> None:
    """The task that gives a group a policy, which holds until it has other buffers."""
    group.act = GroupShare(group, policy)


def act(group: Group, orders: Orders) -> Piece:
    """The task that has a group act for itself."""
    return group.act(orders)
