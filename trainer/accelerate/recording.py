"""Run a function eagerly and write down every aten call, the backward pass included."""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.accelerate import generators, torch_internals
from trainer.accelerate.heap import HeapTrimmer
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.observer import Observer, user_line
from trainer.accelerate.torch_functions import TorchFunctions, reading_a_value

# Storages of up to so many bytes are copied even if no operator says that it writes to them.
_ALWAYS_SAVED = 65_536


@dataclasses.dataclass(frozen=True, slots=True)
class View:
    """A tensor, as a window on one of the recording's storages."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    """One aten call, with `View`s in place of its tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Scalar(NamedTuple):
    """A Python number in tensor arithmetic, which the graph takes as an input."""

    storage: int
    value: Any
    variable: str | None  # that holds it in a replay's script, if it can change


class Recording:
    """One eager run of `fn`. It has its full effect until `rewind` is called.

    It holds no temporary tensor, and one copy of the storages that the run changes. `on_use` is
    told of each tensor before torch uses it, and of the name of the function or attribute.
    """

    def __init__(
        self,
        fn: Callable[[], Any],
        device: str = "cpu",
        observer: Observer | None = None,
        on_use: Callable[[Tensor, str], None] = lambda tensor, name: None,
    ) -> None:
        self.device = device
        self.calls: list[Call] = []
        self.lines: list[str] = []  # the user's, for each call
        self.memory: list[Tensor] = []  # each storage whole; a temporary one on the meta device
        self.inputs: set[int] = set()  # the storages that are older than the run
        self.written: set[int] = set()  # those of them that it writes to
        self.kept: set[int] = set()  # newer storages that outlive it
        self.constants: dict[int, bytes] = {}  # storages made from Python data during the run
        self.scalars: list[Scalar] = []
        # The other side of the run: contents as it found them, or after `rewind` as it left them.
        self.saved: dict[int, Tensor] = {}
        self._observer = observer or Observer()
        self._on_use = on_use
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._from_numpy: set[int] = set()
        self._equal_scalars: dict[Hashable, Tensor] = {}
        self._heap = HeapTrimmer()

        self.generator_before = generators.get_state(device)
        functions = TorchFunctions(self._observer, self._new_scalar, on_use)
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        with _as_plain_torch(), on_this_thread, functions, _AtenCalls(self):
            returned = self._observer.run(fn)
        self.generator_after = generators.get_state(device)
        self.result = None if self._observer.obstacle else self._describe(returned, existed=True)
        self.returned = returned
        with self._observer.taking_notes():  # With no memory for a copy, the call stays eager.
            self.returned = map_nest(_detached_copy, returned)

    def rewind(self) -> None:
        """Put tensors and the generator back as the run found them."""
        # Every copy is made first, so that running out of memory leaves the run's effects whole.
        left = {number: self.memory[number].clone() for number in self.saved.keys() | self.kept}
        for number, other_side in self.saved.items():
            self.memory[number].copy_(other_side)
        self.saved.update(left)
        generators.set_state(self.generator_before, self.device)

    def redo(self) -> None:
        """After `rewind`, put tensors and the generator as the run left them, for good."""
        for number, content in self.saved.items():
            self.memory[number].copy_(content)
        generators.set_state(self.generator_after, self.device)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """A block after which the generator and the tensors that the run changes are as before."""
        tensors = [self.memory[number] for number in self.saved.keys() | self.kept]
        contents = [tensor.clone() for tensor in tensors]
        generator = generators.get_state(self.device)
        try:
            yield
        finally:
            for tensor, content in zip(tensors, contents, strict=True):
                tensor.copy_(content)
            generators.set_state(generator, self.device)

    def number_of(self, tensor: Tensor) -> int | None:
        """The number of a tensor's storage, if the run used it."""
        return self._numbers.get(tensor.untyped_storage()) if _is_strided(tensor) else None

    def first_line_of(self, number: int) -> str:
        """The user's line that first uses a storage."""
        for call, line in zip(self.calls, self.lines, strict=True):
            if number in storages_in((call.args, call.kwargs)):
                return line
        return ""

    def survivors(self) -> dict[int, torch.UntypedStorage]:
        """The storages that the run made, and that something still holds."""
        return {n: storage for storage, n in self._numbers.items() if n not in self.inputs}

    def keep(self, number: int, storage: torch.UntypedStorage) -> None:
        """Have a replay fill this survivor too."""
        self.kept.add(number)
        self.memory[number] = _whole(storage, self.memory[number].dtype)

    def program(self) -> tuple[Any, ...]:
        """What it computes from its scalars. Equal for two recordings if one graph serves both."""
        scalars = {scalar.storage for scalar in self.scalars}
        addresses = [self.memory[number].data_ptr() for number in sorted(self.inputs - scalars)]
        tensors = map_nest(lambda x: x if isinstance(x, View) else None, self.result)
        # Compared as text, so that NaN equals NaN and 1 differs from 1.0.
        return repr((self.calls, tensors)), self.constants, addresses, self.kept

    def _new_scalar(
        self, value: Any, dtype: torch.dtype, variable: str | None, origin: Hashable
    ) -> Tensor:
        """Equal scalars of one origin share their memory, so that equal work is done once."""
        number = len(self.memory)
        with (
            self._observer.paused(),
            torch.inference_mode(False),
            torch_internals.DisableFuncTorch(),
        ):
            tensor = torch.tensor(value, dtype=dtype, device=self.device)
            key = origin, dtype, variable or repr(value)
            self.memory.append(self._equal_scalars.setdefault(key, tensor.view(1)))
            self._numbers[tensor.untyped_storage()] = number
        self.inputs.add(number)
        self.scalars.append(Scalar(number, value, variable))
        return tensor

    def _describe(self, nest: Any, existed: bool) -> Any:
        return map_nest(lambda x: self._view(x, existed) if isinstance(x, Tensor) else x, nest)

    def _view(self, tensor: Tensor, existed: bool) -> View | None:
        if not _is_strided(tensor) or tensor.device.type != self.device.partition(":")[0]:
            self._observer.refuse(f"it uses a tensor that is sparse or not on {self.device}")
            return None
        if existed:
            self._on_use(tensor, "")
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(storage, len(self.memory))
        if number == len(self.memory):
            self.memory.append(_whole(storage, tensor.dtype) if existed else _sized(tensor))
            if existed:
                self.inputs.add(number)
            else:
                self._heap.add(storage.nbytes())
            if existed and storage.nbytes() <= _ALWAYS_SAVED:
                self._save(number)
        elif number not in self.inputs and self.memory[number].nbytes < storage.nbytes():
            self.memory[number] = _sized(tensor)  # an operator has resized its `out`
        offset = int(tensor.storage_offset())
        return View(number, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _save(self, number: int) -> None:
        if number not in self.saved:
            self.saved[number] = self.memory[number].clone()

    def _before_write(self, tensor: Tensor) -> None:
        number = self.number_of(tensor)
        if number in self.inputs:
            self.written.add(number)
            self._save(number)
        elif number in self._from_numpy:
            self._observer.refuse(
                "it writes to a tensor that shares a NumPy array's memory (keep it as a tensor)"
            )

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._observer.taking_notes():
            inputs = self._before_call(op, args, kwargs)
        with self._observer.paused():
            result = op(*args, **kwargs)
        if self._observer.obstacle:
            return result
        with self._observer.taking_notes():
            known = len(self.memory)
            outputs = self._describe(result, existed=False)
            # A call that only makes a view needs no entry: the View says it all.
            if _traits(op).writes or len(self.memory) > known:
                self.calls.append(Call(op, inputs[0], inputs[1], outputs))
                self.lines.append(user_line())
        return result

    def _before_call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Save what the call will overwrite, and describe its arguments."""
        traits = _traits(op)
        if op is torch.ops.aten.lift_fresh.default:  # torch.tensor(...), torch.from_numpy(...)
            self._note_constant(args[0])
        if traits.reads_a_value:
            self._observer.refuse(reading_a_value(".item(), float() or an `if`"))
        if traits.only_checks:
            self._observer.refuse(f"it checks values with {op}, which a replay would leave out")
        inputs = self._describe((args, kwargs), existed=True)
        for position, name in traits.written:
            for tensor in leaves(args[position] if position < len(args) else kwargs.get(name)):
                if tensor is not None:
                    self._before_write(tensor)
        return inputs

    def _note_constant(self, tensor: Tensor) -> None:
        if view := self._view(tensor, existed=False):
            if not tensor.untyped_storage().resizable():
                self._from_numpy.add(view.storage)
            content = _whole(tensor.untyped_storage(), torch.uint8)
            self.constants[view.storage] = content.to("cpu", copy=True).numpy().tobytes()


def storages_in(nest: Any) -> set[int]:
    """The storages of the `View`s in a nest."""
    return {leaf.storage for leaf in leaves(nest) if isinstance(leaf, View)}


class _AtenCalls(torch_internals.TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        observer = self._recording._observer
        with torch_internals.DisableTorchFunction():
            if observer.is_on:
                return self._recording._run(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))


class _Traits(NamedTuple):
    """What a recording must know of an operator."""

    reads_a_value: bool
    only_checks: bool
    writes: bool
    written: list[tuple[int, str]]  # the position and the name of each argument that it changes


@functools.cache
def _traits(op: Any) -> _Traits:
    """Batch norm does not declare that it changes its running statistics."""
    schema, changes_layout = op._schema, torch.Tag.inplace_view in op.tags
    written = [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.name in ("running_mean", "running_var")
        or (argument.alias_info is not None and argument.alias_info.is_write)
    ]
    return _Traits(
        reads_a_value=torch.Tag.data_dependent_output in op.tags,
        only_checks=op.namespace == "aten" and not schema.returns and not schema.is_mutable,
        writes=schema.is_mutable and not changes_layout,
        written=[] if changes_layout else written,
    )


@contextlib.contextmanager
def _as_plain_torch() -> Iterator[None]:
    """Without torch.compile, and without the distributions' validation, which reads values."""
    base = torch.distributions.Distribution
    with contextlib.ExitStack() as stack:
        stack.callback(base.set_default_validate_args, base._validate_args)
        base.set_default_validate_args(False)
        if "torch._dynamo" in sys.modules:  # importing it would take seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@torch.inference_mode(False)
def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """All of a storage, as a vector."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _sized(tensor: Tensor) -> Tensor:
    """A vector with the type and the length of a tensor's storage, and no memory."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return torch.empty(length, dtype=tensor.dtype, device="meta")


def _detached_copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
