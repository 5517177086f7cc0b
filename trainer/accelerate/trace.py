"""One run of a function under full observation: its torch calls, and its Python state."""

import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.accelerate import torch_internals
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.observer import Observer, TrialEnded
from trainer.accelerate.optimizers import OptimizerSteps
from trainer.accelerate.python_state import kinds
from trainer.accelerate.python_state.attributes import AttributeSpy
from trainer.accelerate.python_state.code import CodeTracer
from trainer.accelerate.python_state.schedulers import SchedulerSteps
from trainer.accelerate.python_state.state import PythonState
from trainer.accelerate.python_state.symbols import value_of, variable_of
from trainer.accelerate.python_state.tensors import TensorWatch
from trainer.accelerate.recording import Recording, storages_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MODES = {
    "torch's gradient mode": torch.is_grad_enabled,
    "torch's default dtype": torch.get_default_dtype,
    "torch's autocast": torch_internals.is_any_autocast_enabled,
}


class Trace:
    """The call `fn(*args, **kwargs)`, made and observed. Its effects stand until `undo`.

    After `first`, which has been undone, it is a second run of the same call. With `changing` it
    is a trial, in which the numbers at those paths are symbols.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        device: str,
        first: "Trace | None" = None,
        changing: Collection[str] | None = None,
    ) -> None:
        self.observer = Observer(is_trial=changing is not None)
        self.state = PythonState(self.observer, changing)
        self.variables: dict[int, str] = {}  # of the result's leaves that are symbols, by position
        self._fn = fn
        # The function may edit its dicts, and make its tensors require gradients.
        self._arguments = map_nest(_alias, arguments)
        tensors = [leaf for leaf in leaves(self._arguments) if isinstance(leaf, Tensor)]

        self.tensors = TensorWatch(self.state, self.observer, tensors)
        self._spy = AttributeSpy(self.state, self.observer)
        self._tracer = CodeTracer(self.state, self._spy, self.observer)
        earlier = first.schedulers.results if first else []
        self.schedulers: SchedulerSteps = SchedulerSteps(
            self.state, self._spy, self.observer, earlier
        )
        self.state.on_object = self._add_object

        modes = {subject: getter() for subject, getter in _MODES.items()}
        self.recording = Recording(self._run, device, self.observer, self.tensors.note_use)
        self.names: dict[int, str] = {}  # of storages, for messages
        if not self.observer.obstacle:
            with self.observer.taking_notes():
                self._spy.refuse_unseen_changes()
                self.schedulers.refuse_other_state()
                self._tracer.guard_classes()
                self._guard_modes(modes)
                self.names = self.tensors.finish(self.recording, self.ran_users_code)
        # With no cycle of references, copies and old gradients are freed as soon as it is.
        del self.state.on_object, self._spy.substitute

    @property
    def ran_users_code(self) -> bool:
        """Whether any code ran but that of torch, the trainer and other trusted libraries."""
        return self._tracer.ran_users_code

    def undo(self) -> None:
        """Put Python's state, tensors and the generator back as the run found them."""
        self.schedulers.undo()
        self.state.undo()
        self.recording.rewind()
        self.recording.saved.clear()

    def summary(self) -> tuple[Any, ...]:
        """Equal for two runs of one call only if they did the same."""
        recording = self.recording
        values = [scalar.value for scalar in recording.scalars]
        values += [x for x in leaves(recording.returned) if not isinstance(x, Tensor)]
        return recording.program(), repr(values), self._tracer.lines, self.state.outcome()

    def keep_what_it_set_up(self) -> bool:
        """Have a replay fill the tensors that the run stored, if they are constants like masks."""
        recording = self.recording
        variable = recording.inputs - {scalar.storage for scalar in recording.scalars}
        for call in recording.calls:
            is_random = torch.Tag.nondeterministic_seeded in call.op.tags
            if is_random or variable & storages_in((call.args, call.kwargs)):
                variable |= storages_in(call.result) or storages_in(call.args[:1])
        survivors = {n: x for n, x in recording.survivors().items() if n not in recording.kept}
        if self.observer.missed_calls or variable & survivors.keys():
            return False
        for number, storage in survivors.items():
            recording.keep(number, storage)
        return True

    def _run(self) -> Any:
        args, kwargs = self._arguments
        outer_tracer, result = sys.gettrace(), None
        try:
            with self.observer.taking_notes():
                self.state.reach(self._fn, "")
                for number, leaf in enumerate(leaves(self._arguments)):
                    if not isinstance(leaf, Tensor):
                        self.state.reach(leaf, f"argument {number}")
            with OptimizerSteps(self.state, self.tensors, self.observer):
                sys.settrace(self._tracer)
                try:
                    result = self._fn(*args, **kwargs)
                finally:
                    sys.settrace(outer_tracer)
            with self.observer.taking_notes():
                result = self._without_symbols(result)
                self.state.settle()
        except (TrialEnded, Exception) as error:
            if not self.state.shows_symbols:
                raise
            self.observer.obstacle = self.observer.obstacle or f"a symbol raised {error!r}"
            result = None
        finally:
            with self.observer.paused():
                self.state.finish()
                self._spy.close()
        return result

    def _without_symbols(self, result: Any) -> Any:
        for position, leaf in enumerate(leaves(result)):
            if variable := variable_of(leaf):
                self.variables[position] = variable
            elif not isinstance(leaf, Tensor | np.ndarray) and not kinds.is_constant(leaf):
                self.observer.refuse(
                    f"it returns a {type(leaf).__name__} (return tensors and numbers, in tuples, "
                    "lists and dicts)",
                    self._tracer.last_line,
                )
        return map_nest(value_of, result)

    def _add_object(self, value: Any, path: str) -> None:
        if issubclass(type(value), Tensor):
            self.tensors.add(value, path)
        elif type(value) is types.FunctionType:
            self._tracer.add_function(value, path)
        elif issubclass(type(value), type):
            self._tracer.add_class(value)
        else:
            self._spy.add(value, path or "self")

    def _guard_modes(self, found: dict[str, Any]) -> None:
        script = self.state.script
        for subject, getter in _MODES.items():
            script.require_same(f"{script.constant(getter)}()", found[subject], subject)
            if getter() != found[subject]:
                self.observer.refuse(f"it changes {subject} for good (use a `with` block)", "")


def _alias(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
