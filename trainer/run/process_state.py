"""What a run needs to have to itself, although a process has only one of each."""

from typing import Any, NamedTuple, Self

import torch

from trainer.config import registry
from trainer.run import generators
from trainer.run.process_modes import TrainersSide


class _Globals(NamedTuple):
    generators: dict[str, Any]
    threads: int  # torch's
    bindings: dict[Any, dict[str, Any]]  # gin's


class ProcessState:
    """A run's own random generators, number of threads and gin bindings, and the trainer's modes.

    They begin as a copy of the caller's. Inside a `with` block they stand in for the process's,
    and outside it the caller's are back. So runs can take turns, with any code between them.
    """

    def __init__(self) -> None:
        self._waiting = _current()  # the run's own, or inside a block the caller's
        self._side = TrainersSide()
        self._depth = 0

    def __enter__(self) -> Self:
        if self._depth == 0:
            self._side.__enter__()
            self._swap()
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._swap()
            self._side.__exit__()

    def _swap(self) -> None:
        entering, self._waiting = self._waiting, _current()
        generators.load_state_dict(entering.generators)
        if entering.threads != torch.get_num_threads():
            torch.set_num_threads(entering.threads)
        registry.bindings().clear()
        registry.bindings().update(entering.bindings)


def _current() -> _Globals:
    bindings = {key: dict(values) for key, values in registry.bindings().items()}
    return _Globals(generators.state_dict(), torch.get_num_threads(), bindings)
