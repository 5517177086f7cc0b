"""A run's callbacks: making them, calling them and saving their state."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from trainer.config.setting_types import Reference, convert
from trainer.run.early_stopping import EarlyStopping
from trainer.run.run_view import RunView
from trainer.run.settings import Settings
from trainer.run.watched_metric import check_metric


@runtime_checkable
class Stateful(Protocol):
    """A callback whose state is kept in checkpoints."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Callbacks:
    """Those of `train_rl.callbacks`, in their order."""

    def __init__(self, settings: Settings) -> None:
        self._callbacks = [_make_callback(item) for item in settings.callbacks]
        for callback in self._callbacks:
            if isinstance(callback, EarlyStopping):
                check_metric(callback.metric, settings.evaluates, "EarlyStopping.metric")

    def after_epoch(self, run: RunView) -> None:
        for callback in self._callbacks:
            callback(run)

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


def _make_callback(item: object) -> Callable[[RunView], object]:
    found = convert(item, Reference, "train_rl.callbacks")
    return found() if inspect.isclass(found) else found
