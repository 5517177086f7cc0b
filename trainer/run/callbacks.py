"""A run's callbacks: making them, calling them and saving their state."""

import inspect
from typing import Any, Protocol, runtime_checkable

from trainer.config.setting_types import Reference, convert
from trainer.run.early_stopping import EarlyStopping
from trainer.run.run_view import RunView
from trainer.run.settings import Settings
from trainer.run.watched_metric import check_metric


@runtime_checkable
class Starting(Protocol):
    """A callback that is told before the first epoch that this process trains."""

    def on_start(self, run: RunView) -> object: ...


@runtime_checkable
class Ending(Protocol):
    """A callback that is told when that training is over, however it ended."""

    def on_end(self, run: RunView) -> object: ...


@runtime_checkable
class Stateful(Protocol):
    """A callback whose state is kept in checkpoints."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Callbacks:
    """The objects in `train_rl.callbacks`, which are always called in that order."""

    def __init__(self, settings: Settings) -> None:
        self._callbacks = [_make_callback(item) for item in settings.callbacks]
        self._is_under_way = False
        for callback in self._callbacks:
            if isinstance(callback, EarlyStopping):
                check_metric(callback.metric, settings.evaluates, "EarlyStopping.metric")

    def start(self, run: RunView) -> None:
        """Call each `on_start`, unless training is already under way."""
        if not self._is_under_way:
            for callback in self._callbacks:
                if isinstance(callback, Starting):
                    callback.on_start(run)
            self._is_under_way = True

    def after_epoch(self, run: RunView) -> None:
        for callback in self._callbacks:
            if callable(callback):
                callback(run)

    def end(self, run: RunView) -> None:
        """Call each `on_end`, if training was under way."""
        if self._is_under_way:
            self._is_under_way = False
            for callback in self._callbacks:
                if isinstance(callback, Ending):
                    callback.on_end(run)

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, callback in self._stateful().items():
            if key in state:
                callback.load_state_dict(state[key])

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


def _make_callback(item: object) -> object:
    """A callback from an object, a function, a class or a name. It need not be callable."""
    if not isinstance(item, Starting | Ending):
        item = convert(item, Reference, "train_rl.callbacks")
    return item() if inspect.isclass(item) else item
