"""Watches all about a tensor but its contents: its memory, its flags, its hooks and its `.grad`."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.accelerate import torch_internals
from trainer.accelerate.observer import Observer, user_line
from trainer.accelerate.python_state.gradients import Gradients
from trainer.accelerate.python_state.places import Field
from trainer.accelerate.python_state.state import PythonState
from trainer.accelerate.recording import Recording

_FIELDS = vars(torch_internals.TensorBase)
_AUTOGRAD_FIELDS = ("grad", "_grad", "requires_grad", "requires_grad_")
# The hooks that each way of differentiating calls. Adding a hook must be noticed too.
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_HOOKS_BY_USE = {
    "autograd.grad": _HOOKS[:1],
    "backward": _HOOKS,
    "register_hook": _HOOKS,
    "register_post_accumulate_grad_hook": _HOOKS,
}


@dataclasses.dataclass
class _Used:
    """A tensor that is older than the run, as it was when the function first used it."""

    tensor: Tensor
    path: str
    line: str
    layout: tuple[Any, ...]
    is_trainable: bool = False  # whether what autograd keeps on it is watched


class TensorWatch:
    """Guards the tensors that a function uses, and refuses any that it got by an unseen route."""

    def __init__(self, state: PythonState, observer: Observer, arguments: list[Tensor]) -> None:
        self.gradients = Gradients(state, observer)
        self.optimizer_state: set[int] = set()  # the ids of tensors that torch's optimisers keep
        self._state = state
        self._observer = observer
        self._arguments = arguments
        self._used: dict[int, _Used] = {}
        self._without_attributes: list[tuple[Tensor, str]] = []
        self._hooks: set[str] = set()  # those that matter

    def add(self, tensor: Tensor, path: str) -> None:
        """The function can get at this tensor."""
        if vars(tensor):
            self._state.watch_attributes(vars(tensor), path)
        else:
            self._without_attributes.append((tensor, path))

    def note_use(self, tensor: Tensor, name: str) -> None:
        """Torch is about to use a tensor, in the function or attribute of this name."""
        self.gradients.note_use(tensor, name)
        if id(tensor) in self._state.objects and id(tensor) not in self._used:
            self._start_watching(tensor, self._state.objects[id(tensor)][1])
        if name in _AUTOGRAD_FIELDS and id(tensor) in self._used:
            self._watch_trainable(self._used[id(tensor)])
        if not self._hooks.issuperset(_HOOKS_BY_USE.get(name, ())):
            self._hooks.update(_HOOKS_BY_USE[name])
            for used in list(self._used.values()):
                self._watch_hooks(used)

    def finish(self, recording: Recording, is_users_code: bool) -> dict[int, str]:
        """Add the guards. Returns a name for each storage that is older than the run.

        The trainer and torch's optimisers reshape nothing in place, so their tensors need only
        their addresses.
        """
        names: dict[Any, str] = {recording.number_of(x): "an argument" for x in self._arguments}
        names |= {scalar.storage: "a number" for scalar in recording.scalars}
        for used in self._used.values():
            self._guard(used, is_users_code)
        for tensor, path in self._without_attributes if is_users_code else ():
            self._guard_no_attributes(tensor, path)
        for value, path in self._state.objects.values():
            if isinstance(value, Tensor):
                self._name_storage(value, path, recording, names)
        names |= self.gradients.finish(recording, set(names))
        unseen = set() if self._observer.missed_calls else recording.inputs - names.keys()
        for number in sorted(unseen):
            self._observer.refuse(
                "it uses a tensor by a route that cannot be followed (keep the tensor in an "
                "attribute)",
                recording.first_line_of(number),
            )
        self._refuse_overlaps(recording, names)
        return {number: name for number, name in names.items() if number is not None}

    def _start_watching(self, tensor: Tensor, path: str) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            self._observer.refuse(f"`{path}` is sparse, or of a subclass of Tensor")
            return
        if not tensor.is_leaf:
            self._observer.refuse(f"`{path}` has an autograd history from before the call")
        used = self._used[id(tensor)] = _Used(tensor, path, user_line(), _layout(tensor))
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            self._watch_trainable(used)

    def _watch_trainable(self, used: _Used) -> None:
        if not used.is_trainable:
            used.is_trainable = True
            self._watch_field(used, "requires_grad")
            self.gradients.add(used.tensor, used.path)
            self._watch_hooks(used)

    def _watch_hooks(self, used: _Used) -> None:
        if used.is_trainable:
            for name in sorted(self._hooks):
                self._watch_field(used, name)

    def _watch_field(self, used: _Used, name: str) -> None:
        self._state.watch(Field(used.tensor, _FIELDS[name], f"{used.path}.{name}"))

    def _guard(self, used: _Used, is_users_code: bool) -> None:
        script, tensor = self._state.script, used.tensor
        if _layout(tensor) != used.layout:
            self._observer.refuse(f"it reshapes `{used.path}` in place", used.line)
        name, subject = script.constant(tensor), f"the memory of `{used.path}`"
        script.require(f"{script.constant(tensor.data_ptr)}() == {tensor.data_ptr()}", subject)
        if is_users_code and id(tensor) not in self.optimizer_state:
            script.require(f"{name}.shape == {tuple(tensor.shape)}", subject)
            if tensor.ndim > 1:
                script.require(f"{name}.stride() == {tensor.stride()}", subject)
            if not used.is_trainable:
                script.require(f"not {name}.requires_grad", f"`{used.path}.requires_grad`")

    def _guard_no_attributes(self, tensor: Tensor, path: str) -> None:
        self._state.script.identities.require_size(vars(tensor), 0, f"`{path}`")
        if vars(tensor):
            self._observer.note_setup(f"it gives `{path}` an attribute", "")

    def _name_storage(
        self, tensor: Tensor, path: str, recording: Recording, names: dict[Any, str]
    ) -> None:
        """The name is that of the largest tensor, such as an optimiser's whole vector."""
        number = recording.number_of(tensor)
        if number in recording.inputs and id(tensor) in self._used:
            is_whole = tensor.numel() == len(recording.memory[number])
            if is_whole or number not in names:
                names[number] = f"`{path}`"

    def _refuse_overlaps(self, recording: Recording, names: dict[Any, str]) -> None:
        """Two storages, or a storage and an array, can share memory through NumPy."""
        spans = [(*np.lib.array_utils.byte_bounds(x), -1) for x in self._state.arrays if x.size]
        for number in recording.inputs - {scalar.storage for scalar in recording.scalars}:
            memory = recording.memory[number]
            if memory.is_cpu and len(memory):
                spans.append((memory.data_ptr(), memory.data_ptr() + memory.nbytes, number))
        written = [span for span in spans if span[2] in recording.written]
        for (start, end, number), other in itertools.product(written, spans):
            if other[2] != number and other[0] < end and start < other[1]:
                self._observer.refuse(
                    f"it writes to {names.get(number)}, whose memory it also has as an array or "
                    "as another tensor",
                    recording.first_line_of(number),
                )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
