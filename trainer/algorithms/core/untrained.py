"""Warn of parameters that a loss depends on and that nothing trains."""

import torch
from absl import logging
from torch import Tensor, nn, optim

from trainer.algorithms.core.inventory import LONGEST_SEARCHED, Inventory
from trainer.networks.base_optimizer import BaseOptimizer, LossProbe

_LONGEST_WAIT = 4096  # updates between two reviews


class UntrainedWatch:
    """Reviews a learner's parameters now and then, and once an epoch if any may have changed.

    A suspect is a parameter that requires a gradient and has no optimiser. It is named once a loss
    has depended on it, unless its value has changed, which shows that the user moves it by hand.
    """

    def __init__(self, learner: nn.Module) -> None:
        self._learner = learner
        self._probe: LossProbe | None = None
        self._suspects: dict[Tensor, Tensor] = {}  # with their values when they were found
        self._settled: set[Tensor] = set()  # named already, or moved by hand
        self._epoch = -1
        self._wait = 1  # updates from the last review to the next
        self._left = 0
        self._updates = 0
        self._not_replayed = 0  # of those, at the last review

    def before_update(self, epoch: int, replays: int) -> None:
        """`replays` counts the updates so far that were replayed, and so found nothing changed."""
        self._left -= 1
        may_have_changed = self._updates - replays != self._not_replayed or self._suspects
        if self._left <= 0 or (epoch != self._epoch and may_have_changed):
            self._epoch = epoch
            self._not_replayed = self._updates - replays
            self._review()
        self._updates += 1

    def count(self, replayed: int) -> None:
        """Take note of updates that were replayed without `before_update`."""
        self._left -= replayed
        self._updates += replayed

    def _review(self) -> None:
        objects = Inventory(self._learner, LONGEST_SEARCHED).objects
        unowned = _unowned(objects)
        self._settle(unowned)
        suspects = [parameter for parameter in unowned if parameter not in self._settled]
        self._wait = min(2 * self._wait, _LONGEST_WAIT)
        if not set(suspects) <= set(self._suspects):  # A new probe costs a new graph.
            self._suspects = {parameter: parameter.detach().clone() for parameter in suspects}
            self._probe = LossProbe(suspects)
            self._wait = 1
        self._left = self._wait
        for optimizer in objects.values():
            if isinstance(optimizer, BaseOptimizer) and optimizer.probe is not self._probe:
                optimizer.probe = self._probe

    def _settle(self, unowned: dict[Tensor, str]) -> None:
        if self._probe is None:
            return
        names = []
        for parameter, reached in zip(self._suspects, self._probe.reached.tolist(), strict=True):
            if parameter in self._settled:
                continue
            if not torch.equal(parameter, self._suspects[parameter]):
                self._settled.add(parameter)
            elif parameter in unowned and (reached or parameter.grad is not None):
                self._settled.add(parameter)
                names.append(unowned[parameter])
        if names:
            logging.warning(
                "%s never trains %s: a loss depends on them, but no optimiser has them. After "
                "adding or unfreezing them, make the optimiser that takes this loss again, with "
                "them among its parameters: `self.make_optimizer(parameters)`. If they are meant "
                "to stay as they are, freeze them with `requires_grad_(False)`.",
                type(self._learner).__name__,
                ", ".join(names),
            )


def _unowned(objects: dict[str, object]) -> dict[Tensor, str]:
    """The trainable tensors that are in no optimiser, with their names."""
    owned: set[Tensor] = set()
    for holder in objects.values():
        if isinstance(holder, BaseOptimizer):
            owned.update(holder.trained)
        elif isinstance(holder, optim.Optimizer):
            owned.update(p for group in holder.param_groups for p in group["params"])
    return {
        x: name
        for name, x in objects.items()
        if isinstance(x, Tensor) and x.requires_grad and x.is_leaf and x not in owned
        if not nn.parameter.is_lazy(x)
    }
