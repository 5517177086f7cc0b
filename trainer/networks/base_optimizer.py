"""What our optimiser and the wrapper of torch's have in common."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from trainer.errors import ConfigError


class LossProbe:
    """Notes which of some parameters a loss depends on.

    The notes are kept in a tensor, so that a captured update takes them too.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self.reached = torch.zeros(len(parameters), device=parameters[0].device)

    def note(self, loss: Tensor) -> None:
        leaves = _leaves_of(loss)
        for number, parameter in enumerate(self.parameters):
            if parameter in leaves:
                self.reached[number].fill_(1)


def _leaves_of(loss: Tensor) -> set[Tensor]:
    """The tensors that `loss.backward()` would give a gradient."""
    leaves, seen, waiting = set(), set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [source for source, _ in node.next_functions]
        if hasattr(node, "variable"):  # It accumulates that tensor's gradient.
            leaves.add(node.variable)
    return leaves


class BaseOptimizer(nn.Module):
    """An optimiser that is given a loss, and moves its own parameters alone."""

    not_saved = ("probe",)

    def __init__(
        self, parameters: list[nn.Parameter], learning_rate: float | Tensor, limit: float | None
    ) -> None:
        super().__init__()
        if not parameters:
            raise ConfigError(
                "An optimiser got no parameter to train. They are all frozen, or came from a "
                "generator that was used up."
            )
        self.trained = parameters
        self.learning_rate = learning_rate
        self.max_grad_norm = limit
        self.probe: LossProbe | None = None  # set while some parameter has no optimiser

    def step(self, loss: Tensor, when: Tensor | bool = True) -> None:
        """Descend `loss`. A false `when` changes nothing, and as a tensor it needs no branch."""
        if self.probe is not None:
            self.probe.note(loss)
        if any(parameter.requires_grad for parameter in self.trained):
            self._descend(loss, when)

    def _descend(self, loss: Tensor, when: Tensor | bool) -> None:
        raise NotImplementedError


def parameter_list(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """The parameters as a list, or an error if they are something else."""
    is_several = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
    listed = list(parameters) if is_several else []
    wrong = [item for item in listed if not isinstance(item, Tensor)]
    if wrong or not is_several:
        found = type(wrong[0] if wrong else parameters).__name__
        raise ConfigError(
            f"An optimiser takes several parameters, such as module.parameters(), and got a "
            f"{found}. For groups with settings of their own, make an optimiser for each."
        )
    return listed
