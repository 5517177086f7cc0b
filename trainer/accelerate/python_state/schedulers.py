"""A learning-rate scheduler's `step`, which a replay calls as it is, because it uses no tensor."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from trainer.accelerate.observer import Observer
from trainer.accelerate.python_state.attributes import AttributeSpy
from trainer.accelerate.python_state.state import PythonState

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
        spy.substituted, spy.substitute = (LRScheduler,), self._substitute

    def undo(self) -> None:
        """Put the schedulers and their optimisers' settings back as the run found them."""
        for contents in reversed(self._found):
            _restore(contents)

    def _substitute(self, scheduler: LRScheduler, name: str) -> Callable[..., Any] | None:
        return functools.partial(self._step, scheduler) if name == "step" else None

    def _step(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        with self._observer.paused():
            step, groups = scheduler.step, scheduler.optimizer.param_groups
            uses_tensors = any(isinstance(group["lr"], Tensor) for group in groups)
        if args or kwargs or uses_tensors:
            step(*args, **kwargs)  # It is then followed like any other code.
            return
        _ = scheduler.optimizer.param_groups  # to have them watched
        with self._observer.paused():
            holders = [*groups, *map(vars, _with_parts(scheduler))]
            with self._state.true_values(changed=holders):
                self._found.append(_copied(holders))
                if earlier := next(self._earlier, None):
                    _restore(earlier)
                else:
                    step()
                self.results.append(_copied(holders))
                self._state.script.act(f"{self._state.script.constant(scheduler)}.step()")
            for part in _with_parts(scheduler):
                self._spy.forgive(part)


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
