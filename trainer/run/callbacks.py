"""A run's callbacks: making them, calling them and saving their state."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from trainer.config.setting_types import Reference, convert
from trainer.run import generators
from trainer.run.early_stopping import EarlyStopping
from trainer.run.process_modes import UsersSide, users_side
from trainer.run.run_view import RunView
from trainer.run.settings import Settings
from trainer.run.watched_metric import check_metric
from trainer.system.seeds import CALLBACKS, derive_seed

_MAKING, _STARTING, _AFTER_EPOCH, _ENDING = range(4)


@runtime_checkable
class Starting(Protocol):
    """A callback that is told before the first epoch that this process trains."""

    def on_start(self, run: RunView) -> object: ...


@runtime_checkable
class Ending(Protocol):
    """A callback that is told when that training is over, however it ended."""

    def on_end(self, run: RunView) -> object: ...


@runtime_checkable
class Tracking(Protocol):
    """A tracker's callback. It may have work left although the run is found finished."""

    def require_client(self) -> None: ...

    def catch_up(self, run: RunView) -> object: ...


@runtime_checkable
class Stateful(Protocol):
    """A callback whose state is kept in checkpoints."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Callbacks:
    """The objects in `train_rl.callbacks`, which are always called in that order.

    They have process-wide modes and random generators of their own, which cannot move the run.
    """

    def __init__(self, settings: Settings) -> None:
        found = [_find_callback(item) for item in settings.callbacks]
        self._seed = settings.seed
        self._side = UsersSide(dict(users_side().modes))
        with self._apart(_MAKING):
            self._callbacks = [item() if inspect.isclass(item) else item for item in found]
        self._is_under_way = False
        for callback in self._callbacks:
            if isinstance(callback, EarlyStopping):
                check_metric(callback.metric, settings.evaluates, "EarlyStopping.metric")
            elif isinstance(callback, Tracking):
                callback.require_client()

    def start(self, run: RunView) -> None:
        """Call each `on_start`, unless training is already under way."""
        if not self._is_under_way:
            with self._apart(_STARTING, run.epoch):
                for callback in self._callbacks:
                    if isinstance(callback, Starting):
                        callback.on_start(run)
            self._is_under_way = True

    def after_epoch(self, run: RunView) -> None:
        if not self._callbacks:
            return
        with self._apart(_AFTER_EPOCH, run.epoch):
            for callback in self._callbacks:
                if callable(callback):
                    callback(run)

    def end(self, run: RunView) -> None:
        """Call each `on_end`, if training was under way."""
        if self._is_under_way:
            self._is_under_way = False
            with self._apart(_ENDING, run.epoch):
                for callback in self._callbacks:
                    if isinstance(callback, Ending):
                        callback.on_end(run)

    def catch_up(self, run: RunView) -> None:
        with self._apart(_ENDING, run.epoch):
            for callback in self._callbacks:
                if isinstance(callback, Tracking):
                    callback.catch_up(run)

    def state_dict(self) -> dict[str, Any]:
        with self._side:
            return {key: callback.state_dict() for key, callback in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._side:
            for key, callback in self._stateful().items():
                if key in state:
                    callback.load_state_dict(state[key])

    @contextlib.contextmanager
    def _apart(self, *moment: int) -> Iterator[None]:
        """A block on the callbacks' side, with generators seeded by the run and the moment."""
        with generators.seeded(derive_seed(self._seed, CALLBACKS, *moment)), self._side:
            yield

    def _stateful(self) -> dict[str, Stateful]:
        """The callbacks that have state, by class name. A prime marks each repeat of a name.

        So adding a callback of another class does not shift the states.
        """
        found: dict[str, Stateful] = {}
        for callback in self._callbacks:
            if isinstance(callback, Stateful):
                key = type(callback).__name__
                while key in found:
                    key += "'"
                found[key] = callback
        return found


def _find_callback(item: object) -> object:
    """An object, a function or a class, given itself or its name. It need not be callable."""
    if isinstance(item, Starting | Ending):
        return item
    return convert(item, Reference, "train_rl.callbacks")
