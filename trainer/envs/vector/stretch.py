"""A stretch: vector steps that a backend takes by itself, with a compiled policy.

The backend divides its environments into shares. Each takes `Orders` and returns a `Piece`, at its
own pace, until all have reached the end.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trainer.envs.spec import Obs

if TYPE_CHECKING:  # A worker that never acts need not load the compiler.
    from trainer.accelerate.compiler.routines import RowRoutine

Arrays = dict[str, np.ndarray]

# The names of a policy's arrays, beside the "obs/..." of the buffers, and of a last info's numbers.
CHOICE, PACKED, STATE, NOISE, LAST_INFO = "choice", "action", "state/", "noise/", "last_info/"
SHORTEST_STRETCH = 5  # vector steps, below which no backend gains


class PortablePolicy(NamedTuple):
    """A policy's machine code, which needs no torch, and in which no row depends on another."""

    code: "RowRoutine"
    n_envs: int
    # The arrays of the code's batch, in its order, with the shape and dtype of one row. `CHOICE`
    # is the action in the head's own form.
    layout: dict[str, tuple[tuple[int, ...], np.dtype]]
    most_steps: int  # of a stretch
    max_threads: int


class Orders(NamedTuple):
    """What one share needs to take up to so many steps."""

    steps: int
    seconds: float  # after which a worker replies with the steps that it has
    shared: Sequence[np.ndarray]  # the weights
    noise: Arrays  # [time, env, ...]
    state: Arrays  # [env, ...]


class Piece(NamedTuple):
    """The steps that one share has taken."""

    steps: int
    columns: Arrays  # [time, env, ...]
    at_ends: Arrays  # a row for each episode that ended, by time and then by environment
    state: Arrays  # from which the policy goes on
    first_nan: int | None  # the step whose action was NaN
    error: Exception | None = None  # of the step after these


class NanActionError(Exception):
    """The policy's action was NaN at this vector step of the stretch."""

    def __init__(self, step: int) -> None:
        self.step = step


def named(arrays: Arrays, prefix: str) -> Arrays:
    """The arrays whose names begin so, under the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


class Stretch:
    """The trainer's side: it gives out orders, and joins the pieces that come back.

    Once `is_stopped()`, it ends where the foremost share is. `state` is updated in place.
    """

    def __init__(
        self, policy: PortablePolicy, orders: Orders, is_stopped: Callable[[], bool]
    ) -> None:
        self.policy = policy
        self.steps = orders.steps
        self.columns: Arrays = {}  # [time, env, ...]
        self.skipped = np.zeros((orders.steps, policy.n_envs), bool)
        self._orders = orders
        self._is_stopped = is_stopped
        self._ends: list[tuple[np.ndarray, Arrays]] = []  # each with its `time * n_envs + env`

    def divide(self, shares: Sequence[range], buffers: Arrays) -> None:
        """Say which environments each share has. `buffers` are the backend's."""
        self._shares = [slice(share.start, share.stop) for share in shares]
        self.taken = [0] * len(shares)  # the steps of each so far
        layout = {name: (x.shape[1:], x.dtype) for name, x in buffers.items() if is_column(name)}
        layout |= {name: x for name, x in self.policy.layout.items() if is_column(name)}
        for name, (shape, dtype) in layout.items():
            self.columns[name] = np.empty((*self.skipped.shape, *shape), dtype)

    def behind(self) -> list[int]:
        """The shares that have not reached the end. None may be acting."""
        if any(self.taken) and self._is_stopped():
            self.steps = max(self.taken)
        return [share for share, taken in enumerate(self.taken) if taken < self.steps]

    def goes_on(self, share: int) -> bool:
        """Whether a share should take more steps without waiting to see where the others are."""
        return self.taken[share] < self.steps and not self._is_stopped()

    def orders(self, share: int, seconds: float = math.inf) -> Orders:
        envs, taken, whole = self._shares[share], self.taken[share], self._orders
        noise = {name: x[taken : self.steps, envs] for name, x in whole.noise.items()}
        state = {name: x[envs] for name, x in whole.state.items()}
        return Orders(self.steps - taken, seconds, whole.shared, noise, state)

    def take(self, share: int, piece: Piece) -> None:
        """Add a share's piece, and then raise the error that cut it short, if one did."""
        envs, first = self._shares[share], self.taken[share]
        if piece.first_nan is not None:
            raise NanActionError(first + piece.first_nan)
        for name, values in piece.columns.items():
            self.columns[name][first : first + piece.steps, envs] = values
        for name, values in piece.state.items():
            self._orders.state[name][envs] = values
        times, ended = (piece.columns["terminated"] | piece.columns["truncated"]).nonzero()
        places = (first + times) * self.policy.n_envs + envs.start + ended
        self._ends.append((places, piece.at_ends))
        self.taken[share] += piece.steps
        if piece.error:
            raise piece.error

    def skip(self, share: int, obs: Obs) -> None:
        """Add a step in which a share made no transition, and began new episodes with `obs`."""
        envs, time = self._shares[share], self.taken[share]
        for column in self.columns.values():
            column[time, envs] = 0
        for name, values in obs.items():
            self.columns[f"obs/{name}"][time, envs] = values[envs]
        for values in self._orders.state.values():
            values[envs] = 0
        self.skipped[time, envs] = True
        self.taken[share] += 1

    def ends(self) -> tuple[np.ndarray, Arrays]:
        """Where episodes ended, as `time * n_envs + env` in order, and a row for each of those.

        A number that a last info lacked is NaN.
        """
        places = np.concatenate([np.zeros(0, np.int64), *(own for own, _ in self._ends)])
        order = places.argsort()
        parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        for name in dict.fromkeys(name for _, arrays in self._ends for name in arrays):
            for own, arrays in self._ends:
                parts[name].append(arrays[name] if name in arrays else np.full(len(own), math.nan))
        return places[order], {name: np.concatenate(x)[order] for name, x in parts.items()}


def is_column(name: str) -> bool:
    """Whether an array of the buffers or of the policy is recorded at every step."""
    is_single = name in (CHOICE, "reward", "terminated", "truncated")
    return is_single or name.startswith(("obs/", "info/", STATE))


def is_for_ends(name: str) -> bool:
    """Whether an array of the buffers is recorded where an episode ends."""
    is_single = name in ("episode_reward", "episode_length")
    return is_single or name.startswith(("final/", "episode_info/", LAST_INFO))
