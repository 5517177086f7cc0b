"""Run a function eagerly and write down every aten call, the backward pass included."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.accelerate import generators
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.watching import Watch

_READS_DATA = {"item", "tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"}


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor, as a window on one of the recording's storages."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Recording:
    """One eager run of `fn`. It has its full effect until `rewind` is called."""

    def __init__(self, fn: Callable[[], Any], device: str = "cpu") -> None:
        self.fn, self.device = fn, device
        self.calls: list[Call] = []
        self.memory: list[Tensor] = []  # each storage whole; holding it keeps its id unique
        self.before: dict[int, Tensor] = {}  # the contents of storages older than the run
        self.constants: dict[int, bytes] = {}  # storages made from Python data during the run
        self.obstacle: str | None = None  # why a replay would not be faithful
        self.watch = Watch()
        self._numbers: dict[int, int] = {}
        self._storages: list[torch.UntypedStorage] = []

        self._generator_before = generators.get_state(device)
        with unvalidated_distributions(), self.watch.watching(), _DataReads(self), _Calls(self):
            self.returned = fn()
        self._generator_after = generators.get_state(device)
        self.result = self._describe(self.returned, existed=True)
        self.returned = map_nest(_detached_copy, self.returned)
        self.after = {number: self.memory[number].clone() for number in self.before}
        self.watch.follow([self.memory[number] for number in self.before])
        if self.watch.assigned:
            self.refuse(f"it assigns to {self.watch.assigned} (change a buffer in place instead)")

    @property
    def inputs(self) -> set[int]:
        """The storages that are older than the run."""
        return set(self.before)

    def rewind(self) -> None:
        """Put tensors and the generator back as the run found them."""
        self._restore(self.before, self._generator_before)

    def redo(self) -> None:
        """Put tensors and the generator as the run left them."""
        self._restore(self.after, self._generator_after)

    def program(self) -> tuple[Any, ...]:
        """Equal for two recordings only if one graph serves both."""
        addresses = [self.memory[number].data_ptr() for number in self.before]
        # Compared as text, so that NaN equals NaN and 1 differs from 1.0.
        return repr((self.calls, self.result)), self.constants, addresses

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _restore(self, contents: dict[int, Tensor], generator: list[Tensor]) -> None:
        for number, content in contents.items():
            self.memory[number].copy_(content)
        generators.set_state(generator, self.device)

    def _describe(self, nest: Any, existed: bool) -> Any:
        return map_nest(lambda x: self._view(x, existed) if isinstance(x, Tensor) else x, nest)

    def _view(self, tensor: Tensor, existed: bool) -> View | None:
        if tensor.layout != torch.strided or tensor.device.type != self.device.partition(":")[0]:
            self.refuse(f"it uses a tensor that is sparse or not on the device {self.device}")
            return None
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(id(storage), len(self.memory))
        if number == len(self.memory):
            self._storages.append(storage)
            self.memory.append(tensor.new_empty(0).set_(storage))
            if existed:
                self.before[number] = self.memory[number].clone()
        offset = int(tensor.storage_offset())
        return View(number, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # torch.tensor(...), torch.from_numpy(...)
            if view := self._view(args[0], existed=False):
                content = self.memory[view.storage].view(torch.uint8)
                self.constants[view.storage] = content.cpu().numpy().tobytes()
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            self.refuse("it reads a tensor's value in Python (.item(), float() or an `if`)")
        if op.namespace == "aten" and not op._schema.returns and not op._schema.is_mutable:
            self.refuse(f"it checks values with {op}, which a replay would leave out")
        inputs = self._describe((args, kwargs), existed=True)
        known = len(self.memory)
        result = op(*args, **kwargs)
        outputs = self._describe(result, existed=False)
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if writes or any(isinstance(v, View) and v.storage >= known for v in leaves(outputs)):
            self.calls.append(Call(op, inputs[0], inputs[1], outputs))
        return result  # A call that only makes a view needs no entry: the View says it all.


class _Calls(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._recording._run(func, args, kwargs or {})


class _DataReads(TorchFunctionMode):
    """Sees the ways out of torch that never reach the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS_DATA or _reads_an_argument(name, args):
            self._recording.refuse(f"it reads a tensor's value in Python (.{name}())")
        elif name == "__set__" and func.__self__.__name__ == "data":
            self._recording.refuse("it assigns to a tensor's .data (use .copy_() instead)")
        elif name == "one_hot":
            return _one_hot(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _reads_an_argument(name: str, args: Any) -> bool:
    if name in ("tensor", "as_tensor", "asarray", "new_tensor"):  # of a list of tensors
        lists = [x for x in args if isinstance(x, list | tuple)]
        return any(isinstance(x, Tensor) for x in leaves(lists))
    return name == "tensor_split" and isinstance(args[1:2] and args[1], Tensor)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the indices in Python, to check their range."""
    classes = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(classes, device=tensor.device)).long()


@contextlib.contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """torch.distributions validates its arguments by branching on their values."""
    base = torch.distributions.Distribution
    validate = base._validate_args
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(validate)


def _detached_copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
