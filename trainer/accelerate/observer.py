"""What all who look at one recorded run share: whether to look, and what they found amiss."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from trainer.accelerate.libraries import is_standard, is_trusted, module_of, package_of

_USERS_OWN = 3  # the closeness to the user of code that is neither the trainer's nor installed
_closeness: dict[str, int] = {}  # by file


class TrialEnded(BaseException):
    """Leaves a trial run at its first obstacle. No `except Exception` in user code stops it."""


class Observer:
    """The obstacles that one run of a function meets.

    A trial is a second run of the same call, which must stop before it does what cannot be undone.
    """

    current: ClassVar["Observer | None"] = None  # the one whose function is running

    def __init__(self, is_trial: bool = False) -> None:
        self.obstacle: str | None = None  # why a replay would not be faithful
        self.is_replacement = False  # the obstacle is a new object in an old one's place
        self.setup: str | None = None  # what the run set up, which later runs may find done
        self.missed_calls = False  # torch did work that is not in the recording
        self._is_trial = is_trial
        self._thread = threading.get_ident()
        self.pauses = 0

    @property
    def is_on(self) -> bool:
        """Whether what happens now is the function's own doing, and can still be replayed."""
        is_running = Observer.current is self and not self.pauses and not self.obstacle
        return is_running and threading.get_ident() == self._thread

    def run(self, fn: Callable[[], Any]) -> Any:
        """Call the function that is observed."""
        outer, Observer.current = Observer.current, self
        try:
            return fn()
        finally:
            Observer.current = outer

    def paused(self) -> "_Pause":
        """A block of which nothing is recorded or watched."""
        return _Pause(self, catches=False)

    def taking_notes(self) -> "_Pause":
        """A pause for the observers' own work. An error there is an obstacle, not the user's."""
        return _Pause(self, catches=True)

    def refuse(self, obstacle: str, line: str | None = None) -> None:
        """Note why the run cannot be replayed. `line` is where; by default, the running line."""
        self.obstacle = self.obstacle or located(obstacle, user_line() if line is None else line)
        if self._is_trial and Observer.current is self:
            raise TrialEnded

    def refuse_replacement(self, obstacle: str, line: str) -> None:
        """Note an obstacle that is worth a warning only if another call meets it too."""
        self.is_replacement = self.is_replacement or not self.obstacle
        self.refuse(obstacle, line)

    def note_setup(self, what: str, line: str | None = None) -> None:
        """Note something that the run did and that a second one need not do again."""
        self.setup = self.setup or located(what, user_line() if line is None else line)

    def is_own_thread(self) -> bool:
        """Whether the caller runs in the function's thread."""
        return threading.get_ident() == self._thread


class untraced:
    """A block that runs no user code, and so needs no tracing, under which Python is slow."""

    def __enter__(self) -> None:
        self._tracer = sys.gettrace()
        sys.settrace(None)

    def __exit__(self, *error: Any) -> None:
        sys.settrace(self._tracer)


class _Pause:
    """An untraced block in which an observer is off."""

    def __init__(self, observer: Observer, catches: bool) -> None:
        self._observer = observer
        self._catches = catches

    def __enter__(self) -> None:
        self._tracer = sys.gettrace()
        sys.settrace(None)
        self._observer.pauses += 1

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        is_caught = self._catches and isinstance(error, Exception)
        try:
            if is_caught:
                self._observer.refuse(f"it does what cannot be traced ({kind.__name__}: {error})")
        finally:
            self._observer.pauses -= 1
            sys.settrace(self._tracer)
        return is_caught


def located(text: str, line: str) -> str:
    """`text`, after the file and line that it is about, if those are known."""
    return f"at {line}, {text}" if line else text


def user_line() -> str:
    """The running 'file:line' that is nearest to the user's own code, in the observed function."""
    best, best_rank = None, 0
    frame: FrameType | None = sys._getframe(1)
    outermost = Observer.run.__code__
    while frame is not None and frame.f_code is not outermost and best_rank < _USERS_OWN:
        filename = frame.f_code.co_filename
        if (rank := _closeness.get(filename)) is None:
            rank = _closeness[filename] = _closeness_to_user(module_of(frame), filename)
        if rank > best_rank:
            best, best_rank = frame, rank
        frame = frame.f_back
    return f"{best.f_code.co_filename}:{best.f_lineno}" if frame and best else ""


def _closeness_to_user(module: str, filename: str) -> int:
    if package_of(module) == "trainer":
        return 0 if module.startswith("trainer.accelerate") else 1
    if is_trusted(module) or is_standard(module):
        return 0
    return 2 if "site-packages" in filename else _USERS_OWN
