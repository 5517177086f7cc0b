"""The process-wide modes that any code can change, such as torch's default dtype.

The trainer has its own, and users' environments, modules and callbacks have theirs. Each side's
stand in the process only while that side runs, so it makes no difference to either whether an
environment is in a worker or here.
"""

import _signal  # `signal` converts its answers, ten times as slowly
import contextlib
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from absl import logging as absl_logging
from torch import overrides

from trainer.config import imports, registry
from trainer.errors import RunError
from trainer.run import generators

Modes = dict[str, Any]  # values, by the names of `_MODES`


class _Mode(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _set_function_modes(modes: list[Any]) -> None:
    while overrides._get_current_function_mode():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _set_folder(folder: str | None) -> None:
    if folder and os.path.isdir(folder):
        os.chdir(folder)


def _set_warning_filters(filters: list[Any]) -> None:
    warnings.filters[:] = filters  # type: ignore[index]


_MODES = {
    "dtype": _Mode(torch.get_default_dtype, torch.set_default_dtype),
    # Torch keeps its default device as one of its function modes.
    "device": _Mode(overrides._get_current_function_mode_stack, _set_function_modes),
    "autocast": _Mode(
        lambda: torch.is_autocast_enabled("cpu"), lambda on: torch.set_autocast_enabled("cpu", on)
    ),
    "gradients": _Mode(torch.is_grad_enabled, torch.set_grad_enabled),
    "numpy_errors": _Mode(np.geterr, lambda handling: np.seterr(**handling)),
    "folder": _Mode(_folder, _set_folder),
    "warnings": _Mode(lambda: list(warnings.filters), _set_warning_filters),
    "logging": _Mode(lambda: logging.root.manager.disable, logging.disable),
}
_FOR_NETWORKS: Modes = {"dtype": torch.float32, "device": [], "autocast": False}
_FOR_TRAINING: Modes = _FOR_NETWORKS | {
    "gradients": True,
    "numpy_errors": {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
}
_SIGNALS = [
    int(getattr(signal, name))
    for name in ("SIGINT", "SIGTERM", "SIGPIPE", "SIGCHLD")
    if hasattr(signal, name)
]
# By module. It is imported only once, and each later run needs what that did.
_set_by_import: dict[str, Modes] = {}


def current_modes() -> Modes:
    return {name: mode.get() for name, mode in _MODES.items()}


def _exchange(modes: Mapping[str, Any]) -> Modes:
    """Put these modes in force, and return those that they replace."""
    replaced = {}
    for name, value in modes.items():
        get, set_ = _MODES[name]
        replaced[name] = get()
        if replaced[name] != value:
            set_(value)
    return replaced


@contextlib.contextmanager
def network_modes() -> Iterator[None]:
    """A block in which to make or call a trained network, whatever the caller has told torch."""
    callers = _exchange(_FOR_NETWORKS)
    try:
        yield
    finally:
        _exchange(callers)


class _Claims(NamedTuple):
    """What stays the trainer's on both sides. If users' code changes it, it is changed back."""

    threads: int
    signal_handlers: list[Any]
    log_level: int
    log_is_disabled: bool
    log_handlers: list[logging.Handler]

    @classmethod
    def current(cls) -> Self:
        log = absl_logging.get_absl_logger()
        handlers = list(map(_signal.getsignal, _SIGNALS))
        level = log.getEffectiveLevel()
        return cls(torch.get_num_threads(), handlers, level, log.disabled, logging.root.handlers[:])

    def renew(self) -> None:
        now = self.current()
        if now == self:
            return
        if now.threads != self.threads:
            torch.set_num_threads(self.threads)
        if threading.current_thread() is threading.main_thread():
            for number, handler in zip(_SIGNALS, self.signal_handlers, strict=True):
                if handler is not None:  # which Python did not install, and cannot again
                    signal.signal(number, handler)
        log = absl_logging.get_absl_logger()
        log.disabled = self.log_is_disabled
        if now.log_level > self.log_level:
            log.setLevel(self.log_level)
        # The root logger's new handlers are left to the user, and ours carry on without it.
        if log.propagate and not set(self.log_handlers) <= set(now.log_handlers):
            log.handlers += self.log_handlers
            log.propagate = False


class UsersSide:
    """The modes of some of the user's code. Inside a `with` block they stand in the process."""

    def __init__(self, modes: Modes) -> None:
        self.modes = modes  # while a block runs, those of the side that waits
        self._depth = 0

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth == 1:
            self._claims = _Claims.current()
            self._config = registry.Bookmark()
            self._cross()
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._cross()
            self._claims.renew()
            self._config.restore_missing()

    def _cross(self) -> None:
        self.modes = _exchange(self.modes)


class _EnvironmentsSide(UsersSide):
    """The side of environments and modules, which also has its own state of torch's generator."""

    def __exit__(self, *raised: object) -> None:
        super().__exit__(*raised)
        error = raised[1]
        if isinstance(error, SystemExit) and not error.code:  # which would pass for a finished run
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if "_sitebuiltins" not in frame.filename][-1]
            raise RunError(
                f"{place.filename}, line {place.lineno}, called exit() before the work was done. "
                "An environment ends an episode by returning terminated or truncated."
            ) from None

    def _cross(self) -> None:
        super()._cross()
        generators.exchange_with_environments()


class TrainersSide:
    """The trainer's modes. Inside a `with` block they stand in the process, in the caller's place.

    They are torch's and NumPy's defaults, and the working folder in which it was made. `users` is
    the side of modules and environments, which begins with the caller's modes.
    """

    _active: ClassVar[list["TrainersSide"]] = []

    def __init__(self) -> None:
        self.users: UsersSide = users_side()
        self._own = _FOR_TRAINING | {"folder": _folder()}
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.callback(_exchange, _exchange(self._own))
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(imports.surrounded_by(self._importing))
            self._active.append(self)
            undo.callback(self._active.pop)
            self._exits.append(undo.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    @contextlib.contextmanager
    def _importing(self, module: str) -> Iterator[None]:
        with self.users:
            if module in sys.modules:
                _exchange(_set_by_import.get(module, {}))
                yield
                return
            before = current_modes()
            yield
            after = current_modes()
            _set_by_import[module] = {k: after[k] for k in self._own if after[k] != before[k]}


def users_side() -> UsersSide:
    """The side on which the run or the command that is under way calls environments."""
    if TrainersSide._active:
        return TrainersSide._active[-1].users
    return _EnvironmentsSide(current_modes())
