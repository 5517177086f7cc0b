"""A learning-rate scheduler's `step`, which a replay calls as it is, because it uses no tensor."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from trainer.accelerate.libraries import is_trusted
from trainer.accelerate.observer import Observer, user_line
from trainer.accelerate.python_state.attributes import AttributeSpy
from trainer.accelerate.python_state.state import PythonState, holds_numbers

_ADVICE = "step the scheduler after the call"

Contents = list[tuple[dict[str, Any], dict[str, Any]]]  # dicts, each with a copy of its items


class SchedulerSteps:
    """Puts each step of a scheduler into the script, in order with the function's other effects.

    A second run of the same call takes the `earlier` run's results, so that each step runs once.
    """

    def __init__(
        self, state: PythonState, spy: AttributeSpy, observer: Observer, earlier: list[Contents]
    ) -> None:
        self.results: list[Contents] = []
        self._state = state
        self._spy = spy
        self._observer = observer
        self._earlier = iter(earlier)
        self._found: list[Contents] = []
        self._stepped: list[tuple[LRScheduler, str]] = []  # each with the user's line
        spy.substituted, spy.substitute = (LRScheduler,), self._substitute

    def undo(self) -> None:
        """Put the schedulers and their optimisers' settings back as the run found them."""
        for contents in reversed(self._found):
            _restore(contents)

    def refuse_other_state(self) -> None:
        """A replay reads numbers anew after a step. Nothing else that a step may change can be."""
        for scheduler, line in self._stepped:
            if is_trusted(type(scheduler).__module__):
                continue
            for name, value in vars(scheduler).items():
                is_read = name != "optimizer" and self._state.is_watched(vars(scheduler), name)
                if is_read and not holds_numbers(value):
                    self._observer.refuse(f"it reads its scheduler's `{name}` ({_ADVICE})", line)

    def _substitute(self, scheduler: LRScheduler, name: str) -> Callable[..., Any] | None:
        return functools.partial(self._step, scheduler) if name == "step" else None

    def _step(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
        with self._observer.paused():
            step, groups = scheduler.step, scheduler.optimizer.param_groups
            has_tensors = any(isinstance(group["lr"], Tensor) for group in groups)
        if args or kwargs or has_tensors:
            if is_trusted(type(scheduler).__module__):
                self._observer.refuse(f"its scheduler takes an argument or a tensor ({_ADVICE})")
            return step(*args, **kwargs)  # It is then followed like any other code.
        _ = scheduler.optimizer.param_groups  # to have them watched
        with self._observer.paused():
            parts, result = list(_with_parts(scheduler)), None
            holders = [*groups, *map(vars, parts)]
            with self._state.true_values(changed=holders), _TensorUse() as use:
                self._found.append(_copied(holders))
                if earlier := next(self._earlier, None):
                    _restore(earlier)
                else:
                    result = step()
                self.results.append(_copied(holders))
                self._state.script.act(f"{self._state.script.constant(scheduler)}.step()")
            for part in parts:
                self._spy.forgive(part)
            self._stepped += [(part, user_line()) for part in parts]
            if use.is_seen or result is not None:
                self._observer.refuse(f"its scheduler uses a tensor or returns a value ({_ADVICE})")
        return result


class _TensorUse(TorchFunctionMode):
    """Notes any use of a tensor. A replay steps a scheduler before it changes any."""

    is_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_seen = True
        return func(*args, **(kwargs or {}))


def _with_parts(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    """The scheduler and those that it steps, as `SequentialLR` and `ChainedScheduler` do."""
    yield scheduler
    for value in vars(scheduler).values():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, LRScheduler):
                yield from _with_parts(part)


def _copied(holders: list[dict[str, Any]]) -> Contents:
    return [(holder, dict(holder)) for holder in holders]


def _restore(contents: Contents) -> None:
    for holder, items in contents:
        holder.clear()
        holder.update(items)
