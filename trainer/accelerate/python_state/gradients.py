"""The `.grad` of parameters, which `backward` and `zero_grad` replace by new tensors or by None."""

import ctypes
import dataclasses
import sys
from typing import Any

import torch
from torch import Tensor

from trainer.accelerate import torch_internals
from trainer.accelerate.observer import Observer
from trainer.accelerate.python_state.places import Field
from trainer.accelerate.python_state.state import PythonState
from trainer.accelerate.recording import Recording

_GRAD = vars(torch_internals.TensorBase)["grad"]


class GradientBuffer:
    """The tensor that every replay fills and makes a parameter's `.grad`.

    Eager torch makes a new one each time. That is the same while nobody keeps the last.
    """

    def __init__(self, parameter: Tensor, recorded: Tensor) -> None:
        self._parameter = parameter
        # A storage of its own on the same memory, so that only others' references to it count.
        self._tensor = torch.from_dlpack(recorded)
        self._storage = self._tensor.untyped_storage()._cdata
        self._address = self._tensor.data_ptr()
        self._alone = self._references()
        self.hand_out()
        self._in_parameter = self._references()

    def is_free(self) -> bool:
        """Whether it may be overwritten."""
        if self._tensor.data_ptr() != self._address:
            return False
        is_out = self._parameter.grad is self._tensor
        return self._references() == (self._in_parameter if is_out else self._alone)

    def hand_out(self) -> None:
        """Make it the parameter's gradient."""
        if self._parameter.grad is not self._tensor:
            self._parameter.grad = self._tensor

    def _references(self) -> int:
        """To the tensor from Python and from torch, and to its memory from views."""
        of_memory = torch_internals.storage_use_count(self._storage)
        from_torch = self._tensor._use_count()  # type: ignore[attr-defined]
        return sys.getrefcount(self._tensor) + from_torch + of_memory


@dataclasses.dataclass
class _Found:
    """A parameter's gradient as the function found it."""

    place: Field
    is_used: bool = False


class Gradients:
    """Guards on the gradients that a function finds, and actions for those that it leaves.

    A gradient that it adds to is known by its memory, since the script must not keep it alive.
    """

    def __init__(self, state: PythonState, observer: Observer) -> None:
        self.new: list[tuple[Tensor, Tensor, str]] = []  # parameter, recorded gradient, path
        self._state = state
        self._observer = observer
        self._found: list[_Found] = []
        self._by_gradient: dict[int, _Found] = {}
        self.do_matter = False  # whether the function reads or changes any

    def add(self, tensor: Tensor, path: str) -> None:
        """The function is about to use this tensor for the first time."""
        place = Field(tensor, _GRAD, f"{path}.grad")
        self._found.append(found := _Found(place))
        if self._state.remember(place).found is not None:
            self._by_gradient[id(place.found)] = found

    def note_use(self, tensor: Tensor, name: str) -> None:
        """Torch is about to use a tensor, in the function or attribute of this name."""
        if id(tensor) in self._by_gradient:
            self._by_gradient[id(tensor)].is_used = True
        if name in ("backward", "grad", "_grad"):
            self.do_matter = True

    def finish(self, recording: Recording, named: set[Any]) -> dict[int, str]:
        """Returns a name for each gradient's storage, other than those in `named`."""
        names = {}
        for found in self._found if self.do_matter else ():
            place, before, now = found.place, found.place.found, found.place.get()
            self._guard(found, recording, named)
            if found.is_used and (number := recording.number_of(before)) is not None:
                names[number] = f"`{place.path}`"
            if now is not before:
                names |= self._repeat_assignment(place, now, recording)
        return names

    def install(self) -> list[GradientBuffer]:
        """Give the parameters buffers for their new gradients, here and in the script."""
        script, buffers = self._state.script, []
        for parameter, recorded, path in self.new:
            buffers.append(buffer := GradientBuffer(parameter, recorded))
            subject = f"`{path}`, which is kept or replaced after the call (keep a .clone()),"
            script.require(f"{script.constant(buffer.is_free)}()", subject)
            script.act(f"{script.constant(buffer.hand_out)}()")
        return buffers

    def _guard(self, found: _Found, recording: Recording, named: set[Any]) -> None:
        script, place, before = self._state.script, found.place, found.place.found
        reading, subject = place.reading(script), f"`{place.path}`"
        if before is None or not found.is_used:
            script.require(f"{reading} is {'None' if before is None else 'not None'}", subject)
            return
        if before.layout != torch.strided or before.requires_grad:
            self._observer.refuse(f"{subject} is sparse, or has an autograd history", "")
            return
        layout = before.data_ptr(), tuple(before.shape), before.stride()
        condition = f"({reading}.data_ptr(), {reading}.shape, {reading}.stride()) == {layout}"
        script.require(condition, f"the memory of {subject}")
        number = recording.number_of(before)
        if number is None or number in named or not before.is_cpu:
            return
        if before.numel() == len(recording.memory[number]):
            recording.memory[number] = _borrowed(recording.memory[number])

    def _repeat_assignment(self, place: Field, now: Any, recording: Recording) -> dict[int, str]:
        script = self._state.script
        if now is None or id(now) in self._state.objects:
            script.act(place.writing(script, script.constant(now)))
            return {}
        number = recording.number_of(now)
        if number is None or number in recording.inputs or now.requires_grad:
            self._observer.refuse(
                f"it leaves a view, or a tensor with an autograd history, in `{place.path}`", ""
            )
            return {}
        recording.keep(number, now.untyped_storage())
        self.new.append((place.holder, now, place.path))
        return {number: f"`{place.path}`"}


def _borrowed(memory: Tensor) -> Tensor:
    """The same memory, without a claim on it. It may be used only while a guard finds it there."""
    raw = (ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())
    return torch.frombuffer(raw, dtype=memory.dtype)
