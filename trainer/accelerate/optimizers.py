"""Records a step of one of torch's optimisers as an equal one, which can be replayed."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import optimizer as torch_optimizer

from trainer.accelerate.nests import leaves
from trainer.accelerate.observer import Observer, untraced
from trainer.accelerate.optimizer_rules import RULES, Group, Trained, take_step
from trainer.accelerate.python_state.state import PythonState
from trainer.accelerate.python_state.tensors import TensorWatch

_TOLERANCE = 0.05  # of a step's size. Muon's rounding to bfloat16 is the coarsest.
_ROUNDING = 1e-6  # of a value's size
# While a function is traced, each has one hook of ours.
_GLOBAL_HOOKS = (
    torch_optimizer._global_optimizer_pre_hooks,
    torch_optimizer._global_optimizer_post_hooks,
)


class OptimizerSteps(contextlib.ExitStack):
    """While it is entered, torch's step runs unrecorded, and our equal one is recorded after it.

    The two start from the same state and must agree. What stays is the result of torch's.
    """

    def __init__(self, state: PythonState, tensors: TensorWatch, observer: Observer) -> None:
        super().__init__()
        self._tensors = tensors
        self._state = state
        self._observer = observer
        self._unrecorded = contextlib.ExitStack()
        self._stepping: Any = None  # the optimiser whose step is under way
        self._before: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> "OptimizerSteps":
        self.enter_context(torch_optimizer.register_optimizer_step_pre_hook(self._before_step))
        self.enter_context(torch_optimizer.register_optimizer_step_post_hook(self._after_step))
        self.push(self._unrecorded)
        return self

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._observer.is_on:
            return
        if obstacle := _obstacle(optimizer, args, kwargs):
            self._observer.refuse(obstacle)
        for hooks in _GLOBAL_HOOKS:
            self._state.script.identities.require_size(hooks, 0, "the hooks of all optimisers")
        if obstacle or not _rule_of(optimizer):
            return
        tensors = _changed_by_step(optimizer)  # reading them has them watched
        self._tensors.optimizer_state.update(map(id, leaves(list(optimizer.state.values()))))
        self._stepping = optimizer
        self._unrecorded.enter_context(self._observer.paused())
        self._unrecorded.enter_context(self._state.true_values())
        self._before = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping, before, self._before = None, self._before, []
        if len(_changed_by_step(optimizer)) != len(before):
            self._unrecorded.close()
            self._observer.note_setup("an optimiser takes its first step")
            self._observer.missed_calls = True
            return
        rule = _rule_of(optimizer)
        with torch.no_grad():
            results = [tensor.clone() for tensor, _ in before]
            for tensor, content in before:
                tensor.copy_(content)
            self._unrecorded.close()
            with untraced():
                for group in optimizer.param_groups:
                    if trained := _trained(optimizer, group):
                        take_step(rule, group, trained)
            with self._observer.paused():
                for (tensor, content), result in zip(before, results, strict=True):
                    allowed = _TOLERANCE * (result - content).norm() + _ROUNDING * result.norm()
                    if (tensor - result).norm() > allowed + 1e-30:
                        name = type(optimizer).__name__
                        self._observer.refuse(f"this version of {name} takes an unknown step")
                    tensor.copy_(result)


def _rule_of(optimizer: optim.Optimizer) -> Any:
    """The rule for its `step`, which a subclass may inherit, or None."""
    step = inspect.unwrap(type(optimizer).step)
    return next((rule for cls, rule in RULES.items() if inspect.unwrap(cls.step) is step), None)


def _trained(optimizer: optim.Optimizer, group: Group) -> Trained:
    with_gradient = (parameter for parameter in group["params"] if parameter.grad is not None)
    return [(p, p.grad, optimizer.state.get(p, {})) for p in with_gradient]


def _changed_by_step(optimizer: optim.Optimizer) -> list[Tensor]:
    tensors = []
    for group in optimizer.param_groups:
        for parameter, _, state in _trained(optimizer, group):
            tensors += [parameter, *(x for x in state.values() if isinstance(x, Tensor))]
    return tensors


def _obstacle(optimizer: Any, args: Any, kwargs: Any) -> str | None:
    """Why this step cannot be recorded. An optimiser of the user's own is followed as it is."""
    name = type(optimizer).__name__
    if any(len(hooks) > 1 for hooks in _GLOBAL_HOOKS):
        return f"{name}.step() has global hooks (call them yourself, before and after it)"
    bases = [cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim.")]
    if bases == [optim.Optimizer]:
        return None
    if not _rule_of(optimizer):
        names = ", ".join(cls.__name__ for cls in RULES)
        return f"{name}.step() is not compiled (use one of torch's {names})"
    if any(x is not None for x in (*args[1:], *kwargs.values())):
        return f"it gives {name}.step() a closure (call backward() first, and then step())"
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    if any(hooks):
        return f"{name}.step() has hooks (call them yourself, before and after it)"
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            return f"{name} is differentiable"
        for parameter, gradient, state in _trained(optimizer, group):
            if gradient.is_sparse or parameter.dtype not in (torch.float32, torch.float64):
                return f"{name} has a sparse gradient, or a parameter of type {parameter.dtype}"
            if "step" in state and state["step"].device != parameter.device:
                return f"{name} counts its steps on the CPU (give it capturable=True)"
    return None
